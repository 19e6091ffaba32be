"""Pictures of a fit. They need Matplotlib: `pip install gpyx[plot]`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from sklearn.calibration import calibration_curve
from torch import Tensor

from gpyx.data import EPOCH, Kind, new_inputs
from gpyx.models.base import ReadyModel
from gpyx.models.multi_output_gp import MultiOutputGP
from gpyx.observations.families import Bernoulli
from gpyx.results.prediction import Prediction
from gpyx.results.response import as_prediction
from gpyx.results.scores import known_targets

__all__ = ["band", "calibration", "maps"]

MAX_MARKERS = 3000
"""More training rows than this are thinned, so that they do not hide the fit."""

_BAND_POINTS, _BAND_MARGIN = 400, 0.1
_DATES = (Kind.DATES, Kind.ZONED_DATES)


def band(
    model: ReadyModel, x: Any = None, *, level: float = 0.95, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw the mean and a central interval of a model with one input, over its data.

    Counts are drawn for an exposure of one, and for two classes there is no interval.

    Args:
        model: A fitted ready-made model.
        x: Where to predict. By default 400 points over the data and a tenth beyond each end.
        level: The probability of the interval.
        ax: Where to draw. By default a new figure.
        **options: Those of the model's `predict`, such as `noise=False` or `output=0`.
    """
    inputs, targets = _training_rows(model, 1, options)
    if x is None:
        x = _axis(inputs[:, 0], _BAND_POINTS, _BAND_MARGIN)
    x = new_inputs(x, inputs, model.schema)[:, 0]
    prediction, order = _predict(model, x, options), x.argsort()
    (data,), (places,) = _positions(model, inputs[:, 0]), _positions(model, x[order])
    ax = ax or plt.subplots(figsize=(7, 3.8), layout="constrained")[1]
    # The data have no place on the scale of a link.
    if model.observations.is_gaussian or prediction.family is not None:
        ax.plot(data, *_arrays(targets), ".", color="0.35", markersize=3, label="data", zorder=1)
    ax.plot(places, *_arrays(prediction.mean[order]), color="C0", label="mean")
    if not prediction.is_binary:
        lower, upper = _arrays(*(end[order] for end in prediction.interval(level)))
        ax.fill_between(
            places, lower, upper, color="C0", alpha=0.25, linewidth=0, label=f"{100 * level:g}% interval"
        )
    _label(ax, model)
    ax.legend()
    return ax


def maps(
    model: ReadyModel,
    *,
    extent: Sequence[Any] | None = None,
    resolution: int = 150,
    axes: Sequence[Axes] | None = None,
    **options: Any,
) -> Sequence[Axes]:
    """Draw the mean and the standard deviation of a model with two inputs, side by side.

    Args:
        model: A fitted ready-made model. For two classes, both are of the second one's probability.
        extent: Left, right, bottom and top. By default the range of the data.
        resolution: The points along each side.
        axes: Two, to draw in. By default a new figure.
        **options: Those of the model's `predict`, such as `noise=False` or `output=0`.
    """
    inputs, _ = _training_rows(model, 2, options)
    corners = (
        model.train_inputs[0]
        if extent is None
        else new_inputs([extent[::2], extent[1::2]], inputs, model.schema)
    )
    sides = [_axis(corners[:, column], resolution, 0.0) for column in range(2)]
    prediction = _predict(model, torch.cartesian_prod(*sides), options)
    variance = prediction.variance
    if prediction.is_binary and (latent := prediction.latent) is not None:
        # A label's variance follows from its probability, and says nothing of how well that is known.
        variance = Bernoulli().probability_variance(latent.mean, latent.variance)
    titles = (
        ("Probability", "Its standard deviation") if prediction.is_binary else ("Mean", "Standard deviation")
    )
    axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")[1] if axes is None else axes
    for ax, title, values, colors in zip(
        axes, titles, (prediction.mean, variance.sqrt()), ("viridis", "magma"), strict=True
    ):
        (grid,) = _arrays(values.view(resolution, -1).mT)
        mesh = ax.pcolormesh(*_positions(model, *sides), grid, cmap=colors, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax)
        ax.set_title(title)
        _label(ax, model)
    axes[1].plot(
        *_positions(model, *inputs.mT),
        ".",
        color="white",
        markersize=1.5,
        alpha=0.5,
        scalex=False,
        scaley=False,
    )
    return axes


@torch.no_grad()
def calibration(prediction: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draw what happened against what was promised. A calibrated prediction follows the diagonal.

    Args:
        prediction: From `predict`, or `likelihood(model(x))` of a GPyTorch model. It is judged by how often
            central intervals hold the targets; one of two classes, by the second class's frequency.
        y: Held-out targets. For two classes, whether each row is of the second: `y == model.classes[1]`.
        ax: Where to draw. By default a new figure.
    """
    prediction = as_prediction(prediction)
    if prediction.is_binary:
        targets, is_known = known_targets(prediction, y)
        observed, promised = calibration_curve(
            *_arrays(targets[is_known], prediction.mean[is_known]), n_bins=10, strategy="quantile"
        )
        labels = {"xlabel": "predicted probability", "ylabel": "observed frequency"}
    else:
        promised = np.array([*np.arange(0.1, 0.95, 0.1), 0.95, 0.99])
        intervals = [prediction.interval(level) for level in promised]
        targets, is_known = known_targets(prediction, y)
        observed = [
            ((low <= targets) & (targets <= high))[is_known].double().mean().item() for low, high in intervals
        ]
        labels = {"xlabel": "probability of the central interval", "ylabel": "share of targets inside"}
    ax = ax or plt.subplots(figsize=(4.2, 4), layout="constrained")[1]
    ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1)
    ax.plot(promised, observed, "o-", clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", **labels)
    return ax


def _training_rows(model: ReadyModel, num_dims: int, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if not isinstance(model, ReadyModel):
        raise TypeError("Pass a ready-made model, such as a VecchiaGP or an estimator's model_.")
    (x,), y = model.train_inputs, model.train_targets
    if (exposure := model.observations.exposure) is not None:
        y = y / exposure
    if isinstance(model, MultiOutputGP):
        if options.get("output") not in range(model.num_outputs):
            raise ValueError(
                f"The model has several outputs. Pass output=, from 0 to {model.num_outputs - 1}."
            )
        x, y = x[x[:, -1] == options["output"], :-1], y[x[:, -1] == options["output"]]
    if x.shape[-1] != num_dims:
        raise ValueError(f"The model has {x.shape[-1]} inputs. A band shows one, and maps show two.")
    shown = np.random.default_rng(0).permutation(len(y))[:MAX_MARKERS].tolist()
    # The extreme rows set the default range.
    shown += [int(x[:, 0].argmin()), int(x[:, 0].argmax())]
    return x[shown], y[shown]


def _predict(model: ReadyModel, x: Tensor, options: dict[str, Any]) -> Prediction:
    if model.observations.exposure is not None:
        options = {"exposure": 1.0} | options
    prediction = model.predict(x.detach(), **options)
    if prediction.mean.dim() != 1:
        raise ValueError("The model has more than two classes. Draw the columns of predict(x).mean.")
    return prediction


def _axis(values: Tensor, count: int, margin: float) -> Tensor:
    low, high = map(float, values.aminmax())
    extra = margin * (high - low) if high > low else 0.5
    return torch.linspace(low - extra, high + extra, count, dtype=values.dtype, device=values.device)


def _positions(model: ReadyModel, *columns: Tensor) -> list[np.ndarray]:
    """The model's columns as arrays to draw, with dates again where it was given dates."""
    return [
        np.datetime64(EPOCH) + days * np.timedelta64(timedelta(days=1)) if kind in _DATES else days
        for days, kind in zip(_arrays(*columns), model.schema.kinds, strict=True)
    ]


def _label(ax: Axes, model: ReadyModel) -> None:
    kinds = model.schema.kinds
    names = model.schema.names or (["x"] if len(kinds) == 1 else ["x[:, 0]", "x[:, 1]"])
    units = {Kind.ZONED_DATES: " (UTC)", Kind.DURATIONS: " (days)"}
    for axis, name, kind in zip((ax.xaxis, ax.yaxis), names, kinds, strict=False):
        axis.set_label_text(f"{name}{units.get(kind, '')}", parse_math=False)
        if kind in _DATES:
            axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy(force=True) for tensor in tensors]

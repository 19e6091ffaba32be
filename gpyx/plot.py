"""Pictures of a fit. They need Matplotlib: `pip install gpyx[plot]`."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from sklearn.calibration import calibration_curve
from torch import Tensor

from gpyx.data import as_vector, new_inputs
from gpyx.models.base import ReadyModel
from gpyx.observations.families import Bernoulli
from gpyx.results.response import as_prediction
from gpyx.results.scores import known_targets

__all__ = ["band", "calibration", "maps"]

MAX_MARKERS = 3000
"""More training rows than this are thinned, so that they do not hide the fit."""


def band(
    model: ReadyModel, x: Any = None, *, level: float = 0.95, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw the mean and a central interval of a model with one input, over its data.

    Counts are drawn over their exposure, and for two classes there is no interval.

    Args:
        model: A fitted ready-made model.
        x: Where to predict. By default 400 points over the data and a tenth beyond each end.
        level: The probability of the interval.
        ax: Where to draw. By default a new figure.
        **options: Those of the model's `predict`, such as `noise=False` or `output=0`.
    """
    inputs, targets = _training_rows(model, 1, options)
    x = _axis(inputs[:, 0], 400, 0.1) if x is None else new_inputs(x, inputs, model.feature_names)[:, 0]
    prediction, order = _predict(model, x, options), x.argsort()
    ax = ax or plt.subplots(figsize=(7, 3.8), layout="constrained")[1]
    if options.get("noise") is not False or not hasattr(model.likelihood, "family"):
        ax.plot(*_arrays(inputs[:, 0], targets), ".", color="0.35", markersize=3, label="data", zorder=1)
    ax.plot(*_arrays(x[order], prediction.mean[order]), color="C0", label="mean")
    if not _is_binary(prediction):
        places, lower, upper = _arrays(*(part[order] for part in (x, *prediction.interval(level))))
        ax.fill_between(
            places, lower, upper, color="C0", alpha=0.25, linewidth=0, label=f"{100 * level:g}% interval"
        )
    ax.set_xlabel(_names(model, 1)[0], parse_math=False)
    ax.legend()
    return ax


def maps(
    model: ReadyModel,
    *,
    extent: Sequence[float] | None = None,
    resolution: int = 150,
    axes: Sequence[Axes] | None = None,
    **options: Any,
) -> Sequence[Axes]:
    """Draw the mean and the standard deviation of a model with two inputs, side by side.

    Args:
        model: A fitted ready-made model. For two classes, the mean is the second one's probability.
        extent: Left, right, bottom and top. By default the range of the data.
        resolution: The points along each side.
        axes: Two, to draw in. By default a new figure.
        **options: Those of the model's `predict`, such as `noise=False` or `output=0`.
    """
    inputs, _ = _training_rows(model, 2, options)
    ends = model.train_inputs[0][:, :2].mT if extent is None else inputs.new_tensor(extent).view(2, 2)
    first, second = (_axis(side, resolution, 0.0) for side in ends)
    prediction = _predict(model, torch.cartesian_prod(first, second), options)
    axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")[1] if axes is None else axes
    panels = ("Mean", prediction.mean, "viridis"), ("Standard deviation", prediction.variance.sqrt(), "magma")
    names = _names(model, 2)
    for ax, (title, values, colors) in zip(axes, panels, strict=True):
        mesh = ax.pcolormesh(
            *_arrays(first, second, values.view(resolution, -1).mT), cmap=colors, rasterized=True
        )
        ax.figure.colorbar(mesh, ax=ax)
        ax.set_title(title)
        ax.set_xlabel(names[0], parse_math=False)
        ax.set_ylabel(names[1], parse_math=False)
    axes[1].plot(
        *_arrays(*inputs.mT), ".", color="white", markersize=1.5, alpha=0.5, scalex=False, scaley=False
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
    if _is_binary(prediction):
        is_second = as_vector(y, "y", len(prediction.mean))
        observed, promised = calibration_curve(
            *_arrays(is_second, prediction.mean), n_bins=10, strategy="quantile"
        )
        labels = {"xlabel": "predicted probability", "ylabel": "observed frequency"}
    else:
        targets, is_known = known_targets(prediction, y)
        promised = np.array([*np.arange(0.1, 0.95, 0.1), 0.95, 0.99])
        intervals = (prediction.interval(level) for level in promised)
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
    if (exposure := getattr(model.likelihood, "exposure", None)) is not None:
        y = y / exposure
    if hasattr(model, "num_outputs"):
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


def _predict(model: ReadyModel, x: Tensor, options: dict[str, Any]) -> Any:
    prediction = model.predict(x.detach(), **options)
    if prediction.mean.dim() != 1:
        raise ValueError("The model has more than two classes. Draw the columns of predict(x).mean.")
    return prediction


def _is_binary(prediction: Any) -> bool:
    return isinstance(getattr(prediction, "family", None), Bernoulli)


def _axis(values: Tensor, count: int, margin: float) -> Tensor:
    low, high = map(float, values.aminmax())
    extra = margin * (high - low) if high > low else 0.5
    return torch.linspace(low - extra, high + extra, count, dtype=values.dtype, device=values.device)


def _names(model: ReadyModel, count: int) -> list[str]:
    return [str(name) for name in model.feature_names or (["x"] if count == 1 else ["x[:, 0]", "x[:, 1]"])]


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy(force=True) for tensor in tensors]

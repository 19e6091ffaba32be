"""Pictures of a fit. They need Matplotlib: `pip install gpyx[plot]`."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scipy
import torch
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from sklearn.calibration import calibration_curve
from torch import Tensor

from gpyx.bridge.strategy import noise_variances
from gpyx.data import EPOCH, Kind, new_inputs, read_inputs
from gpyx.guards.checks import checked_count
from gpyx.kernels.tree import metric_coordinates, select_active_dims
from gpyx.models.base import ReadyModel
from gpyx.models.multi_output_gp import MultiOutputGP
from gpyx.results.prediction import Prediction
from gpyx.results.response import as_prediction
from gpyx.results.scores import known_targets

__all__ = ["band", "calibration", "maps", "residuals", "variogram"]

MAX_MARKERS = 3000
"""More training rows than this are thinned, so that they do not hide the fit."""

_BAND_POINTS, _BAND_MARGIN = 400, 0.1
_EXTREMES = 50
_SIZES = ("exposure", "trials")
"""Counts are drawn for one unit of these."""
_DATES = (Kind.DATES, Kind.ZONED_DATES)


def band(
    model: ReadyModel,
    x: Any = None,
    *,
    level: float = 0.95,
    at: Mapping[Any, Any] | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the mean and a central interval of a model with one input, over its data.

    Counts are drawn for an exposure of one, and for two classes there is no interval.

    Args:
        model: A fitted ready-made model.
        x: Where to predict. By default 400 points over the data and a tenth beyond each end.
        level: The probability of the interval.
        at: As for `maps`.
        ax: Where to draw. By default a new figure.
        **options: Those of the model's `predict`, such as `noise=False` or `output=0`.
    """
    inputs, targets = _training_rows(model, 1, options)
    if x is None:
        x = _axis(inputs[:, 0], _BAND_POINTS, _BAND_MARGIN)
    x = new_inputs(x, inputs, model.schema.of_inputs())[:, 0]
    prediction, order = _predict(model, x.unsqueeze(-1), at, options), x.argsort()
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
    at: Mapping[Any, Any] | None = None,
    axes: Sequence[Axes] | None = None,
    **options: Any,
) -> Sequence[Axes]:
    """Draw the mean and the standard deviation of a model with two inputs, side by side.

    Args:
        model: A fitted ready-made model. For two classes, both are of the second one's probability.
        extent: Left, right, bottom and top. By default the range of the data.
        resolution: The points along each side.
        at: Values for covariates and groups, by name or position. By default a covariate is at its median
            or its commonest level, and a group at a new level.
        axes: Two, to draw in. By default a new figure.
        **options: Those of the model's `predict`, such as `noise=False` or `output=0`.
    """
    inputs, _ = _training_rows(model, 2, options)
    corners = (
        model.train_inputs[0][:, model.schema.inputs]
        if extent is None
        else new_inputs([extent[::2], extent[1::2]], inputs, model.schema.of_inputs())
    )
    sides = [_axis(corners[:, column], resolution, 0.0) for column in range(2)]
    prediction = _predict(model, torch.cartesian_prod(*sides), at, options)
    variance = prediction.variance
    if prediction.is_binary and prediction.latent is not None:
        # A label's variance follows from its probability, and says nothing of how well that is known.
        variance = prediction.expectation.variance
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
        prediction: From `predict`, `leave_one_out` or `likelihood(model(x))`. It is judged by how often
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


@torch.no_grad()
def residuals(prediction: Any, y: Any, *, axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """Draw standardised residuals against the predicted means, and against the normal quantiles.

    They are the normal scores of the targets' predicted probabilities, so a right model of any family makes
    them standard normal. Those of counts and classes are spread at random over their steps.

    Args:
        prediction: As for `calibration`.
        y: Its targets.
        axes: Two, to draw in. By default a new figure.
    """
    prediction, generator = as_prediction(prediction), np.random.default_rng(0)
    targets, is_known = known_targets(prediction, y)
    below, through = (
        prediction.cdf(each).double() for each in (targets.nextafter(targets - torch.inf), targets)
    )
    shares = below + (through - below) * below.new_tensor(generator.random(below.shape))
    tail = torch.finfo(targets.dtype).eps
    scores, means = torch.special.ndtri(shares[is_known].clamp(tail, 1 - tail)), prediction.mean[is_known]
    expected = torch.special.ndtri((scores.argsort().argsort() + 0.5) / len(scores))
    # The extremes are what one looks for.
    shown = [*generator.permutation(len(scores))[:MAX_MARKERS], *scores.abs().argsort()[-_EXTREMES:].tolist()]
    axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")[1] if axes is None else axes
    for ax, across, name, slope in zip(
        axes, (means, expected), ("predicted mean", "normal quantile"), (0, 1), strict=True
    ):
        ax.plot(*(part[np.unique(shown)] for part in _arrays(across, scores)), ".", markersize=3)
        middle = float(across.median())
        ax.axline((middle, slope * middle), slope=slope, color="0.5", linestyle="--", linewidth=1)
        ax.set(xlabel=name, ylabel="standardised residual")
    return axes


@torch.no_grad()
def variogram(
    model: ReadyModel,
    *,
    max_distance: float | None = None,
    num_bins: int = 15,
    in_lengthscales: bool = False,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw half the mean squared difference of residuals about the trend by distance, and the model's own.

    Both are averages over the same pairs, among at most 3,000 rows, so any kernel can be judged this way.

    Args:
        model: A fitted ready-made model of Gaussian data.
        max_distance: By default the median distance.
        num_bins: Of equal widths.
        in_lengthscales: Whether to measure in the kernel's metric, as inputs in different units need.
        output: Which, if the model has several.
        ax: Where to draw. By default a new figure.
    """
    rows = _shown_rows(model, output)[:-2]
    if not model.observations.is_gaussian:
        raise ValueError("A variogram needs Gaussian data. Try plot.residuals with leave_one_out.")
    (x,), y, wrapper = model.eval().train_inputs, model.train_targets, model.covar_module
    errors = (y - model._get_train_prior_distribution([x]).mean)[rows]
    noise, x = noise_variances(model.likelihood, y, [x])[rows], x[rows]
    covariance = model.prior_kernel(x).to_dense() + noise.diag()
    places = x[:, model.schema.inputs].double()
    if in_lengthscales:
        places = metric_coordinates(wrapper.base_kernel, select_active_dims(wrapper, x))
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    distances, observed, expected = _arrays(
        torch.pdist(places),
        (errors[first] - errors[second]).square() / 2,
        (covariance[first, first] + covariance[second, second]) / 2 - covariance[first, second],
    )
    reach = (0.0, max_distance or float(np.median(distances)))
    centres, observed, expected = scipy.stats.binned_statistic(
        distances, [distances, observed, expected], bins=checked_count(num_bins, "num_bins", 1), range=reach
    ).statistic
    ax = ax or plt.subplots(figsize=(5.5, 3.8), layout="constrained")[1]
    ax.plot(centres, observed, "o", color="0.35", label="data")
    ax.plot(*(part[~np.isnan(centres)] for part in (centres, expected)), color="C0", label="model")
    ax.set(xlabel="lengthscales" if in_lengthscales else "distance", ylabel="semivariance", xlim=0, ylim=0)
    ax.legend()
    return ax


def _shown_rows(model: ReadyModel, output: int | None) -> Tensor:
    """Some of the training rows, and then the two extreme ones, which set the default range."""
    if not isinstance(model, ReadyModel):
        raise TypeError("Pass a ready-made model, such as a VecchiaGP or an estimator's model_.")
    (x,) = model.train_inputs
    rows = torch.arange(len(x), device=x.device)
    if isinstance(model, MultiOutputGP):
        if output not in range(model.num_outputs):
            raise ValueError(
                f"The model has several outputs. Pass output=, from 0 to {model.num_outputs - 1}."
            )
        rows = rows[x[:, -1] == output]
    across, shown = x[rows, model.schema.inputs[0]], np.random.default_rng(0).permutation(len(rows))
    return rows[[*shown[:MAX_MARKERS].tolist(), int(across.argmin()), int(across.argmax())]]


def _training_rows(model: ReadyModel, num_dims: int, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    rows = _shown_rows(model, options.get("output"))
    x, y = model.train_inputs[0][rows][:, model.schema.inputs], model.train_targets[rows]
    if x.shape[-1] != num_dims:
        raise ValueError(f"The model has {x.shape[-1]} inputs. A band shows one, and maps show two.")
    for name, values in model.observations.per_row().items():
        y = y / values[rows] if name in _SIZES else y
    return x, y


def _predict(
    model: ReadyModel, inputs: Tensor, at: Mapping[Any, Any] | None, options: dict[str, Any]
) -> Prediction:
    x = _typical_row(model, at or {}).repeat(len(inputs), 1)
    x[:, model.schema.inputs] = inputs.detach()
    units: dict[str, Any] = {name: 1.0 for name in _SIZES if name in model.observations.per_row()}
    prediction = model.predict(x, **units | options)
    if prediction.mean.dim() != 1:
        raise ValueError("The model has more than two classes. Draw the columns of predict(x).mean.")
    return prediction


def _typical_row(model: ReadyModel, at: Mapping[Any, Any]) -> Tensor:
    schema = model.schema
    x = model.train_inputs[0][:, : len(schema.kinds)]
    row, others = (
        x.median(0).values,
        {(schema.names or range(x.shape[1]))[k]: k for k in (*schema.covariates, *schema.groups)},
    )
    for position in schema.levels:
        row[position] = x[:, position].mode().values
    for position in schema.groups:
        row[position] = 2 * x[:, position].abs().max() + 1
    for name, value in at.items():
        if name not in others:
            raise ValueError(f"at gives {name!r}, but the covariates and groups are {list(others)}.")
        levels = schema.levels.get(others[name])
        if levels is not None and value not in levels:
            raise ValueError(f"No training row has the level {value!r} in column {name!r}.")
        row[others[name]] = read_inputs([value]).values[0, 0] if levels is None else levels.index(value)
    return row


def _axis(values: Tensor, count: int, margin: float) -> Tensor:
    low, high = map(float, values.aminmax())
    extra = margin * (high - low) if high > low else 0.5
    return torch.linspace(low - extra, high + extra, count, dtype=values.dtype, device=values.device)


def _positions(model: ReadyModel, *columns: Tensor) -> list[np.ndarray]:
    """The model's columns as arrays to draw, with dates again where it was given dates."""
    return [
        np.datetime64(EPOCH) + days * np.timedelta64(timedelta(days=1)) if kind in _DATES else days
        for days, kind in zip(_arrays(*columns), model.schema.of_inputs().kinds, strict=True)
    ]


def _label(ax: Axes, model: ReadyModel) -> None:
    schema = model.schema.of_inputs()
    kinds = schema.kinds
    names = schema.names or (
        ["x"] if len(model.schema.kinds) == 1 else [f"x[:, {k}]" for k in model.schema.inputs]
    )
    units = {Kind.ZONED_DATES: " (UTC)", Kind.DURATIONS: " (days)"}
    for axis, name, kind in zip((ax.xaxis, ax.yaxis), names, kinds, strict=False):
        axis.set_label_text(f"{name}{units.get(kind, '')}", parse_math=False)
        if kind in _DATES:
            axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy(force=True) for tensor in tensors]

"""How well a prediction matches held-out targets."""

from typing import Any

import torch
from torch import Tensor

from gpyx.guards.checks import require_finite
from gpyx.results.prediction import Prediction, as_targets, tail_probability
from gpyx.results.response import as_prediction


@torch.no_grad()
def scores(prediction: Any, y: Any, *, level: float = 0.95) -> dict[str, float]:
    """Means over the targets that are not NaN, in the data's units. Lower is better, except for coverage.

    Args:
        prediction: From `predict`, or `likelihood(model(x))` of a GPyTorch model.
        y: The targets, in the shape of the prediction's mean.
        level: The probability of the central intervals.

    Returns:
        `rmse`; `log_loss`, the negative log density; `crps`, the continuous ranked probability score, which
        is estimated from 200 seeded draws unless the prediction is normal or of two classes;
        `interval_score`, the width plus 2 / (1 - level) times any miss; and `coverage`.
    """
    # scikit-learn takes as long to import as GPyTorch does.
    from sklearn.metrics import mean_pinball_loss, root_mean_squared_error

    prediction, tail = as_prediction(prediction), tail_probability(level)
    # Before y is read, so that several classes are refused for what they are.
    interval = prediction.interval(level)
    targets, is_known = known_targets(prediction, y)
    truth, mean, lower, upper = (
        part[is_known].double().numpy(force=True) for part in (targets, prediction.mean, *interval)
    )
    pinball = mean_pinball_loss(truth, lower, alpha=tail) + mean_pinball_loss(truth, upper, alpha=1 - tail)
    return {
        "rmse": float(root_mean_squared_error(truth, mean)),
        "log_loss": -prediction.log_density(targets)[is_known].mean().item(),
        "crps": prediction.crps(targets)[is_known].mean().item(),
        "interval_score": float(pinball / tail),
        "coverage": float(((lower <= truth) & (truth <= upper)).mean()),
    }


def known_targets(prediction: Prediction, y: Any) -> tuple[Tensor, Tensor]:
    """`y` as a tensor like the prediction's mean, and where it is not NaN."""
    mean, targets = prediction.mean, as_targets(y, prediction.mean)
    is_known = ~targets.isnan()
    if not is_known.any():
        raise ValueError("There is no target to compare with.")
    require_finite(targets.where(is_known, 0.0).reshape(len(mean), -1), "y", "Set it to NaN to leave it out.")
    family = prediction.family
    if family is not None and not family.is_possible(targets[is_known]).all():
        raise ValueError(f"y must be {family.values}. For labels, pass y == model.classes[1].")
    return targets, is_known

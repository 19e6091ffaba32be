"""Each training row predicted from all the others, in closed form.

With Q = inv(C) - inv(C) H inv(H' inv(C) H) H' inv(C), row i has the mean y_i - (Q y)_i / Q_ii and the
variance 1 / Q_ii. For non-Gaussian data y and C are those of the Gaussian sites.
"""

import torch
from torch import Tensor

from gpyx.bridge.means import BasisMean, orthonormalizer
from gpyx.bridge.precision import precision_of
from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.linalg.members import Members
from gpyx.linalg.precision import Precision, WithEffects
from gpyx.models.base import ReadyModel
from gpyx.results.prediction import Prediction, VariancesOnly
from gpyx.results.response import observed

_WIDENING = 1.5
"""A row is told of its later neighbours only by their conditionals, so the exact answer takes more."""

_LOST_SHARE = 1e-10
"""If the trend takes all but this share of a row's precision, the row alone determines a coefficient."""


@torch.no_grad()
def leave_one_out(model: ReadyModel) -> Prediction:
    """Predict each of `model.train_targets` from the other rows, to pass to `scores` or a plot.

    The trend and any random intercepts are estimated again without the row; the other parameters stay. Rows
    are predicted one by one, so the result has no samples or covariance. Cost: a few likelihoods.
    """
    if not isinstance(model, ReadyModel):
        raise TypeError("Pass a ready-made model, such as a VecchiaGP or an estimator's model_.")
    observations, (x,), trend = model.eval().observations, model.train_inputs, model.mean_module
    if observations.family is None and not observations.is_gaussian:
        raise ValueError("An RVM classifier has no closed form for it. Cross-validate an RVMClassifier.")
    features, noise, _, residuals = model._trend_strategy()._data
    columns = trend.columns(x) if isinstance(trend, BasisMean) else x[:, :0]
    orthonormal, members = columns.double() @ orthonormalizer(columns), Members(noise.shape[:-1])
    parts = [
        _left_out(precision_of(model.prior_kernel, features, own_noise, _WIDENING), orthonormal, own.double())
        for own_noise, own in zip(members.unbind(noise, 1), members.unbind(residuals[..., 0], 1), strict=True)
    ]
    fitted, variances = (members.stack(part).to(x) for part in zip(*parts, strict=True))
    mean = trend(x) + fitted
    if (family := observations.family) is None:
        return Prediction(mean, [VariancesOnly(variances)])
    mean = mean + model.likelihood.offset(observations.exposure, mean)
    return observed(Prediction(mean, [VariancesOnly((variances - noise).clamp_min(0))]), family)


def _left_out(precision: Precision | WithEffects, columns: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The means and the variances, for a trend whose columns are orthonormal or zero."""
    solved, of_y = precision.solve(torch.column_stack([columns, y])).tensor_split([columns.shape[1]], 1)
    lower, _ = jittered_cholesky(columns.mT @ solved + (~columns.any(0)).diag_embed())
    root = torch.linalg.solve_triangular(lower, solved.mT, upper=False)
    whole = precision.diagonal()
    diagonal = whole - root.square().sum(0)
    means = y - (of_y[:, 0] - root.mT @ (root @ y)) / diagonal
    # The others say nothing about such a row, so it gets a far wider spread than the data have.
    is_known, vague = diagonal > _LOST_SHARE * whole, len(y) * (y.square().mean() + 1 / whole)
    return means.where(is_known, 0.0), diagonal.reciprocal().where(is_known, vague)

"""How `fit` learns a noise variance that changes over the inputs.

A row's squared leave-one-out error, in units of its predicted variance, tells by what factor its noise is
off. Those corrected variances are gamma observations of the true one, so a second, sparse GP smooths them and
learns how fast the noise changes. The two models take turns, as in a double generalised linear model.
"""

from math import sqrt

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.bridge.means import BasisMean
from gpyx.bridge.mixin import PredictionMixin
from gpyx.fic.active_set import select_active_set
from gpyx.fic.kernel import FICKernel
from gpyx.fitting.optimizer import WARM_START_TOLERANCE, FitResult, Optimizer
from gpyx.fitting.starting_values import start_kernel
from gpyx.fitting.warm_start import random_rows
from gpyx.linalg.operator import inv_gram_logdet
from gpyx.models.base import ReadyModel, default_kernel
from gpyx.observations.likelihood import VariationalLikelihood
from gpyx.observations.varying import NoiseField, VaryingNoise
from gpyx.parallel.ranks import unsharded

MAX_TURNS = 12
SETTLED = 0.1
"""The root mean square change of the log variances below which the turns end."""

POINTS = (30, 200)
"""The least and the most inducing points of the second GP. In between they are the root of the rows."""
SCALE_ROWS = 4000
"""The most rows from which it learns its variance and lengthscales."""

LEAST_SHARE = 1e-6
"""Of a row's variance. A smaller squared error, or a smaller part for the noise, counts as this much."""


class _LogVariance(PredictionMixin, ExactGP):
    """The second GP."""

    adds_trend_uncertainty = False

    def __init__(self, x: Tensor) -> None:
        super().__init__(x, torch.ones_like(x[:, 0]), VariationalLikelihood("gamma"))
        kernel = default_kernel(x.shape[-1], 2.5).to(x)
        start_kernel(kernel, x, x.new_ones(()))
        points = select_active_set(x, min(max(POINTS[0], int(sqrt(len(x)))), POINTS[1]), kernel=kernel)
        self.mean_module = BasisMean("constant")
        self.covar_module = FICKernel(kernel, points, approximation="variational")
        self.to(x).likelihood.requires_grad_(False)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def observe(self, x: Tensor, variances: Tensor, degrees_of_freedom: Tensor) -> None:
        self.set_train_data(x, variances, strict=False)
        self.likelihood.raw_shape.data = (degrees_of_freedom / 2).log()


def with_varying_noise(optimizer: Optimizer, result: FitResult) -> FitResult:
    """Continue from the `result` of a model's own recipe, if its noise is to vary."""
    model = optimizer.model
    if not isinstance(model.observations, VaryingNoise):
        return result
    field, (x,) = model.train().likelihood.noise_covar, model.train_inputs
    inputs, rows = x[:, field.columns], random_rows(model, SCALE_ROWS)
    second = _LogVariance(inputs)
    scales = Optimizer(second)
    for _ in range(MAX_TURNS):
        before = field.factors(x)
        with unsharded():
            variances, degrees_of_freedom = _corrected_variances(model)
            second.train().observe(inputs[rows], variances[rows], degrees_of_freedom[rows])
            scales.maximize(tolerance=WARM_START_TOLERANCE)
            second.observe(inputs, variances, degrees_of_freedom)
            _set_field(field, second)
        if (field.factors(x) / before).log().square().mean() < SETTLED**2:
            break
        optimizer.maximize_with_refreshes(tolerance=WARM_START_TOLERANCE)
    return optimizer.result(optimizer.maximize_with_refreshes()[1])


def _corrected_variances(model: ReadyModel) -> tuple[Tensor, Tensor]:
    """Each row's estimate of its noise; and its degrees of freedom, the noise's share of its variance."""
    (x,) = model.train_inputs
    with torch.no_grad():
        # This brings the trend up to date.
        prior = model._get_train_prior_distribution([x])
        noise, residuals = model.observations.new_rows(x, True)[1], model.train_targets - prior.mean
    noise, residuals = noise.clone().requires_grad_(), residuals.requires_grad_()
    gram, logdet = inv_gram_logdet(prior.lazy_covariance_matrix.add_diagonal(noise), residuals.unsqueeze(-1))
    # These are inv(C) times the residuals, and the diagonal of inv(C), under any approximation.
    (solved,) = torch.autograd.grad(gram.sum() / 2, residuals, retain_graph=True)
    (precisions,) = torch.autograd.grad(logdet, noise)
    noise = noise.detach()
    shares = (noise * precisions).clamp(LEAST_SHARE, 1)
    return noise * (noise * solved.square() / shares).clamp_min(LEAST_SHARE), shares


@torch.no_grad()
def _set_field(field: NoiseField, second: _LogVariance) -> None:
    points = second.covar_module.inducing_points
    with settings.debug(False):
        logs = second.eval()(points).mean
    level = second.mean_module.beta
    field.points, field.values = points, logs - level
    field.lengthscale = second.covar_module.base_kernel.base_kernel.lengthscale.flatten()
    field.noise = level.exp().maximum(2 * field.raw_noise_constraint.lower_bound)

"""The marginal likelihood with the trend coefficients profiled out."""

from math import log, pi
from typing import Any

from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.bridge.means import BasisMean, find_basis_mean
from gpyx.bridge.noise import observed_part
from gpyx.guards.inference_mode import lasting_tensors


class ProfiledMarginalLogLikelihood(ExactMarginalLogLikelihood):
    """log N(y; H beta, C) / n at the best beta, which it writes to the model's `BasisMean`.

    A drop-in `ExactMarginalLogLikelihood` for any covariance operator: it adds priors and added loss
    terms, and equals the stock one if the model has no `BasisMean`. It factors C once.

    Args:
        restricted: Whether to integrate `beta` out under a flat prior, which is REML. That adds
            -log|H' inv(C) H / (2 pi)| / 2, and so allows for the variance that the trend takes up.
    """

    def __init__(self, likelihood: Likelihood, model: ExactGP, *, restricted: bool = False) -> None:
        super().__init__(likelihood, model)
        self.restricted = restricted

    def forward(
        self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        total = self.log_likelihood(function_dist, target, *params, **kwargs)
        return self._add_other_terms(total, params) / function_dist.event_shape.numel()

    def log_likelihood(
        self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        """The total over rows, `(*batch,)`, without priors."""
        num_rows = function_dist.mean.shape[-1]
        if target.shape[-1] != num_rows:
            raise ValueError(
                f"The targets have shape {tuple(target.shape)}, but there are {num_rows} inputs."
            )
        marginal, mean = self.likelihood(function_dist, *params, **kwargs), find_basis_mean(self.model)
        if mean is not None:
            return profiled_log_prob(marginal, target, mean, restricted=self.restricted)
        if isinstance(marginal, MultivariateNormal):
            marginal, target, _ = observed_part(marginal, target)
        fast = settings.fast_computations
        with fast(fast.covar_root_decomposition.on(), log_prob=True, solves=fast.solves.on()):
            return marginal.log_prob(target)


@lasting_tensors()
def profiled_log_prob(marginal: Any, target: Tensor, mean: BasisMean, *, restricted: bool = False) -> Tensor:
    """Set the `beta` of `mean` to its best value, and return the log density of `target` there.

    A marginal distribution that is not normal does so in its own method of this name.
    """
    if not isinstance(marginal, MultivariateNormal):
        if restricted:
            raise ValueError("REML is defined for Gaussian observations. Leave restricted out.")
        return marginal.profiled_log_prob(target, mean)
    marginal, target, observed = observed_part(marginal, target)
    if observed is not None:
        mean.keep_rows(observed)
    quadratic, logdet = mean.profile(
        marginal.lazy_covariance_matrix, target - marginal.mean, restricted=restricted
    )
    return -(quadratic + logdet + target.shape[-1] * log(2 * pi)) / 2

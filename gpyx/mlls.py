"""The marginal likelihood with the trend coefficients profiled out."""

from math import log, pi
from typing import Any

from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from gpyx.means import find_basis_mean


class ProfiledMarginalLogLikelihood(ExactMarginalLogLikelihood):
    """log N(y; H beta, C) / n at the best beta, which it writes to the model's `BasisMean`.

    A drop-in `ExactMarginalLogLikelihood` for any covariance operator: it adds priors and added loss
    terms, and equals the stock one if the model has no `BasisMean`. It factors C once, and is not
    affected by `fast_computations(log_prob=False)`, which importing BoTorch sets.
    """

    def forward(
        self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        total = self.log_likelihood(function_dist, target, *params, **kwargs)
        return self._add_other_terms(total, params) / function_dist.event_shape.numel()

    def log_likelihood(
        self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        """The total over rows, `(*batch,)`, without priors."""
        marginal = self.likelihood(function_dist, *params, **kwargs)
        num_rows = marginal.mean.shape[-1]
        if target.shape[-1] != num_rows:
            raise ValueError(
                f"The targets have shape {tuple(target.shape)}, but there are {num_rows} inputs."
            )
        mean = find_basis_mean(self.model)
        if mean is None:
            fast = settings.fast_computations
            with fast(fast.covar_root_decomposition.on(), log_prob=True, solves=fast.solves.on()):
                return marginal.log_prob(target)
        quadratic, logdet = mean.profile(marginal.lazy_covariance_matrix, target - marginal.mean)
        return -(quadratic + logdet + num_rows * log(2 * pi)) / 2

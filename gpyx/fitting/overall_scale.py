"""The common factor of the kernel and the noise, solved for instead of searched for.

If the covariance s C gives the quadratic form q / s on n rows, the best s is q / n. That removes the
steepest direction from a search, and lets starts be compared without fitting their variances.
"""

from math import log, pi

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.bridge.means import find_basis_mean
from gpyx.fitting.parameters import MARGIN
from gpyx.fitting.starting_values import start_parameter
from gpyx.fitting.terms import Term, covariance_node, is_trainable, terms_of
from gpyx.linalg.low_rank import TINY
from gpyx.linalg.operator import inv_gram_logdet

MAX_VARIANCE_RATIO, STIFFNESS = 1e4, 10.0
"""A smooth term can gain without end from a variance far above the targets', as it turns into a polynomial.
Rounding then swamps the other terms. So each e-fold past this ratio, squared, costs this many nats."""


class OverallScale:
    """Of a model with one Gaussian noise variance, whose terms all have an output scale.

    Attributes:
        factor: The best s at the latest call of `log_likelihood`.
    """

    def __init__(self, model: ExactGP, terms: list[Term], is_restricted: bool) -> None:
        self._model, self._is_restricted, self.factor = model, is_restricted, 1.0
        self._scales: list[ScaleKernel] = list(dict.fromkeys(term.scale for term in terms))
        # Those of other terms, such as a linear one, are not in the units of the targets.
        self._variances: list[ScaleKernel] = [term.scale for term in terms if term.ranges]

    @classmethod
    @torch.no_grad()
    def of(cls, model: ExactGP, *, is_restricted: bool = False) -> OverallScale | None:
        """None unless every variance is free to follow the factor, and no prior has a say."""
        likelihood = model.likelihood
        if type(likelihood) is not GaussianLikelihood or model.train_targets.dim() != 1:
            return None
        if any(model.named_priors()) or any(model.named_added_loss_terms()):
            return None
        if likelihood.noise.numel() != 1 or not _is_free(likelihood.noise_covar, "noise"):
            return None
        # A parameter elsewhere, such as the variance of a group's effect, would not follow the factor.
        owners = (part for part in model.modules() if any(True for _ in part.parameters(recurse=False)))
        if not all(isinstance(part, Kernel | Mean) or part is likelihood.noise_covar for part in owners):
            return None
        if (node := covariance_node(model)) is None or node.kernel.batch_shape or node.x.dim() != 2:
            return None
        terms = terms_of(node)
        scales: list[ScaleKernel] = [term.scale for term in terms]
        are_free = all(
            _is_free(scale, "outputscale") and not scale.raw_outputscale_constraint.lower_bound.any()
            for scale in scales
        )
        return cls(model, terms, is_restricted) if are_free else None

    def log_likelihood(self) -> Tensor:
        """In nats a row, at the best factor that keeps the noise above its bound."""
        model, inputs, noise = self._model, self._model.train_inputs, self._model.likelihood.noise_covar
        marginal, mean = model.likelihood(model(*inputs), *inputs), find_basis_mean(model)
        covariance, residuals = marginal.lazy_covariance_matrix, model.train_targets - marginal.mean
        count = num_rows = len(residuals)
        if mean is None:
            quadratic, logdet = inv_gram_logdet(covariance, residuals.unsqueeze(-1))
        else:
            quadratic, logdet = mean.profile(covariance, residuals, restricted=self._is_restricted)
            count -= mean.rank if self._is_restricted else 0
        least = ((1 + MARGIN) * noise.raw_noise_constraint.lower_bound / noise.noise).sum()
        factor = (quadratic.sum() / max(count, 1)).maximum(least).clamp_min(TINY)
        self.factor = factor.item()
        spread = model.train_targets.var(correction=0) if mean and mean.rank else residuals.square().mean()
        most = MAX_VARIANCE_RATIO * (spread / factor + noise.noise.sum())
        excess = sum((scale.outputscale / most).clamp_min(1).log().square() for scale in self._variances)
        deviance = quadratic.sum() / factor + count * factor.log() + logdet.sum() + 2 * STIFFNESS * excess
        return -(deviance / num_rows + log(2 * pi)) / 2

    @torch.no_grad()
    def multiply(self, factor: float) -> None:
        noise = self._model.likelihood.noise_covar
        start_parameter(noise, "noise", factor * noise.noise, overwrite=True)
        for scale in self._scales:
            start_parameter(scale, "outputscale", factor * scale.outputscale, overwrite=True)


def _is_free(module: torch.nn.Module | None, name: str) -> bool:
    return is_trainable(module, name) and isinstance(getattr(module, f"raw_{name}_constraint"), GreaterThan)

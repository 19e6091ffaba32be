"""Posterior sample paths for BoTorch. Importing this module adds them to its `draw_matheron_paths`.

A path is a draw from the prior plus the posterior mean of what that draw leaves of the targets (Wilson et
al. 2020). BoTorch gets the mean from a dense solve; here the approximation predicts it.
"""

from typing import Any

import torch
from botorch.models.gpytorch import GPyTorchModel
from botorch.sampling.pathwise import SamplePath, gaussian_update
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from botorch.sampling.pathwise.utils import (
    get_input_transform,
    get_output_transform,
    get_train_inputs,
    get_train_targets,
)
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.bridge.strategy import training_rows
from gpyx.bridge.wrapper import ApproximationKernel

_ROWS_PER_CHUNK = 4096
"""Bounds the memory of the prior's random features."""


class _BaseProcess(ExactGP, GPyTorchModel):
    """What BoTorch's samplers of a prior need to see of the base kernel."""

    def __init__(self, x: Tensor, kernel: Kernel) -> None:
        super().__init__(x, x[..., 0], GaussianLikelihood())
        self.mean_module, self.covar_module = ZeroMean(), kernel


class PosteriorPaths(SamplePath):
    """Maps `(*any, t, d)` to values whose batch shape is `any` broadcast with `(*sample_shape, *batch)`."""

    @torch.no_grad()
    def __init__(self, model: ExactGP, sample_shape: torch.Size, prior_sampler: Any) -> None:
        super().__init__()
        self.mean_module, self.covar_module = model.mean_module, model.covar_module
        self.input_transform, self.output_transform = get_input_transform(model), get_output_transform(model)
        (x,), y = get_train_inputs(model, transformed=True), get_train_targets(model, transformed=True)
        normal = MultivariateNormal(self.mean_module(x), self.covar_module(x))
        prior, noise, residuals = training_rows([x], normal, y, model.likelihood)
        kernel, scale, batch_shape = prior.kernel, prior.scale[..., 0], residuals.shape[:-2]

        # Members that share a base kernel still need draws of their own.
        shared = batch_shape[: len(batch_shape) - len(kernel.base_kernel.batch_shape)]
        process = _BaseProcess(prior.x1, kernel.base_kernel)
        self.prior_paths = prior_sampler(model=process, sample_shape=sample_shape + shared)
        parts = prior.x1.split(_ROWS_PER_CHUNK, -2)
        draws = torch.cat(
            [kernel.approximate_draw(self.prior_paths, part, training=True) for part in parts], -1
        )
        draws = scale.sqrt() * draws + noise.sqrt() * torch.randn_like(draws)
        columns = residuals - draws.reshape(-1, *batch_shape, x.shape[-2]).movedim(0, -1)
        self._posterior = kernel.condition(prior.x1, noise, scale[..., 0], columns)
        self._numbers = torch.arange(sample_shape.numel()).view(*sample_shape, *[1] * len(batch_shape), 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        prior = self.covar_module(x)
        draws = prior.scale[..., 0].sqrt() * prior.kernel.approximate_draw(self.prior_paths, prior.x1)
        # Each row is a test set of its own, so that no joint covariance is built.
        rows = prior.x1[(None,) * (draws.dim() + 1 - prior.x1.dim())].movedim(-2, 0).unsqueeze(-2)
        means = self._posterior.predict(rows)[0].squeeze(-2).movedim(0, -2)
        numbers = self._numbers.to(x.device)[(None,) * (means.dim() - self._numbers.dim())]
        return self.mean_module(x) + draws + means.take_along_dim(numbers, -1).squeeze(-1)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """Only fully Bayesian models are ensembles, and they take no kernel."""


_draw_stock = DrawMatheronPaths.dispatch(ExactGP)


@DrawMatheronPaths.register(ExactGP)
def _draw(model: ExactGP, *, update_strategy: Any, **options: Any) -> SamplePath:
    if not any(isinstance(part, ApproximationKernel) for part in model.modules()):
        return _draw_stock(model, update_strategy=update_strategy, **options)
    if update_strategy is not gaussian_update:
        raise ValueError("A gpyx kernel conditions the paths itself. Leave update_strategy out.")
    return PosteriorPaths(model, **options)

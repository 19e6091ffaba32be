"""The kernel that turns an `ExactGP` into FIC."""

from collections.abc import Callable
from copy import deepcopy
from functools import reduce
from typing import Any, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.strategy import PredictionStrategy
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.fic.latent import latent_priors
from gpyx.fic.operator import Source, StreamedFICLinearOperator
from gpyx.fic.posterior import FICPosterior, FICPredictionStrategy
from gpyx.fic.process import Prior, product
from gpyx.guards.checks import require_choice, require_finite, require_small
from gpyx.kernels.rows import with_each_output
from gpyx.observations.likelihood import LatentLikelihood
from gpyx.observations.marginal import SiteStrategy
from gpyx.observations.smoothers import WithLowRank

APPROXIMATIONS = ("fic", "sr", "variational")


class FICKernel(ApproximationKernel):
    """The fully independent conditional: Q + diag(K - Q), with Q = K_xz inv(K_zz) K_zx.

    The diagonal belongs to a row, not to its location: no two rows share it, in training or prediction.
    With u inducing points, a loss and its gradient cost O(n u^2) time and O(n d + u^2) memory.

    Args:
        base_kernel: Any GPyTorch kernel. With q outputs, each inducing point serves all, and u grows q-fold.
        inducing_points: `(*batch, u, d)`, in the space that this kernel is called on; they are copied.
        learn_inducing_points: Whether they are a parameter. Under FIC, learning them shrinks the noise
            towards zero; learn them with `approximation="variational"`, as `FICGP` does.
        approximation: `"fic"`; `"sr"`, the subset of regressors, which is Q alone; or `"variational"`,
            Titsias' bound (SGPR).
        active_dims: The columns to read, of the inputs and of inducing points that have them all.
    """

    defining_options = ("approximation",)
    inducing_points: Tensor
    _output_counts: tuple[int, ...] = ()  # for each column of indices that `on_rows` has added

    def __init__(
        self,
        base_kernel: Kernel,
        inducing_points: Tensor,
        *,
        learn_inducing_points: bool = False,
        approximation: str = "fic",
        active_dims: Any = None,
    ) -> None:
        super().__init__(base_kernel, active_dims=active_dims)
        require_choice(approximation, "approximation", APPROXIMATIONS)
        self.approximation = approximation
        if not isinstance(inducing_points, Tensor):
            inducing_points = torch.from_numpy(np.array(inducing_points))
        least = torch.float32 if inducing_points.is_floating_point() else torch.float64
        points = inducing_points.detach().to(torch.promote_types(inducing_points.dtype, least), copy=True)
        points = points.reshape(-1, 1) if points.dim() < 2 else points
        if self.active_dims is not None and points.shape[-1] > self.active_dims.max():
            points = points[..., self.active_dims]
        require_finite(points, "inducing_points")
        require_small((*points.shape[:-1], points.shape[-2]), "The inducing points' covariance", "Use fewer.")
        self.batch_shape = points.shape[:-2]
        if learn_inducing_points:
            self.inducing_points = torch.nn.Parameter(points)
        else:
            self.register_buffer("inducing_points", points)

    def unexplained_variance(self, x: Tensor) -> Tensor:
        """diag(K - Q) at `(*batch, n, d)`. Where it is well below the noise, more points would not help."""
        rows = self(x)
        return rows.kernel.process().unexplained(rows.x1).to(x.dtype)

    def add_noise(self, x: Tensor, noise: Tensor, scale: Tensor) -> LinearOperator:
        noise = noise.to(torch.promote_types(x.dtype, noise.dtype))
        return StreamedFICLinearOperator(x, noise, source=Source(self.process(scale)))

    def condition(
        self,
        x: Tensor,
        noise: Tensor,
        scale: Tensor,
        columns: Tensor,
        *,
        is_gaussian: bool = True,
        measures_gaps: bool = False,
    ) -> FICPosterior:
        # The posterior's factors hold only for the present parameters, so it gets a copy that cannot change.
        owner = self if torch.is_grad_enabled() else deepcopy(self).requires_grad_(False)
        prior = owner.process(scale)
        posterior = FICPosterior(prior, prior.statistics(x, noise, columns))
        if measures_gaps:
            posterior.measure_gaps(x, noise, columns[:, 0])
        return posterior

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        prior = self.process()
        left, diagonal = prior.parts(x1, training=False)
        if torch.equal(x1, x2):
            return (left @ left.mT + diagonal.diag_embed()).to(x1.dtype)
        return (left @ prior.parts(x2, training=False)[0].mT).to(x1.dtype)

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        if self.approximation != "sr" and torch.equal(x1, x2):
            result = super().diagonal(x1, x2)
            return result.expand(*torch.broadcast_shapes(result.shape[:-1], self.batch_shape), -1)
        prior = self.process()
        left, right = (prior.parts(x, training=False)[0] for x in (x1, x2))
        return (left * right).sum(-1).to(x1.dtype)

    def approximate_draw(
        self, draw: Callable[[Tensor], Tensor], x: Tensor, *, training: bool = False
    ) -> Tensor:
        if not training and self.approximation != "sr":
            return draw(x)
        prior = self.process()
        factor, diagonal = prior.parts(x, training=True)
        weights = product(prior.whitener, draw(prior.inducing_points).double().unsqueeze(-1))
        values = product(factor, weights).squeeze(-1)
        return (values + diagonal.sqrt() * torch.randn_like(values) if training else values).to(x.dtype)

    def on_rows(self, base_kernel: Kernel, num_outputs: int) -> Self:
        result = super().on_rows(base_kernel, num_outputs)
        result._output_counts = (*self._output_counts, num_outputs)
        return result

    def prediction_strategy(self, *args: Any) -> PredictionStrategy:
        is_gaussian = not isinstance(args[-1], LatentLikelihood)
        return FICPredictionStrategy(*args) if is_gaussian else SiteStrategy(*args)

    def latent_priors(self, x: Tensor, noise: Tensor, scale: Tensor) -> list[WithLowRank]:
        """For non-Gaussian data, the prior of the latent values under each entry of the batch."""
        return latent_priors(self.process(scale), x, noise.shape[:-1])

    def __getitem__(self, index: Any) -> Self:
        if self.inducing_points.dim() == 2:
            return super().__getitem__(index)
        whole = self.expand_batch(self.batch_shape)
        return self._with_parts(whole.base_kernel[index], whole.inducing_points[index])

    def expand_batch(self, *sizes: Any) -> Self:
        if self.inducing_points.dim() == 2:
            return super().expand_batch(*sizes)
        batch_shape = sizes[0] if isinstance(sizes[0], tuple) else torch.Size(sizes)
        base = (
            self.base_kernel.expand_batch(batch_shape) if self.base_kernel.batch_shape else self.base_kernel
        )
        return self._with_parts(base, self.inducing_points.expand(*batch_shape, -1, -1))

    def _with_parts(self, base_kernel: Kernel, points: Tensor) -> Self:
        result = deepcopy(self, {id(self.base_kernel): base_kernel})
        result.inducing_points.data, result.batch_shape = points.detach().clone(), points.shape[:-2]
        return result

    def process(self, scale: Tensor | None = None) -> Prior:
        """The approximate process at the present parameters, times any `scale`. Cost: O(u^3)."""
        scale = self.inducing_points.new_ones(()) if scale is None else scale
        points = reduce(with_each_output, self._output_counts, self.inducing_points)
        return Prior(self.base_kernel, points, scale, self.approximation)

    def extra_repr(self) -> str:
        return f"num_inducing={self.inducing_points.shape[-2]}, approximation={self.approximation!r}"

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # A greedy selection may have stopped at another number of points than this kernel's.
        saved, points = state_dict.get(prefix + "inducing_points"), self.inducing_points
        if saved is not None and (saved.shape[:-2], saved.shape[-1]) == (points.shape[:-2], points.shape[-1]):
            points.data = saved.to(points, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args)

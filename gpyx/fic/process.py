"""The approximate process, in the notation of `statistics`.

It is sqrt(scale) (v'a + e), with u weights a, standard normal at first, and independent errors e of
variance w. The work is done in float64, because k(Z, Z) is usually too ill-conditioned for float32.
"""

import warnings
from math import prod

import numpy as np
import torch
from gpytorch.kernels import Kernel
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from gpyx.fic.statistics import DOUBLE, SINGLE, Products, row_statistics
from gpyx.guards.checks import require_small
from gpyx.kernels.cross import cross_covariance, cross_kernel, row_chunks
from gpyx.linalg.low_rank import TINY, Sums, jittered_cholesky, trying_single
from gpyx.linalg.single import prefers_single, whitens_in_single
from gpyx.linalg.triangular import lower_inverse, lower_product
from gpyx.parallel.ranks import Ranks

NOISE_FLOOR = 1e-12
"""The least noise, relative to the kernel's variance. Below it, the rounding of w would decide the result."""

JITTER_MARGIN = 1e6
"""Jitter in k(Z, Z) does not show in the results if the noise is this many times larger."""

NEGLIGIBLE_COST = 2e-3
"""In nats a row. Inducing points that lose less are as good as all rows."""

PROBE_ROWS = 5000
"""The most rows on which that loss is measured."""


class Prior:
    """The process at the kernel's present parameters. Cost: O(u^3).

    Args:
        kernel: The base kernel.
        inducing_points: `(*batch, u, d)`.
        scale: `(*batch,)`, a factor on the kernel.
        approximation: `"fic"`, `"sr"` or `"variational"`.
    """

    def __init__(self, kernel: Kernel, inducing_points: Tensor, scale: Tensor, approximation: str) -> None:
        self.kernel, self.inducing_points, self.approximation = kernel, inducing_points, approximation
        self.scale = scale.double()
        matrix = cross_covariance(kernel, inducing_points, inducing_points)
        self.rank = matrix.shape[-1]
        self.batch_shape = np.broadcast_shapes(matrix.shape[:-2], scale.shape)
        self._factor, jitter = jittered_cholesky(matrix)
        self.whitener = lower_inverse(self._factor)
        self._variance = variance = matrix.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True) / max(
            self.rank, 1
        )
        self._floor = NOISE_FLOOR * variance + TINY
        self._safe_noise = (JITTER_MARGIN * jitter.unsqueeze(-1) * variance).maximum(self._floor).detach()

    @property
    def least_noise(self) -> Tensor:
        """What `statistics` raises a smaller noise to, `(*batch, 1)`."""
        return self._floor * self.scale.unsqueeze(-1)

    def statistics(
        self, x: Tensor, noise: Tensor, columns: Tensor, ranks: Ranks | None = None, large: Products = DOUBLE
    ) -> Sums:
        """Sum over rows `(*batch, n, d)` with noise `(*batch, n)` and targets `(*batch, n, k)`. O(n u^2).

        With `ranks`, each visits its own share of the rows.
        """
        if ranks is not None:
            ranks.require_same(
                x.device,
                {
                    "the inputs": x,
                    "the noise": noise,
                    "the targets or the mean": columns,
                    "the kernel": self.kernel,
                    "the output scale": self.scale,
                    "the inducing points": self.inducing_points,
                    "the approximation": self.approximation,
                },
            )
        noise = noise.double() / self.scale.unsqueeze(-1)
        if (noise < self._safe_noise).any():
            message = "The noise is very small beside the kernel's variance, so a relative jitter was added."
            warnings.warn(message, NumericalWarning, stacklevel=1)
        batch_shape = np.broadcast_shapes(self.batch_shape, x.shape[:-2], noise.shape[:-1])
        require_small((*batch_shape, self.rank, self.rank), "This batch of models", "Use smaller batches.")
        rows = slice(None) if ranks is None else ranks.share(x.shape[-2])

        def add_up(x: Tensor, noise: Tensor, columns: Tensor, points: Tensor, factor: Tensor) -> Sums:
            cross = cross_kernel(self.kernel, points, x[..., rows, :])
            own = noise[..., rows], columns[..., rows, :]
            return row_statistics(cross, factor, self.whitener, *own, self.approximation, large)

        columns = columns.double() / self.scale.sqrt()[..., None, None]
        inputs = (x, noise.maximum(self._floor), columns, self.inducing_points, self._factor)
        return add_up(*inputs) if ranks is None else Sums(*ranks.sum(add_up, inputs, self.kernel))

    def inv_gram_logdet(
        self, x: Tensor, noise: Tensor, columns: Tensor, ranks: Ranks | None
    ) -> tuple[Tensor, Tensor]:
        """`columns' inv(C) columns` and `log|C|`, which includes any variational trace term."""

        def add_up(is_single: bool) -> Sums:
            return self.statistics(x, noise, columns, ranks, SINGLE if is_single else DOUBLE)

        # Ranks may have different cards, but must take the same steps.
        is_single = ranks is None and prefers_single(noise)
        is_single = is_single and whitens_in_single(
            self.whitener, self._variance, noise / self.scale.unsqueeze(-1)
        )
        gram, logdet = trying_single(add_up, is_single, x.shape[-2])
        return gram, logdet + x.shape[-2] * self.scale.log()

    def cross(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """k(Z, x), `(*batch, u, t)`, and k(x, x), `(*batch, t)`, without the scale."""
        if self.whitener.dim() > 2:
            return cross_kernel(self.kernel, self.inducing_points, x).evaluate()
        # One long product is much faster than a short one for each of BoTorch's t-batches.
        values, diagonal = cross_kernel(self.kernel, self.inducing_points, x.flatten(0, -2)).evaluate()
        return values.view(self.rank, *x.shape[:-1]).movedim(0, -2), diagonal.view(x.shape[:-1])

    def parts(self, x: Tensor, *, training: bool, shrinker: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The low-rank factor, `(*batch, t, u)`, and the diagonal, `(*batch, t)`, of the covariance at `x`.

        Args:
            x: `(*batch, t, d)`.
            training: Whether these are training rows, from which the variational bound drops w.
            shrinker: A lower triangle S, if the weights have the covariance S'S.
        """
        values, diagonal = self.cross(x)
        features = _apply_lower(self.whitener, values)
        has_errors = self.approximation == "fic" or (self.approximation == "variational" and not training)
        diagonal = _left(diagonal, features) if has_errors else torch.zeros_like(diagonal)
        features = features if shrinker is None else _apply_lower(shrinker, features)
        return features.mT * self.scale.sqrt()[..., None, None], diagonal * self.scale.unsqueeze(-1)

    def unexplained(self, x: Tensor) -> Tensor:
        """The variance of the errors e, `(*batch, n)`, whether or not the approximation keeps them."""
        crosses = map(self.cross, self.chunks(x))
        left = [_left(own, _apply_lower(self.whitener, values)) for values, own in crosses]
        return torch.cat(left, -1) * self.scale.unsqueeze(-1)

    @torch.no_grad()
    def unexplained_cost(self, x: Tensor, noise: Tensor) -> float:
        """Roughly the nats a row that better points could gain at most, for one model's rows."""
        return float(self.unexplained(x[:: 1 + len(x) // PROBE_ROWS]).mean() / (2 * noise.min() + TINY))

    def chunks(self, x: Tensor) -> list[Tensor]:
        """The rows of `x` in parts whose features are small."""
        entries = self.rank * prod(np.broadcast_shapes(self.batch_shape, x.shape[:-2]))
        return [x[..., rows, :] for rows in row_chunks(x.shape[-2], entries, x.device)]


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without the copies that `matmul` makes to broadcast."""
    return torch.einsum("...ij,...jk->...ik", left, right)


def _left(variances: Tensor, features: Tensor) -> Tensor:
    left = variances - features.square().sum(-2)
    # Clamping would also remove the curvature at an inducing point.
    return left - left.detach().clamp_max(0)


def _apply_lower(lower: Tensor, matrix: Tensor) -> Tensor:
    is_plain = lower.dim() == matrix.dim() == 2 and not (lower.requires_grad or matrix.requires_grad)
    return lower_product(lower, matrix) if is_plain else product(lower, matrix)

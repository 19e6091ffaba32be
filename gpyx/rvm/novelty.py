"""How little the training data say about new inputs, judged from a few of the training rows.

The model's own variance falls to zero away from the relevance vectors, where it knows least. The default
variance adds this novelty times the mean squared difference between the prediction and the training targets.
"""

from functools import cached_property
from math import inf
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.guards.inference_mode import lasting_tensors
from gpyx.kernels.cross import row_chunks
from gpyx.kernels.tree import metric_coordinates
from gpyx.linalg.low_rank import TINY
from gpyx.linalg.triangular import lower_inverse

MIN_LANDMARKS, LANDMARKS_PER_VECTOR = 128, 1.5
MAX_COVERED_ROWS = 20_000
"""The most rows among which landmarks are chosen."""
LEEWAY = 1.5
"""Among the data, a new row keeps up to about this many times the variance that a training row keeps."""
ISOLATED_SHARE = 0.05
"""Of the training rows, those that may lie in gaps themselves. One such row must not hide all gaps."""
LEAST_NOISE_SHARE = 1e-9
"""Keeps the landmarks' covariance regular."""


class Novelty:
    """Zero among the training rows, and rising to one in gaps and outside them.

    It is the share of its prior variance that a GP with the basis functions' lengthscales would keep, beyond
    what it keeps at most training rows. So a gap counts for less where the noise is low and the
    function smooth. That GP sees k landmarks, each with the precision of all the rows nearest to it.
    Building it costs O(n k^2), and a call O(t k^2), where k grows with the number of vectors.

    Args:
        x: The training inputs, `(*batch, n, d)`.
        noise_share: The variance of an observation over that of the function, `(*batch, 1)`.
    """

    @torch.no_grad()
    def __init__(self, kernel: Kernel, x: Tensor, noise_share: Tensor, num_vectors: int) -> None:
        self._kernel, self._origin, self._unit = (
            kernel,
            x.contiguous().median(-2, keepdim=True).values,
            x.new_ones(()),
        )
        if not any(isinstance(part, Kernel) and part.has_lengthscale for part in kernel.modules()):
            spread = self._coordinates(x).std(-2, correction=0, keepdim=True)
            self._unit = spread.where(spread > 0, inf)
        covered = x[..., :: 1 + (x.shape[-2] - 1) // MAX_COVERED_ROWS, :]
        points = self._coordinates(covered)
        count = min(points.shape[-2], max(MIN_LANDMARKS, int(LANDMARKS_PER_VECTOR * num_vectors)))
        self._landmarks, shares = _cover(points, count)
        self._noise = (noise_share / (x.shape[-2] * shares).clamp_min(1)).clamp(LEAST_NOISE_SHARE, 1.0)
        explained = self._explained(covered)
        self._least_explained = (explained.quantile(ISOLATED_SHARE, -1, True) ** LEEWAY).clamp_min(TINY)

    def __call__(self, x: Tensor) -> Tensor:
        """The novelty of `(*batch, t, d)`, `(*batch, t)`."""
        return (1 - self._explained(x) / self._least_explained).clamp_min(0)

    def __getstate__(self) -> dict[str, Any]:
        """Without the k x k factor, which would be most of a saved model."""
        return {name: value for name, value in vars(self).items() if name != "_whitener"}

    @cached_property
    @lasting_tensors()
    def _whitener(self) -> Tensor:
        distances = torch.cdist(self._landmarks, self._landmarks, compute_mode="donot_use_mm_for_euclid_dist")
        return lower_inverse(torch.linalg.cholesky(_correlation(distances) + self._noise.diag_embed()))

    def _explained(self, x: Tensor) -> Tensor:
        points, parts = self._coordinates(x), []
        for rows in row_chunks(x.shape[-2], self._landmarks.shape[-2], x.device):
            correlations = _correlation(torch.cdist(points[..., rows, :], self._landmarks))
            parts.append((correlations @ self._whitener.mT).square().sum(-1))
        return torch.cat(parts, -1)

    def _coordinates(self, x: Tensor) -> Tensor:
        # `metric_coordinates` shifts each set of rows differently. Measuring from a fixed row undoes that.
        batch_shape = torch.broadcast_shapes(x.shape[:-2], self._origin.shape[:-2])
        rows = torch.cat([part.double().expand(*batch_shape, -1, -1) for part in (self._origin, x)], -2)
        coordinates = metric_coordinates(self._kernel, rows)
        return (coordinates[..., 1:, :] - coordinates[..., :1, :]) / self._unit


def _correlation(distances: Tensor) -> Tensor:
    # Subnormal numbers would slow the products that follow.
    return (-distances.square().clamp_max(600) / 2).exp()


def _cover(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Points that each lie farthest from those before, and the share of all that lie nearest to each."""
    distances = torch.full_like(points[..., 0], inf)
    owners, chosen = torch.zeros_like(distances, dtype=torch.long), []
    index = points.square().sum(-1).argmax(-1)
    for number in range(count):
        chosen.append(points.take_along_dim(index[..., None, None], -2))
        to_latest = torch.cdist(points, chosen[-1], compute_mode="donot_use_mm_for_euclid_dist").squeeze(-1)
        owners.masked_fill_(to_latest < distances, number)
        distances = distances.minimum(to_latest)
        index = distances.argmax(-1)
    counts = distances.new_zeros(*owners.shape[:-1], count).scatter_add_(
        -1, owners, torch.ones_like(distances)
    )
    return torch.cat(chosen, -2), counts / points.shape[-2]

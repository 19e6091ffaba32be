"""How far new inputs lie from the training data, judged without the training rows.

The model's own variance falls to zero far from the relevance vectors, where it knows least. The default
variance adds this novelty times the mean squared difference between the prediction and the training targets.
"""

from math import inf

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.kernels.cross import row_chunks
from gpyx.kernels.tree import metric_coordinates


class Novelty:
    """Zero at every training row, and rising to one within about a lengthscale of leaving them.

    A point has left the data if it is outside their bounding box, or farther from the relevance vectors than
    any training row is. Building it costs O(n r d), and a call O(t r d).

    Args:
        x: The training inputs, `(*batch, n, d)`.
        vectors: `(*batch, r, d)`.
        is_vector: `(*batch, r)`, false for entries of `vectors` to ignore.
    """

    @torch.no_grad()
    def __init__(self, kernel: Kernel, x: Tensor, vectors: Tensor, is_vector: Tensor) -> None:
        self._kernel, self._origin, self._unit = kernel, x[..., :1, :].clone(), x.new_ones(())
        if not any(isinstance(part, Kernel) and part.has_lengthscale for part in kernel.modules()):
            spread = self._coordinates(x).std(-2, correction=0, keepdim=True)
            self._unit = spread.where(spread > 0, inf)
        points = self._coordinates(x)
        self._box = points.amin(-2, keepdim=True), points.amax(-2, keepdim=True)
        self._vectors, self._is_vector = self._coordinates(vectors), is_vector.unsqueeze(-2)
        chunks = row_chunks(x.shape[-2], vectors.shape[-2], x.device)
        reaches = [self._to_nearest(points[..., rows, :]).amax(-1, keepdim=True) for rows in chunks]
        self._reach = torch.stack(reaches).amax(0)

    def __call__(self, x: Tensor) -> Tensor:
        """The novelty of `(*batch, t, d)`, `(*batch, t)`."""
        points = self._coordinates(x)
        beyond_box = (points - points.clamp(*self._box)).square().sum(-1)
        beyond_reach = (self._to_nearest(points) - self._reach).clamp_min(0).square()
        return -torch.expm1(-2 * beyond_box.maximum(beyond_reach))

    def _coordinates(self, x: Tensor) -> Tensor:
        # `metric_coordinates` shifts each set of rows differently. Measuring from a fixed row undoes that.
        batch_shape = torch.broadcast_shapes(x.shape[:-2], self._origin.shape[:-2])
        rows = torch.cat([part.double().expand(*batch_shape, -1, -1) for part in (self._origin, x)], -2)
        coordinates = metric_coordinates(self._kernel, rows)
        return (coordinates[..., 1:, :] - coordinates[..., :1, :]) / self._unit

    def _to_nearest(self, points: Tensor) -> Tensor:
        if not self._vectors.shape[-2]:
            return points.new_zeros(points.shape[:-1])
        distances = torch.cdist(points, self._vectors).where(self._is_vector, inf).amin(-1)
        return distances.nan_to_num(posinf=0.0)

"""Exact maximin ordering and nearest neighbours by brute force, with batch axes. Cost: O(n^2 d)."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpyx.vecchia.backends.pattern import round_distance

MAX_DISTANCES = 2**22


class BruteForce(NamedTuple):
    """A `Search` on the points' own device."""

    points: Tensor

    def maximin(self, first: Tensor) -> Tensor:
        return maximin(self.points, first)

    def nearest(self, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        earliest = self.points[ranks.argsort()[: max(int(limits.max()), 1) if len(limits) else None]]
        return nearest(earliest, queries, limits, count)


def maximin(points: Tensor, first: Tensor) -> Tensor:
    """Start from rows `first`, `(*batch,)`, and always take the row farthest from those taken."""
    between = squared_distances(points, points)
    between.diagonal(dim1=-2, dim2=-1).fill_(-1)
    to_taken = torch.full_like(between[..., :1, :], torch.inf)
    order = [first[..., None, None]]
    for _ in range(points.shape[-2] - 1):
        to_taken = to_taken.minimum(between.take_along_dim(order[-1], -2))
        order.append(to_taken.argmax(-1, keepdim=True))
    return torch.cat(order, -1).squeeze(-2)


def nearest(ranked_points: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
    """For each query, its `count` nearest among the first `limit` points.

    Returns:
        `(*batch, queries, count)`, int32: nearest first, lower ranks first among ties, padded with -1.
    """
    n = ranked_points.shape[-2]
    ranks, parts = torch.arange(n, device=queries.device), []
    step = max(1, MAX_DISTANCES // ranked_points.shape[:-1].numel())
    for chunk, chunk_limits in zip(queries.split(step, -2), limits.unsqueeze(-1).split(step), strict=True):
        # Rounding frees the low bits of a distance, whose integer order is its float order, for the rank.
        keys = squared_distances(chunk, ranked_points).view(torch.int64) + (
            ranks >> max(0, n.bit_length() - 21)
        )
        keys.masked_fill_(ranks >= chunk_limits, torch.iinfo(torch.int64).max)
        found = keys.topk(min(count, n), largest=False).indices
        parts.append(found.where(found < chunk_limits, -1).int())
    return torch.nn.functional.pad(torch.cat(parts, -2), (0, max(0, count - n)), value=-1)


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """Rounded, `(*batch, n1, n2)`."""
    return round_distance(torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist").square())

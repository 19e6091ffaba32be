"""Exact searches for a GPU, in O(n^2 d) operations that are nearly all in matrix products.

A product gives squared distances with an error that is small beside the points' squared norms, but not beside
the distances of near points. So it only draws up a shortlist, which is then ranked from the differences.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpyx.vecchia.backends.pattern import round_distance

MAX_ENTRIES = 2**26
"""Of a chunk's distances, or of its differences."""

ROWS_PER_ROUND = 2048
"""The ordering weighs so many of the farthest rows against each other before it revisits the rest."""

_SPARE_PLACES = 8
_TIE = 2.0**-30  # squared distances that differ by a larger share stay apart in `round_distance`


class ProductSearch(NamedTuple):
    """A `Search` on the points' own device."""

    points: Tensor

    def maximin(self, first: Tensor) -> Tensor:
        points, order = self.points, [first.view(1)]
        rows = torch.arange(len(points), device=points.device)
        to_taken = torch.full_like(points[:, 0], torch.inf)
        while len(rows) > len(order[-1]):
            is_left = ~torch.isin(rows, order[-1])
            rows, limits = rows[is_left], rows.new_full((len(rows) - len(order[-1]),), len(order[-1]))
            to_taken = to_taken[is_left].minimum(
                _nearest(points[order[-1]], points[rows], limits, 1)[1][:, 0]
            )
            order.append(_take_farthest(points, rows, to_taken))
        return torch.cat(order)

    def nearest(self, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        size = min(count, len(self.points))
        found = _nearest(self.points[ranks.argsort()], queries, limits, size)[0]
        return torch.nn.functional.pad(found.int(), (0, count - size), value=-1)


def _take_farthest(points: Tensor, rows: Tensor, to_taken: Tensor) -> Tensor:
    """Continue the ordering among the farthest of the increasing `rows`, while no other could be next.

    Distances only shrink, so that is until the first row left out would win. Rows that tie, as on a grid, are
    taken in the same round.
    """
    places = to_taken.argsort(descending=True, stable=True)[: ROWS_PER_ROUND + 1]
    rival = places[-1] if len(rows) > ROWS_PER_ROUND else None
    places = places.sort().values
    stop = -1 if rival is None else int((places < rival).sum())
    local = points[rows[places]]
    step = max(1, MAX_ENTRIES // local.numel())
    between = torch.cat([_squared_distances(part, local) for part in local.split(step)]).cpu().numpy()
    np.fill_diagonal(between, -1)
    if rival is not None:
        between[:, stop] = np.inf
    distances = to_taken[places].cpu().numpy()
    taken: list[np.intp] = []
    while len(taken) < len(distances) and (farthest := distances.argmax()) != stop:
        taken.append(farthest)
        np.minimum(distances, between[farthest], out=distances)
    return rows[places[torch.tensor(taken, device=places.device)]]


def _nearest(
    points: Tensor, queries: Tensor, limits: Tensor, count: int, spare: int = _SPARE_PLACES
) -> tuple[Tensor, Tensor]:
    """For each query, its `count` nearest among the first `limit` points, and their squared distances."""
    (n, d), origin = points.shape, points.mean(0)
    size, centred = min(n, count + spare), points - origin
    norms, numbers = centred.square().sum(-1), torch.arange(n, device=points.device)
    slack = 4 * (d + 4) * torch.finfo(points.dtype).eps
    found, distances = (
        limits.new_empty(len(queries), count, dtype=torch.int64),
        norms.new_empty(len(queries), count),
    )
    is_sure = torch.empty_like(limits, dtype=torch.bool)

    # Queries of like limits go together, so that a chunk skips the points that none of them may have.
    ordered, order = limits.sort()
    step = max(1, MAX_ENTRIES // max(n, size * d))
    ends = ordered.flip(0)[::step].clamp(size, n).tolist()
    for rows, end in zip(order.flip(0).split(step), ends, strict=False):
        own, limit = queries[rows], limits[rows].unsqueeze(-1)
        # With the query's squared norm added, these are below the squared distances whatever the rounding.
        bounds = torch.addmm(norms[:end] * (1 - slack), own - origin, centred[:end].mT, alpha=-2)
        bounds, listed = bounds.masked_fill_(numbers[:end] >= limit, torch.inf).topk(size, largest=False)
        unlisted = bounds[:, -1] + (own - origin).square().sum(-1) * (1 - slack)
        listed = listed.sort().values
        exact = _squared_distances(own, points[listed]).masked_fill_(listed >= limit, torch.inf)
        exact, places = (part[:, :count] for part in exact.sort(stable=True))
        best = listed.gather(1, places)
        found[rows], distances[rows] = best.where(best < limit, -1), exact
        is_sure[rows] = (limit[:, 0] <= size) | (unlisted > exact[:, -1] * (1 + _TIE))

    if size < n and len(rows := (~is_sure).nonzero()[:, 0]):
        found[rows], distances[rows] = _nearest(points, queries[rows], limits[rows], count, 8 * spare)
    return found, distances


def _squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Rounded, from `(t, d)` to `(n, d)`, or to each query's own `(t, n, d)`."""
    return round_distance((queries.unsqueeze(1) - points).square_().sum(-1))

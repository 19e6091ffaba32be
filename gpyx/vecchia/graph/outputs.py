"""Ordering and neighbours for several outputs.

By distance alone, a dense output would fill every conditioning set, and a sparse one would never see its
own observations. So each output is sure of a share of every set.
"""

import torch
from torch import Tensor

from gpyx.vecchia.backends.pattern import round_distance
from gpyx.vecchia.graph.points import PointSet, inverse_permutation

_TAG = 2.0**-600
"""The unit of the column that holds the output's index. Its square underflows, so no distance sees it."""

_CHUNK_ROWS = 2**13


def with_outputs(coordinates: Tensor, outputs: Tensor) -> Tensor:
    """Append the outputs' indices, `(n,)`, to float64 coordinates without changing any distance."""
    return torch.cat([coordinates, _TAG * outputs.double().unsqueeze(-1)], -1)


def _outputs(coordinates: Tensor) -> Tensor:
    return (coordinates[:, -1] / _TAG).round().long()


class OutputPointSet(PointSet):
    """A `PointSet` whose points and queries come from `with_outputs`.

    Half of a query's neighbours are the nearest of its own output, and the other outputs share a quarter,
    with at least one each if all can have one. The rest are the nearest of any output.
    """

    def __init__(self, points: Tensor) -> None:
        super().__init__(points)
        outputs, self._pooled = _outputs(points), PointSet(self.locations.contiguous())
        self._rows = {output: (outputs == output).nonzero()[:, 0] for output in outputs.unique().tolist()}
        self._sets = {output: PointSet(self.locations[rows]) for output, rows in self._rows.items()}

    @property
    def locations(self) -> Tensor:
        return self.points[:, :-1]

    @property
    def spatial_order(self) -> Tensor:
        return self._pooled.spatial_order

    def maximin(self) -> Tensor:
        """Merge the outputs' own maximin orders, so that all of them go from coarse to fine together."""
        rows, gaps = [], []
        for output, points in self._sets.items():
            order = points.maximin()
            nearest, ranked = points.nearest_earlier(order, 1)[:, 0], points.points[order]
            gaps.append(_squared_distances(ranked, ranked[nearest]).where(nearest >= 0, torch.inf))
            rows.append(self._rows[output][order])
        return torch.cat(rows)[torch.cat(gaps).argsort(descending=True, stable=True)]

    def nearest_ranks(self, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        of_any = self._pooled.nearest_ranks(ranks, queries[:, :-1], limits, count)
        if len(self._sets) == 1 or not count:
            return of_any
        share = max(int(len(self._sets) <= count), count // (4 * (len(self._sets) - 1)))
        of_own, of_others, outputs = (
            of_any.new_full((len(queries), -(-count // 2)), -1),
            [],
            _outputs(queries),
        )
        for output in self._sets:
            is_own = outputs == output
            of_others.append(of_any.new_full((len(queries), share), -1))
            for table, rows in (of_own, is_own), (of_others[-1], ~is_own):
                if table.shape[1] and rows.any():
                    table[rows] = self._within(output, ranks, queries[rows], limits[rows], table.shape[1])
        tables = [of_own, torch.cat(of_others, -1), of_any]
        claims = torch.cat([torch.full_like(table[0], rank) for rank, table in enumerate(tables)])
        ranked = self.points[inverse_permutation(ranks)]
        chunks = zip(torch.cat(tables, -1).split(_CHUNK_ROWS), queries.split(_CHUNK_ROWS), strict=True)
        return torch.cat([_choose(candidates, claims, ranked, part, count) for candidates, part in chunks])

    def _within(self, output: int, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        """`nearest_ranks` among the points of one output."""
        ascending, order = ranks[self._rows[output]].sort()
        found = self._sets[output].nearest_ranks(
            inverse_permutation(order), queries[:, :-1], torch.searchsorted(ascending, limits), count
        )
        return ascending.int()[found].where(found >= 0, -1)


def _choose(candidates: Tensor, claims: Tensor, points: Tensor, queries: Tensor, count: int) -> Tensor:
    """The `count` distinct candidates of each row with the lowest claims, nearest first, padded with -1.

    Args:
        candidates: `(t, k)`: rows of `points`, or -1.
        claims: `(k,)`, ascending.
    """
    candidates, columns = candidates.sort(stable=True)
    is_void = candidates < 0
    is_void[:, 1:] |= candidates[:, 1:] == candidates[:, :-1]
    distances = _squared_distances(points[candidates], queries.unsqueeze(1)).where(~is_void, torch.inf)
    nearest = distances.argsort(stable=True)
    claims = claims[columns].where(~is_void, claims[-1] + 1).gather(1, nearest)
    chosen = claims.argsort(stable=True)[:, :count].sort().values
    return candidates.where(~is_void, -1).gather(1, nearest.gather(1, chosen))


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    return round_distance((first - second).square().sum(-1))

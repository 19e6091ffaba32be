"""Axis-aligned cuts into parts of equal counts, so that no clustering or tie can crowd a part."""

from typing import NamedTuple

import numpy as np

from gpyx.vecchia.graph.grouping import places_in_runs


class Regions(NamedTuple):
    """Some rows, listed region by region. Regions are numbered from zero, and none is empty."""

    rows: np.ndarray
    labels: np.ndarray

    @classmethod
    def whole(cls, n: int) -> Regions:
        return cls(np.arange(n), np.zeros(n, np.int64))

    @property
    def starts(self) -> np.ndarray:
        """Where each region begins."""
        return np.flatnonzero(np.diff(self.labels, prepend=-1))

    def sorted_by(self, ranks: np.ndarray) -> Regions:
        """Sort each region by `ranks`, one for each entry of `rows` and distinct within a region."""
        return Regions(self.rows[(self.labels << 32 | ranks).argsort()], self.labels)

    def cut(self, parts: int) -> Regions:
        """Cut each region into runs whose lengths differ by one at most."""
        places, counts = places_in_runs(self.labels)
        pieces = np.minimum(counts, parts)
        offsets = pieces.cumsum() - pieces
        return Regions(self.rows, offsets[self.labels] + places * pieces[self.labels] // counts[self.labels])


def column_ranks(points: np.ndarray) -> np.ndarray:
    """The rank of each entry of `points`, `(n, d)`, in its column.

    The first three columns break ties, so that a cut through a line of a grid leaves two whole pieces.
    """
    order = np.lexsort(points.T[2::-1])
    ranks = np.empty(points.shape, np.int32)
    for column, values in enumerate(points[order].T):
        ranks[order[values.argsort(kind="stable")], column] = np.arange(len(points))
    return ranks

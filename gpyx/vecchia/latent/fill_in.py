"""The posterior precision of any latent graph, through METIS's ordering and SuperLU's factorisation.

In two dimensions the factor costs about O(n^1.5) time and O(n log n) memory.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymetis
import torch
from linear_operator.utils.errors import NotPSDError
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

from gpyx.guards.checks import MAX_DENSE_ENTRIES
from gpyx.linalg.indexing import principal_block
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch.sparse import to_scipy

MAX_FACTOR_ENTRIES = MAX_DENSE_ENTRIES // 2
"""The most entries of the filled-in factor; SuperLU holds it twice, with indices."""

_MAX_PANEL_COLUMNS = 96


class _Panel(NamedTuple):
    """Consecutive columns of the factor, treated as one dense block."""

    start: int
    stop: int
    front: np.ndarray  # those columns, and the later rows in which they have entries
    parent: int  # the panel whose front contains those rows, or -1


class _Structure:
    """What depends on the pattern alone: a fill-reducing order, and where the factor has entries."""

    def __init__(self, pattern: Pattern) -> None:
        ones = to_scipy(pattern, torch.ones_like(pattern.indices), len(pattern.lengths))
        whole = sparse.csr_array(ones.T @ ones)
        graph = whole - sparse.diags_array(whole.diagonal())
        order = np.asarray(pymetis.nested_dissection(pymetis.CSRAdjacency(graph.indptr, graph.indices))[0])
        below = _rows_below(sparse.triu(graph[order][:, order], format="csr"))
        labels = _postorder_labels([rows[0] if len(rows) else len(below) for rows in below])
        self.order = order[labels.argsort()]
        self.positions = self.order.argsort()
        self.panels = _panels([labels[below[column]] for column in labels.argsort()])
        self.lower = sparse.tril(whole[self.order][:, self.order], format="csc")


def _rows_below(upper: sparse.csr_array) -> list[np.ndarray]:
    """Where each column of the factor has entries. The first is its parent, which inherits the others."""
    n, total = upper.shape[0], 0
    below: list[np.ndarray] = []
    inherited = [list[np.ndarray]() for _ in range(n)]
    for column in range(n):
        merged = np.concatenate(
            [[-1], upper.indices[upper.indptr[column] : upper.indptr[column + 1]], *inherited[column]],
            dtype=np.int32,
        )
        merged.sort()
        below.append(rows := merged[1:][merged[1:] > merged[:-1]])
        if len(rows):
            inherited[rows[0]].append(rows[1:])
        if (total := total + len(rows)) > MAX_FACTOR_ENTRIES:
            raise ValueError(
                f'With variant="latent", these {n:,} rows fill in more than {MAX_FACTOR_ENTRIES:,} entries. '
                'Use variant="sgv" or neighbors="mra", which have no fill-in.'
            )
    return below


def _postorder_labels(parents: list[int]) -> np.ndarray:
    """Numbers under which each subtree is consecutive and ends on its root. They keep the fill-in."""
    n = len(parents)
    sizes, labels, free_ends = [1] * (n + 1), np.empty(n, np.int32), [n] * (n + 1)
    for column, parent in enumerate(parents):
        sizes[parent] += sizes[column]
    for column in reversed(range(n)):
        labels[column] = free_ends[column] = free_ends[parents[column]] - 1
        free_ends[parents[column]] -= sizes[column]
    return labels


def _panels(below: list[np.ndarray]) -> list[_Panel]:
    """From the last column to the first. The parents of a panel's columns are in it, but for one."""
    n = len(below)
    parents = [int(rows[0]) if len(rows) else n for rows in below]
    panels: list[_Panel] = []
    owners, stop = np.full(n + 1, -1), n
    while stop:
        start, outer = stop - 1, parents[stop - 1]
        while (
            start
            and stop - start < _MAX_PANEL_COLUMNS
            and (parents[start - 1] < stop or parents[start - 1] == outer)
        ):
            start -= 1
        owners[start:stop] = len(panels)
        roots = [below[column] for column in range(start, stop) if parents[column] == outer]
        panels.append(
            _Panel(start, stop, np.unique(np.concatenate([np.arange(start, stop), *roots])), owners[outer])
        )
        stop = start
    return panels


class FilledFactor:
    """A `Factor`."""

    def __init__(self, pattern: Pattern, weights: Tensor, precisions: Tensor) -> None:
        if _Structure not in pattern.cache:
            pattern.cache[_Structure] = _Structure(pattern)
        self._pattern, self._structure = pattern, pattern.cache[_Structure]
        self._prior = to_scipy(pattern, weights, len(weights))[:, self._structure.order]
        diagonal = sparse.diags_array(precisions.numpy()[self._structure.order])
        precision = sparse.csc_array(self._prior.T @ self._prior + diagonal)
        try:
            self._lu: SuperLU = splu(
                precision,
                "NATURAL",
                diag_pivot_thresh=0,
                options={"SymmetricMode": True, "Equil": False},
            )
        except RuntimeError as error:
            raise NotPSDError("The posterior precision of the latent values is singular.") from error
        self._pivots = self._lu.U.diagonal()
        if not (self._pivots > 0).all():
            raise NotPSDError("The posterior precision of the latent values is singular.")
        self.logdet = float(np.log(self._pivots).sum())

    def solve(self, columns: Tensor) -> Tensor:
        return torch.from_numpy(
            self._lu.solve(columns.numpy()[self._structure.order])[self._structure.positions]
        )

    def triangle(self) -> tuple[sparse.csr_array, np.ndarray]:
        positions = self._structure.positions
        factor = sparse.csr_array((self._lu.L * np.sqrt(self._pivots)).T)
        return factor[positions][:, positions], self._structure.order[::-1]

    @cached_property
    def selected_inverse(self) -> tuple[Tensor, Tensor]:
        pattern, positions = self._pattern, self._structure.positions
        lower = self._structure.lower.copy()
        self._invert_into(lower)
        inverse = sparse.csr_array(lower + sparse.triu(lower.T, 1))
        is_entry = pattern.is_entry.numpy()
        product = np.zeros(is_entry.shape)
        product[is_entry] = (self._prior @ inverse)[
            is_entry.nonzero()[0], positions[pattern.indices.numpy()[is_entry]]
        ]
        return torch.from_numpy(lower.diagonal()[positions]), torch.from_numpy(product)

    def _invert_into(self, lower: sparse.csc_array) -> None:
        """Overwrite `lower` with those entries of the inverse: Takahashi's recursion on dense panels."""
        panels, unit = self._structure.panels, self._lu.L
        last_child = {panel.parent: number for number, panel in enumerate(panels)}
        places, fronts = np.empty(len(self._pivots), np.int64), dict[int, Tensor]()

        def locate(matrix: sparse.csc_array, panel: _Panel) -> tuple[slice, tuple[np.ndarray, np.ndarray]]:
            bounds = matrix.indptr[panel.start : panel.stop + 1]
            entries = slice(bounds[0], bounds[-1])
            return entries, (
                places[matrix.indices[entries]],
                np.arange(len(bounds) - 1).repeat(np.diff(bounds)),
            )

        for number, panel in enumerate(panels):
            size, k = len(panel.front), panel.stop - panel.start
            places[panel.front] = np.arange(size)
            block, front = np.zeros((size, k)), torch.from_numpy(np.empty((size, size)))
            entries, where = locate(unit, panel)
            block[where] = unit.data[entries]
            head, tail = torch.from_numpy(block).split([k, size - k])
            if panel.parent >= 0:
                rows = torch.from_numpy(panels[panel.parent].front.searchsorted(panel.front[k:]))
                front[k:, k:] = principal_block(fronts[panel.parent], rows)
                if last_child[panel.parent] == number:
                    del fronts[panel.parent]
            head = torch.linalg.solve_triangular(head, torch.from_numpy(np.eye(k)), upper=False)
            gain = -tail @ head
            front[k:, :k] = front[k:, k:] @ gain
            front[:k, k:] = front[k:, :k].T
            pivots = torch.from_numpy(self._pivots[panel.start : panel.stop])
            front[:k, :k] = (head.T / pivots) @ head + gain.T @ front[k:, :k]
            entries, where = locate(lower, panel)
            lower.data[entries] = front.numpy()[where]
            if number in last_child:
                fronts[number] = front

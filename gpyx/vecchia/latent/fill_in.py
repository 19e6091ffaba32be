"""The posterior precision of any latent graph: METIS's ordering, and a Cholesky factor in dense panels.

SciPy has no sparse Cholesky factorisation. Its SuperLU fails above 71 million entries, cannot be interrupted,
and lacks the selected inverse that the gradient needs. In two dimensions the factor costs about O(n^1.5) time
and O(n log n) memory.
"""

from collections import defaultdict, deque
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymetis
import torch
from linear_operator.utils.errors import NotPSDError
from scipy import sparse
from torch import Tensor

from gpyx.guards.checks import MAX_DENSE_ENTRIES
from gpyx.linalg.indexing import principal_block
from gpyx.linalg.triangular import lower_inverse
from gpyx.vecchia.backends.pattern import HOST, Pattern
from gpyx.vecchia.backends.torch.sparse import to_scipy

MAX_FACTOR_ENTRIES = MAX_DENSE_ENTRIES // 2
"""The most entries of the filled-in factor. Its dense panels hold up to about twice as many."""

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
        self.shares = _shares(self.panels, torch.from_numpy(self.positions), pattern)


def _shares(panels: list[_Panel], positions: Tensor, pattern: Pattern) -> list[tuple[Tensor, Tensor]]:
    """For each panel, some rows of the pattern and the places of their entries in its front.

    A row's entries are linked to each other in the precision, so the front of the first holds them all.
    """
    columns = positions[pattern.indices.where(pattern.is_entry, pattern.indices[:, :1])]
    firsts, rows = columns.amin(1).sort()
    starts = torch.tensor([panel.start for panel in reversed(panels)], device=HOST)
    by_panel = rows.tensor_split(torch.searchsorted(firsts, starts[1:]))[::-1]
    return [
        (own, torch.searchsorted(torch.from_numpy(panel.front), columns[own]))
        for panel, own in zip(panels, by_panel, strict=True)
    ]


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
        self._weights = weights.where(pattern.is_entry, 0.0)
        precisions = precisions[torch.from_numpy(self._structure.order)]
        panels, updates = self._structure.panels, defaultdict[int, list[tuple[np.ndarray, Tensor]]](list)
        # For each panel, the factor's triangle on its columns and the rows below that.
        self._blocks = deque[tuple[Tensor, Tensor]]()
        for number, panel in reversed(list(enumerate(panels))):
            size, k = len(panel.front), panel.stop - panel.start
            prior = self._prior_rows(number)
            front = prior.T @ prior
            front.diagonal()[:k] += precisions[panel.start : panel.stop]
            for rows, update in updates.pop(number, []):
                places = torch.from_numpy(panel.front.searchsorted(rows))
                spread = update.new_zeros(len(rows), size).scatter_(1, places.expand_as(update), update)
                front.index_add_(0, places, spread)
            head, failure = torch.linalg.cholesky_ex(front[:k, :k])
            if failure:
                raise NotPSDError("The posterior precision of the latent values is singular.")
            tail = torch.linalg.solve_triangular(head.T, front[k:, :k], upper=True, left=False)
            updates[panel.parent].append((panel.front[k:], front[k:, k:].addmm(tail, tail.T, alpha=-1)))
            self._blocks.appendleft((head, tail))
        self.logdet = 2 * float(torch.cat([head.diagonal() for head, _ in self._blocks]).log().sum())

    def _prior_rows(self, number: int) -> Tensor:
        """A panel's share of the rows of A, dense on its front."""
        rows, places = self._structure.shares[number]
        size = len(self._structure.panels[number].front)
        return self._weights.new_zeros(len(rows), size).scatter_add_(1, places, self._weights[rows])

    def solve(self, columns: Tensor) -> Tensor:
        result = torch.from_numpy(columns.numpy()[self._structure.order])
        steps = [
            (result[panel.start : panel.stop], torch.from_numpy(panel.front[len(head) :]), head, tail)
            for panel, (head, tail) in zip(self._structure.panels, self._blocks, strict=True)
        ]
        for own, below, head, tail in reversed(steps):
            own.copy_(torch.linalg.solve_triangular(head, own, upper=False))
            result.index_add_(0, below, -(tail @ own))
        for own, below, head, tail in steps:
            own.addmm_(tail.T, result.index_select(0, below), alpha=-1)
            own.copy_(torch.linalg.solve_triangular(head.T, own, upper=True))
        return torch.from_numpy(result.numpy()[self._structure.positions])

    def triangle(self) -> tuple[sparse.csr_array, np.ndarray]:
        order, parts = self._structure.order, []
        for panel, block in zip(self._structure.panels, self._blocks, strict=True):
            part = sparse.csr_array(torch.cat(block).T.numpy())
            arrays = part.data, order[panel.front][part.indices].astype(np.int32), part.indptr
            parts.append(sparse.csr_array(arrays, shape=(part.shape[0], len(order))))
        return sparse.vstack(parts[::-1], format="csr")[self._structure.positions], order[::-1]

    @cached_property
    def selected_inverse(self) -> tuple[Tensor, Tensor]:
        """By Takahashi's recursion on dense panels."""
        variances, product = self._weights.new_empty(len(self._weights)), torch.empty_like(self._weights)
        panels, fronts = self._structure.panels, dict[int, Tensor]()
        last_child = {panel.parent: number for number, panel in enumerate(panels)}
        for number, (panel, (head, tail)) in enumerate(zip(panels, self._blocks, strict=True)):
            k, front = len(head), head.new_empty(len(panel.front), len(panel.front))
            if panel.parent >= 0:
                rows = torch.from_numpy(panels[panel.parent].front.searchsorted(panel.front[k:]))
                front[k:, k:] = principal_block(fronts[panel.parent], rows)
                if last_child[panel.parent] == number:
                    del fronts[panel.parent]
            head = lower_inverse(head)
            gain = -tail @ head
            front[k:, :k] = front[k:, k:] @ gain
            front[:k, k:] = front[k:, :k].T
            front[:k, :k] = head.T @ head + gain.T @ front[k:, :k]
            variances[panel.start : panel.stop] = front.diagonal()[:k]
            rows, places = self._structure.shares[number]
            product[rows] = (self._prior_rows(number) @ front).gather(1, places)
            if number in last_child:
                fronts[number] = front
        positions = torch.from_numpy(self._structure.positions)
        return variances[positions], product.where(self._pattern.is_entry, 0.0)

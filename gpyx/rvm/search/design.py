"""The candidate columns, and the weighted sums over rows through which the solvers see them.

A block of the design is stored transposed, `(columns, rows)`, so that picking columns is a contiguous copy.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from gpyx.guards.checks import NumericalError, require_small
from gpyx.kernels.cross import row_chunks
from gpyx.linalg.indexing import principal_block
from gpyx.linalg.tall import gram
from gpyx.parallel.ranks import current_ranks

MAX_ENTRIES = 2**26
"""The default budget for a stored design or Gram matrix: 512 MiB, or 8,192 squared."""

BLOCKS_IN_BUDGET = 4  # a block of rows takes one such part of the budget, to leave room for its products

# Once the active columns are a thirtieth of a few thousand candidates, a search will try so many that
# the whole Gram matrix is cheaper than its rows one by one.
CANDIDATES_PER_ACTIVE, MAX_EAGER_CANDIDATES = 30, 2500


class Design:
    """Candidate columns over n rows: stored if they fit `max_entries`, else evaluated block by block.

    Inside `sharded`, a rank stores and sums over its own share of the rows.

    Args:
        select: Maps column numbers `(k,)` to a function from rows of `x` to their float64 block.
        x: `(n, d)`.
        numbers: `(c,)`, the column numbers that are candidates. An `index` counts positions in it.
    """

    def __init__(
        self,
        select: Callable[[Tensor], Callable[[Tensor], Tensor]],
        x: Tensor,
        numbers: Tensor,
        max_entries: int = MAX_ENTRIES,
    ) -> None:
        self._select, self._x, self.numbers, self.max_entries = select, x, numbers, max_entries
        self.is_stored = len(x) * len(numbers) <= max_entries
        self._ranks = current_ranks()
        self._rows = slice(0, len(x)) if self._ranks is None else self._ranks.share(len(x))

    @cached_property
    def _stored(self) -> Tensor:
        return self._select(self.numbers)(self._x[self._rows])

    def release(self) -> None:
        """Free the stored columns."""
        self.__dict__.pop("_stored", None)

    def columns(self, index: Tensor) -> Tensor:
        """Some columns over all the rows, `(k, n)`."""
        if self.is_stored and self._ranks is None:
            return self._stored.index_select(0, index)
        require_small((len(index), len(self._x)), "The relevant columns' matrix", "Lower max_vectors.")
        return self._select(self.numbers[index])(self._x)

    def sum_over_rows(self, term: Callable[[Tensor, slice], Tensor], index: Tensor | None = None) -> Tensor:
        """Add up `term(block, rows)` over blocks of the columns `index`, or of all columns."""
        total = self._sum_over_own_rows(term, index)
        return total if self._ranks is None else self._ranks.add([total])[0]

    def _sum_over_own_rows(self, term: Callable[[Tensor, slice], Tensor], index: Tensor | None) -> Tensor:
        if self.is_stored:
            return term(self._stored if index is None else self._stored.index_select(0, index), self._rows)
        numbers = self.numbers if index is None else self.numbers[index]
        start, stop = self._rows.start, self._rows.stop
        basis, size = (
            self._select(numbers),
            max(1, self.max_entries // BLOCKS_IN_BUDGET // max(1, len(numbers))),
        )
        first, *rest = (slice(row, min(row + size, stop)) for row in range(start, max(stop, start + 1), size))
        total = term(basis(self._x[first]), first)
        for rows in rest:
            total += term(basis(self._x[rows]), rows)
        return total


class Weighting:
    """The Gaussian log-likelihood `b'f - f'Wf / 2` of latent values f, `(K, n)`, up to a constant.

    K is 1 except under a softmax. A candidate is a column for one of the K functions, and has the
    number `column * K + function`.

    Args:
        weight: `(K, n)`, or None for ones. A row's W is its weight, or `diag(weight) - cc'` if K > 1.
        information: `(K, n)`, b. For targets t this is W t.
        coupling: `(K, n)`, c. For a row that counts once, it and the weight are the classes' probabilities.
    """

    def __init__(self, weight: Tensor | None, information: Tensor, coupling: Tensor | None = None) -> None:
        self.weight, self.information, self.num_functions = weight, information, len(information)
        self._coupling = information[:0] if coupling is None else coupling

    def gram(self, block: Tensor, index: Tensor, rows: slice = slice(None)) -> Tensor:
        """Phi' W Phi for the candidates `index`, whose columns are `block`."""
        if self.weight is None:
            return gram(block.mT)
        if self.num_functions == 1:
            return gram((block * self.weight[:, rows].sqrt()).mT)
        function = index % self.num_functions
        weighted, coupled = block * self.weight[function, rows], block * self._coupling[function, rows]
        return (weighted @ block.mT) * (function == function.unsqueeze(-1)) - coupled @ coupled.mT

    def projection(self, block: Tensor, index: Tensor, rows: slice = slice(None)) -> Tensor:
        """Phi' b for the candidates `index`, whose columns are `block`."""
        products = block @ self.information[:, rows].mT
        return products.gather(1, (index % self.num_functions).unsqueeze(-1))[:, 0]

    def bordered(self, block: Tensor, index: Tensor, rows: slice = slice(None)) -> Tensor:
        """`gram` above `projection`, `(k + 1, k)`."""
        return torch.cat([self.gram(block, index, rows), self.projection(block, index, rows).unsqueeze(0)])

    def cross(self, chosen: Tensor, index: Tensor, block: Tensor, rows: slice) -> Tensor:
        """Phi' W Phi between the candidates `index`, with columns `chosen`, and all those of `block`."""
        if self.num_functions == 1:
            return (chosen if self.weight is None else chosen * self.weight[:, rows]) @ block.mT
        assert self.weight is not None
        function, coupling = index % self.num_functions, self._coupling[:, rows]
        own, coupled = chosen * self.weight[function, rows], chosen * coupling[function]
        parts = [
            (own * (function == k).unsqueeze(-1) - coupled * c) @ block.mT for k, c in enumerate(coupling)
        ]
        return torch.stack(parts, -1).flatten(1)

    def moments(self, block: Tensor, rows: slice) -> Tensor:
        """The diagonal of Phi' W Phi above Phi' b, `(2, c K)`, for all the candidates of `block`."""
        information = self.information[:, rows].mT
        if self.weight is None:
            return torch.stack(
                [torch.linalg.vector_norm(block, dim=1).square_(), (block @ information)[:, 0]]
            )
        weight = self.weight[:, rows].mT
        diagonal = weight if self.num_functions == 1 else weight - self._coupling[:, rows].mT.square()
        stripes = (block[part] for part in row_chunks(len(block), block.shape[1], block.device))
        parts = [torch.stack([stripe.square() @ diagonal, stripe @ information]) for stripe in stripes]
        return torch.cat(parts, 1).flatten(1)


class Sums:
    """Parts of the Gram matrix G = Phi' W Phi of all candidates, computed as they are asked for.

    Attributes:
        squares: The diagonal of G.
        projections: Phi' b.

    Args:
        is_lasting: Whether W will stay as it is. Computing all of G at once can then pay.
    """

    def __init__(self, design: Design, weighting: Weighting, *, is_lasting: bool) -> None:
        self.design, self.weighting = design, weighting
        size = len(design.numbers)
        self._may_be_whole = is_lasting and size**2 <= design.max_entries
        self._whole: Tensor | None = None
        if self._may_be_whole and not design.is_stored:
            self._whole = self._over_all(weighting.bordered)
            self.squares, self.projections = self._whole.diagonal(), self._whole[-1]
        else:
            self.squares, self.projections = design.sum_over_rows(weighting.moments)
        if not self.squares.sum().isfinite():
            raise NumericalError("The basis functions hold NaN or infinity. Check the kernel's parameters.")
        self._known = design.numbers[:0], self.squares.new_empty(0, len(self.squares))

    def _over_all(self, term: Callable[[Tensor, Tensor, slice], Tensor]) -> Tensor:
        index = torch.arange(len(self.design.numbers), device=self.design.numbers.device)
        return self.design.sum_over_rows(lambda block, rows: term(block, index, rows))

    def gram(self, index: Tensor) -> Tensor:
        """A principal block of G, `(k, k)`. Cost: O(n k^2)."""
        if self._whole is not None:
            return principal_block(self._whole, index)
        return self.design.sum_over_rows(
            lambda block, rows: self.weighting.gram(block, index, rows), index // self.weighting.num_functions
        )

    def cross(self, index: Tensor) -> Tensor:
        """Rows of G, `(r, c)`. Cost: O(n c) for each row that the previous call did not ask for."""
        is_worthwhile = len(self.squares) < min(CANDIDATES_PER_ACTIVE * len(index), MAX_EAGER_CANDIDATES)
        if self._whole is None and self._may_be_whole and is_worthwhile:
            self._whole = self._over_all(self.weighting.gram)
        if self._whole is not None:
            return self._whole.index_select(0, index)
        known_index, known = self._known
        position = torch.full_like(self.squares, -1, dtype=torch.int64)
        position[known_index] = torch.arange(len(known_index), device=index.device)
        position = position[index]
        missing = (position < 0).nonzero()[:, 0]
        if len(known):
            result = known.index_select(0, position.clamp_min(0))
        else:
            result = known.new_empty(len(index), known.shape[1])
        if len(missing):
            new = index[missing]
            columns = new // self.weighting.num_functions
            result[missing] = self.design.sum_over_rows(
                lambda block, rows: self.weighting.cross(block.index_select(0, columns), new, block, rows)
            )
        self._known = index, result
        return result

"""What a back end provides. Tensors are on the pattern's device, and nothing here is differentiable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gpyx.vecchia.backends.pattern import PairTable, Pattern


class Blocks(NamedTuple):
    """The matrices to factor: for each block of `pattern`, K + diag(diagonal) - F F' on its variables.

    Attributes:
        diagonal: Float64: `(variables,)`, or for ungrouped rows `(rows, width)`, with one for each entry.
        jitter: `(blocks,)`: the share by which each block's diagonal is inflated before F F' is taken off.
        features: F, `(variables, u)`, float64.
        memo: If an adjoint will follow: where `factor` may leave one tensor for it.
    """

    pattern: Pattern
    diagonal: Tensor
    jitter: Tensor
    features: Tensor | None = None
    memo: list[Tensor] | None = None


class Cotangents(NamedTuple):
    """What an adjoint is given. Each is `(rows, width)`.

    A row w of `weights` gives its block the cotangent -(a w' + w a') / 2. If there are features, the adjoint
    writes each a into `pulls`, from which the caller gets their gradient.
    """

    weights: Tensor
    by_weights: Tensor
    pulls: Tensor


class Terms(NamedTuple):
    """A sum of stationary terms. Term t has `widths[t]` of the columns of the coordinates."""

    profiles: list[int]
    widths: list[int]
    variances: Tensor  # (terms,)
    coordinates: Tensor  # (variables, sum(widths))


class TermAlgebra(Protocol):
    """Evaluates the kernel inside the loop over blocks. Cost: O(width^3 + width^2 d) a block."""

    def factor(self, blocks: Blocks, terms: Terms) -> Tensor:
        """The float64 weights, `(rows, width)`. A row whose block is singular gets a first weight of zero."""

    def adjoint(self, blocks: Blocks, terms: Terms, given: Cotangents) -> list[Tensor]:
        """The cotangents of the variances, the coordinates and the flattened diagonal."""


class PairAlgebra(Protocol):
    """Takes any kernel's `values` on a table's pairs; `blocks.jitter` is that of the table's blocks alone."""

    def tables(self, pattern: Pattern) -> list[PairTable]:
        """The distinct pairs of consecutive runs of blocks."""

    def factor(self, blocks: Blocks, table: PairTable, values: Tensor, weights: Tensor) -> Any:
        """Write the table's rows into `weights`, and return anything that `adjoint` wants as `memo`."""

    def adjoint(
        self, blocks: Blocks, table: PairTable, values: Tensor, given: Cotangents, memo: Any
    ) -> list[Tensor]:
        """The cotangents of `values` and of the flattened diagonal."""


class SparseAlgebra(Protocol):
    """With the factor W and columns `(n, k)`, summed in float64. Cost: O(rows width k)."""

    def multiply(self, pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
        """W @ columns."""

    def multiply_transposed(self, pattern: Pattern, weights: Tensor, columns: Tensor, size: int) -> Tensor:
        """W.T @ columns, where W has `size` columns."""

    def sampled_outer(self, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        """The entries of `left @ right.T` that lie in the pattern, `(rows, width)`, in float64."""

    def solve(self, pattern: Pattern, weights: Tensor, columns: Tensor, transposed: bool) -> Tensor:
        """inv(W) @ columns, or inv(W.T) @ columns."""


class Search(Protocol):
    """Exact searches among some float64 points. Ties go to the lower row or rank."""

    def maximin(self, first: Tensor) -> Tensor:
        """The rows, from row `first` on, each the farthest from those before it."""

    def nearest(self, ranks: Tensor, queries: Tensor, limits: Tensor, count: int) -> Tensor:
        """For each query, the ranks of its nearest points among those ranked below its limit.

        Further calls with the same tensor of `ranks` may skip their O(n) preparation.

        Returns:
            `(queries, count)`, int32: nearest first, padded with -1.
        """


@dataclass(frozen=True, eq=False)
class Backend:
    """Without any of the last four, stationary kernels take the path of all others.

    Attributes:
        select: For blocks whose rows list candidates: the `count` most informative, as in `selection.py`.
        times_covariance: The terms' exact covariance times `(n, k)` columns.
        deviance: For ungrouped rows and targets y, `(variables,)`: each row's first weight and entry of W y,
            `(rows, 2)`; then the gradients of |W y|^2 - 2 sum(log(first weights)) as `adjoint` lists them,
            and by y. It factors each block once, where `factor` and `adjoint` do so twice.
    """

    name: str
    pairs: PairAlgebra
    sparse: SparseAlgebra
    terms: TermAlgebra | None = None
    select: Callable[[Blocks, Terms, int], Tensor] | None = None
    times_covariance: Callable[[Terms, Tensor], Tensor] | None = None
    deviance: Callable[[Blocks, Terms, Tensor], list[Tensor]] | None = None

"""One member of a possibly batched base kernel, evaluated on pairs of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpyx.core.profiles import evaluate_profile
from gpyx.core.structure import StationaryTerm, metric_coordinates, stationary_terms
from gpyx.vecchia.search import PointSet

PairFunction = Callable[[Tensor, Tensor], Tensor]

_MAX_TILE_ENTRIES = 2**17
_PROBE_ROWS = 37


@dataclass(frozen=True)
class MemberKernel:
    """Entry `index` of `kernel`, broadcast to `batch_shape`. Inputs are `(n, d)`.

    Indexing the kernel itself would copy its parameters and so lose their gradients.
    """

    kernel: Kernel
    batch_shape: torch.Size
    index: tuple[int, ...]

    @torch.no_grad()
    def metric(self, x: Tensor) -> Tensor:
        """As `metric_coordinates`, detached."""
        return self._pick(metric_coordinates(self.kernel, x.detach()), 2)

    def point_set(self, x: Tensor) -> PointSet:
        """The rows of `x`, ready for searches in the kernel's metric."""
        return PointSet(self.metric(x))

    def terms(self, x: Tensor) -> list[StationaryTerm] | None:
        """As `stationary_terms`, in float64."""
        terms = stationary_terms(self.kernel, x.double())
        return terms and [
            StationaryTerm(profile, self._pick(coordinates, 2), self._pick(variance, 0).double())
            for profile, coordinates, variance in terms
        ]

    def variances(self, x: Tensor) -> Tensor:
        """The prior variance of each row."""
        return self.on_pairs(x)(*[torch.arange(len(x), device=x.device)] * 2)

    def on_pairs(self, x: Tensor) -> PairFunction:
        """The function from row numbers `left` and `right`, each `(pairs,)`, to their covariances."""
        if terms := self.terms(x):
            return lambda left, right: sum(_term_on_pairs(term, left, right) for term in terms)
        if self._computes_diagonals(x):
            return lambda left, right: self._diagonal(x.index_select(0, left), x.index_select(0, right))

        def in_tiles(left: Tensor, right: Tensor) -> Tensor:
            # Consecutive pairs share most of their rows, so a small matrix holds them all.
            if len(left) <= _MAX_TILE_ENTRIES:
                (rows, i), (columns, j) = (side.unique(return_inverse=True) for side in (left, right))
                if len(rows) * len(columns) <= _MAX_TILE_ENTRIES:
                    return self._matrix(x[rows], x[columns])[i, j]
            return torch.cat(list(map(in_tiles, left.chunk(4), right.chunk(4))))

        return in_tiles

    @torch.no_grad()
    def _computes_diagonals(self, x: Tensor) -> bool:
        """Whether `diag=True` is right for two different inputs, and builds no matrix on the way.

        GPyTorch lets a kernel ignore that argument, and users' kernels often assume equal inputs with it.
        """
        rows = torch.arange(_PROBE_ROWS + 1, device=x.device) % len(x)
        first, second = x[rows[:-1]], x[rows[1:]]
        with _SquareSpotter() as spotter:
            diagonal = self._diagonal(first, second)
        matrix = self._matrix(first, second)
        return not spotter.has_seen and bool((diagonal - matrix.diagonal()).norm() <= 1e-2 * diagonal.norm())

    def _diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        x1, x2 = (x.expand(*self.kernel.batch_shape, -1, -1) for x in (x1, x2))
        return self._pick(self.kernel(x1, x2, diag=True).to_dense(), 1)

    def _matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self._pick(self.kernel(x1, x2).to_dense(), 2)

    def _pick(self, tensor: Tensor, event_dims: int) -> Tensor:
        if tensor.dim() == event_dims:
            return tensor
        return tensor.expand((*self.batch_shape, *tensor.shape[tensor.dim() - event_dims :]))[self.index]


def _term_on_pairs(term: StationaryTerm, left: Tensor, right: Tensor) -> Tensor:
    columns = term.coordinates.mT.contiguous()
    differences = columns.index_select(1, left) - columns.index_select(1, right)
    return term.variance * evaluate_profile(term.profile, differences.square().sum(0))[0]


class _SquareSpotter(TorchFunctionMode):
    """Notices a tensor with a row and a column for each probe row."""

    has_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.has_seen |= isinstance(result, Tensor) and result.shape.count(_PROBE_ROWS) > 1
        return result

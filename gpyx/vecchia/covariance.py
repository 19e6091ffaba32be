"""One member of a possibly batched base kernel, evaluated on pairs of rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel, Kernel
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpyx.core.profiles import evaluate_profile
from gpyx.core.structure import (
    OutputKernel,
    StationaryTerm,
    metric_coordinates,
    output_indices,
    select_active_dims,
    split_outputs,
    stationary_terms,
)
from gpyx.vecchia.outputs import OutputPointSet, with_outputs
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
        """As `metric_coordinates`, detached. With several outputs, a last column tells them apart."""
        coordinates = self._pick(metric_coordinates(self.kernel, x.detach()), 2)
        outputs = output_indices(self.kernel, x)
        return coordinates if outputs is None else with_outputs(coordinates, outputs)

    def point_set(self, x: Tensor) -> PointSet:
        """The rows of `x`, ready for searches in the kernel's metric."""
        return (PointSet if output_indices(self.kernel, x) is None else OutputPointSet)(self.metric(x))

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
        if type(self.kernel).forward is OutputKernel.forward:
            return self._on_pairs_of_outputs(select_active_dims(self.kernel, x))
        if type(self.kernel).forward is AdditiveKernel.forward and output_indices(self.kernel, x) is not None:
            active = select_active_dims(self.kernel, x)
            parts = [replace(self, kernel=part).on_pairs(active) for part in self.kernel.kernels]
            return lambda left, right: sum(part(left, right) for part in parts)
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

    def _on_pairs_of_outputs(self, x: Tensor) -> PairFunction:
        locations, outputs = split_outputs(x, self.kernel.num_outputs)
        between_locations = replace(self, kernel=self.kernel.base_kernel).on_pairs(locations)
        table = self._pick(self.kernel.output_covariance, 2).flatten()
        starts = outputs * self.kernel.num_outputs

        def on_pairs(left: Tensor, right: Tensor) -> Tensor:
            entries = starts.index_select(0, left) + outputs.index_select(0, right)
            return table.gather(0, entries) * between_locations(left, right)

        return on_pairs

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

"""One member of a possibly batched base kernel, evaluated on pairs of rows."""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from gpytorch.kernels import IndexKernel, Kernel
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpyx.guards.adjoints import Adjoint, Plain, recomputed
from gpyx.kernels.cross import cross_covariance
from gpyx.kernels.profiles import evaluate_profile, plain_profile
from gpyx.kernels.tree import (
    ModulatedKernel,
    OutputKernel,
    RowKernel,
    StationaryTerm,
    Summand,
    metric_coordinates,
    split_outputs,
    stationary_terms,
    summands,
)
from gpyx.vecchia.graph.outputs import OutputPointSet, with_outputs
from gpyx.vecchia.graph.points import PointSet

PairFunction = Callable[[Tensor, Tensor], Tensor]

_CPU_TILE_ENTRIES, _GPU_TILE_DIFFERENCES = 2**17, 2**26
_MIN_COLUMNS_FOR_ALL_PAIRS = 10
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
        return self._whole_metric(x.detach())

    def metrics(self, x: Tensor) -> list[Tensor]:
        """`metric`, and then the coordinates of each summand if there are several. Differentiable."""
        parts = summands(self.kernel, x.double())
        return [self._whole_metric(x), *(self.pick(part.metric(), 2) for part in parts if len(parts) > 1)]

    def point_set(self, x: Tensor) -> PointSet:
        """The rows of `x`, ready for searches in the kernel's metric."""
        return (PointSet if self._outputs(x) is None else OutputPointSet)(self.metric(x))

    @torch.no_grad()
    def summand_sets(self, x: Tensor) -> list[PointSet]:
        """The same for the other `metrics`."""
        return list(map(PointSet, self.metrics(x.detach())[1:]))

    def cross(self, first: Tensor, second: Tensor) -> Tensor:
        """The float64 matrix between a few rows and many."""
        return self.pick(cross_covariance(self.kernel, first, second), 2)

    def _whole_metric(self, x: Tensor) -> Tensor:
        coordinates, outputs = self.pick(metric_coordinates(self.kernel, x), 2), self._outputs(x)
        return coordinates if outputs is None else with_outputs(coordinates, outputs)

    def _outputs(self, x: Tensor) -> Tensor | None:
        """As `output_indices`. An `IndexKernel` that is a summand of its own is a group effect instead."""
        parts = [node for node, _ in summands(self.kernel, x) if not isinstance(node.kernel, IndexKernel)]
        nodes = (node for part in parts for node in part.unmapped())
        return next(
            (node.x[..., -1] for node in nodes if isinstance(node.kernel, RowKernel | IndexKernel)), None
        )

    def terms(self, x: Tensor) -> list[StationaryTerm] | None:
        """As `stationary_terms`, in float64."""
        terms = stationary_terms(self.kernel, x.double())
        return terms and [
            StationaryTerm(profile, self.pick(coordinates, 2), self.pick(variance, 0).double())
            for profile, coordinates, variance in terms
        ]

    def demodulated(self, x: Tensor) -> tuple[Tensor, MemberKernel, Tensor] | None:
        """If the kernel is s(x) s(x') k(z, z'): the amplitudes s in float64, k, and its inputs z."""
        if not any(isinstance(part, ModulatedKernel) for part in self.kernel.modules()):
            return None
        (node, scale), *others = summands(self.kernel, x)
        if others or not node.computes(ModulatedKernel):
            return None
        amplitudes = self.pick(node.kernel.amplitude(node.x.double()), 1) * self.pick(scale, 0).sqrt()
        return amplitudes, replace(self, kernel=node.kernel.base_kernel), self.pick(node.x, 2)

    def variances(self, x: Tensor) -> Tensor:
        """The prior variance of each row."""
        return self.on_pairs(x)(*[torch.arange(len(x), device=x.device)] * 2)

    def on_pairs(self, x: Tensor) -> PairFunction:
        """The function from row numbers `left` and `right`, each `(pairs,)`, to their covariances."""
        if split := self.demodulated(x):
            amplitudes, inner = split[0], split[1].on_pairs(split[2])
            return lambda left, right: amplitudes[left.long()] * amplitudes[right.long()] * inner(left, right)
        parts = summands(self.kernel, x.double())
        if all(part.node.computes(OutputKernel) or part.stationary_term() for part in parts):
            functions = [self._summand_on_pairs(part) for part in parts]
            return lambda left, right: reduce(torch.add, (each(left, right) for each in functions))
        if self._computes_diagonals(x):
            return lambda left, right: self._diagonal(x.index_select(0, left), x.index_select(0, right))

        # On a GPU a launch costs more than the unused entries of a large tile. Autograd must not keep those.
        most = _CPU_TILE_ENTRIES if x.is_cpu else _GPU_TILE_DIFFERENCES // x.shape[-1]
        call: Any = operator.call if x.is_cpu else recomputed

        def in_tiles(left: Tensor, right: Tensor) -> Tensor:
            # Consecutive pairs share most of their rows, so a small matrix holds them all.
            if len(left) <= most:
                (rows, i), (columns, j) = (side.unique(return_inverse=True) for side in (left, right))
                if len(rows) * len(columns) <= most:
                    return call(lambda *sides: self._matrix(*sides)[i, j], x[rows], x[columns])
            return torch.cat([in_tiles(*part) for part in zip(left.chunk(4), right.chunk(4), strict=True)])

        return in_tiles

    def _summand_on_pairs(self, summand: Summand) -> PairFunction:
        (kernel, x), scale = summand.node, self.pick(summand.scale, 0)
        if term := summand.stationary_term():
            return partial(
                _term_on_pairs, StationaryTerm(term.profile, self.pick(term.coordinates, 2), scale)
            )
        locations, outputs = split_outputs(self.pick(x, 2), kernel.num_outputs)
        between_locations = replace(self, kernel=kernel.base_kernel).on_pairs(
            locations.to(kernel.output_covariance)
        )
        table = scale * self.pick(kernel.output_covariance, 2).flatten()
        starts = outputs * kernel.num_outputs

        def on_pairs(left: Tensor, right: Tensor) -> Tensor:
            left, right = left.long(), right.long()
            entries = starts.gather(0, left).add_(outputs.gather(0, right))
            return table.gather(0, entries) * between_locations(left, right)

        return on_pairs

    @torch.no_grad()
    def _computes_diagonals(self, x: Tensor) -> bool:
        """Whether `diag=True` is right for two different inputs, and builds no matrix on the way.

        GPyTorch lets a kernel ignore that argument, and users' kernels often assume equal inputs with it.
        """
        # Rows may be stored with near ones together, so the pairs are at all gaps.
        steps = torch.arange(_PROBE_ROWS, device=x.device)
        rows, gaps = steps * len(x) // _PROBE_ROWS, 1 + steps**3 * len(x) // (2 * _PROBE_ROWS**3)
        first, second = x[rows], x[(rows + gaps) % len(x)]
        with _SquareSpotter() as spotter:
            diagonal = self._diagonal(first, second)
        expected, epsilon = self._matrix(first, second).diagonal(), torch.finfo(diagonal.dtype).eps
        error, size, variation = (
            part.norm() for part in (diagonal - expected, expected, self._diagonal(first, first) - expected)
        )
        tolerance = torch.minimum(epsilon**0.4 * size, 0.1 * variation + 10 * epsilon * size)
        return not spotter.has_seen and bool(error <= tolerance)

    def _diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        x1, x2 = (x.expand(*self.kernel.batch_shape, -1, -1) for x in (x1, x2))
        with _SafeNorms() if x1.requires_grad else nullcontext():
            return self.pick(self.kernel(x1, x2, diag=True).to_dense(), 1)

    def _matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.pick(self.kernel(x1, x2).to_dense(), 2)

    def pick(self, tensor: Tensor, event_dims: int) -> Tensor:
        """This member's part of a result of the whole kernel."""
        if tensor.dim() == event_dims:
            return tensor
        return tensor.expand((*self.batch_shape, *tensor.shape[tensor.dim() - event_dims :]))[self.index]


def _term_on_pairs(term: StationaryTerm, left: Tensor, right: Tensor) -> Tensor:
    n, d = term.coordinates.shape
    wants_most = d >= _MIN_COLUMNS_FOR_ALL_PAIRS and 1 < n**2 <= 8 * len(left)
    function = _ProfileOnMostPairs if wants_most else _ProfileOnPairs
    return term.variance * function.apply(term.profile, left.long(), right.long(), term.coordinates)


class _ProfileOnPairs(Adjoint):
    """Works a column at a time with the profile's own slope, which is several times faster than autograd."""

    @staticmethod
    def forward(ctx: Any, profile: int, left: Tensor, right: Tensor, coordinates: Tensor) -> Tensor:
        squared_distances, differences = coordinates.new_zeros(len(left)), []
        for column in coordinates.mT.contiguous():
            differences.append(column.gather(0, left).sub_(column.gather(0, right)))
            squared_distances.addcmul_(differences[-1], differences[-1])
        values, slopes = evaluate_profile(profile, squared_distances)
        ctx.profile = profile
        ctx.save_for_backward(left, right, coordinates, slopes, *differences)
        return values

    @staticmethod
    def backward(ctx: Any, by_values: Tensor) -> tuple[Tensor | None, ...]:
        left, right, coordinates, slopes, *differences = ctx.saved_tensors
        by_columns, by_squares = slopes.new_zeros(coordinates.mT.shape), by_values * slopes
        for by_column, difference in zip(by_columns, differences, strict=True):
            pulls = by_squares * difference
            by_column.scatter_add_(0, left, pulls).scatter_add_(0, right, pulls.neg_())
        return None, None, None, 2 * by_columns.mT

    @staticmethod
    def plain(ctx: Any) -> Plain:
        (left, right, coordinates, *_), profile = ctx.saved_tensors, ctx.profile
        return lambda z: (plain_profile(profile, z[left], z[right]),), (coordinates,)


class _ProfileOnMostPairs(_ProfileOnPairs):
    """So many of the pairs are wanted that computing every distance is quicker than gathering each column."""

    @staticmethod
    def forward(ctx: Any, profile: int, left: Tensor, right: Tensor, coordinates: Tensor) -> Tensor:
        n, low, high = len(coordinates), left.minimum(right), left.maximum(right)
        places = (low * (2 * n - 3 - low) >> 1).add_(high).masked_fill_(low == high, 0)
        distances = torch.nn.functional.pad(torch.pdist(coordinates), (1, 0)).gather(0, places)
        values, slopes = evaluate_profile(profile, distances.square())
        ctx.profile = profile
        # Coincident points do not pull on each other, but a corner's huge slope would swamp the sums.
        ctx.save_for_backward(left, right, coordinates, slopes.masked_fill_(distances == 0, 0.0))
        return values

    @staticmethod
    def backward(ctx: Any, by_values: Tensor) -> tuple[Tensor | None, ...]:
        left, right, coordinates, slopes = ctx.saved_tensors
        n = len(coordinates)
        pulls = slopes.new_zeros(n * n).scatter_add_(0, left * n + right, by_values * slopes).view(n, n)
        pulls = pulls + pulls.mT
        return None, None, None, 2 * (pulls.sum(1, keepdim=True) * coordinates - pulls @ coordinates)


class _SafeNorms(TorchFunctionMode):
    """With `diag=True` GPyTorch takes distances by a norm whose second derivative at zero is NaN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.linalg.norm or len(args) != 1 or kwargs != {"dim": -1}:
            return func(*args, **(kwargs or {}))
        squares = args[0].square().sum(-1)
        return squares.where(squares > 0, 1.0).sqrt().where(squares > 0, 0.0)


class _SquareSpotter(TorchFunctionMode):
    """Notices a tensor with a row and a column for each probe row."""

    has_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.has_seen |= isinstance(result, Tensor) and result.shape.count(_PROBE_ROWS) > 1
        return result

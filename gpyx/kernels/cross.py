"""The kernel between a few centres and many rows, one chunk of rows at a time.

Sums of stationary kernels are evaluated in place and differentiated by formula. Any other kernel is
called on each chunk and differentiated by autograd. Both work in float64, whatever the inputs' dtype.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch import settings
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.guards.adjoints import Adjoint, Plain
from gpyx.kernels.profiles import MATERN_12, RBF, SLOPES, evaluate_in_place, plain_profile, stretch
from gpyx.kernels.tree import StationaryTerm, stationary_terms
from gpyx.parallel.threads import share_chunks

CPU_CHUNK_ENTRIES = 2**18
"""Few enough that the arrays of one chunk stay in the cache."""
GPU_CHUNK_ENTRIES = 2**25
"""Enough that launching a GPU kernel takes less time than running it."""
_MIN_CHUNK_ROWS = 256
_CANCELLATION = 1e-6
"""A squared distance below this share of the points' squared norms has lost too many digits."""

Totals = Sequence[Tensor | None]


def row_chunks(num_rows: int, entries_per_row: int, device: torch.device) -> list[slice]:
    """Cut the rows into at least one slice, of about equal lengths that suit the device."""
    entries = CPU_CHUNK_ENTRIES if device.type == "cpu" else GPU_CHUNK_ENTRIES
    longest = max(entries // max(entries_per_row, 1), _MIN_CHUNK_ROWS)
    count = max(-(-num_rows // longest), 1)
    return [slice(num_rows * index // count, num_rows * (index + 1) // count) for index in range(count)]


class Block(NamedTuple):
    """The kernel on a chunk of c rows, detached.

    Attributes:
        values: k(centres, rows), `(*batch, u, c)`. The caller may overwrite it.
        diagonal: k(row, row), `(*batch, c)`.
        pull_back: Takes cotangents of the two (the second may be None), and adds the gradients by
            `CrossKernel.inputs` to its third argument, from `CrossKernel.zero_gradients`. One use only.
    """

    values: Tensor
    diagonal: Tensor
    pull_back: Callable[[Tensor, Tensor | None, Totals], None]


class CrossKernel(ABC):
    """k(centres, x) for use inside an autograd function. `cross_kernel` makes one.

    Attributes:
        inputs: The tensors that the values depend on. Pass them to the function's `apply`.
        shape: `(*batch, u, n)`.
    """

    inputs: tuple[Tensor, ...]
    shape: torch.Size

    @abstractmethod
    def block(self, rows: slice, *, differentiable: bool = False) -> Block:
        """Evaluate a chunk. Its `pull_back` works only if `differentiable` is true."""

    @abstractmethod
    def plain(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`evaluate` as a function of `inputs`, in differentiable torch."""

    def chunks(self) -> list[slice]:
        return row_chunks(self.shape[-1], prod(self.shape[:-1]), self.inputs[0].device)

    def map_chunks[Result](self, work: Callable[[Iterable[slice]], Result]) -> list[Result]:
        """Call `work` on shares of `chunks`, at once if that is safe and faster."""
        return [work(self.chunks())]

    def map_chunks_backward[Result](
        self, work: Callable[[Iterable[slice], Totals], Result]
    ) -> tuple[list[Result], Totals]:
        """`map_chunks` for work that pulls back into its second argument. Also returns the gradients."""
        totals = self.zero_gradients()
        return [work(self.chunks(), totals)], totals

    def zero_gradients(self) -> list[Tensor | None]:
        """Zeros for each of `inputs` that requires a gradient, and None for the others."""
        return [torch.zeros_like(tensor) if tensor.requires_grad else None for tensor in self.inputs]

    def evaluate(self) -> tuple[Tensor, Tensor]:
        """All of k(centres, x), `(*batch, u, n)`, and k(x, x), `(*batch, n)`."""
        return _Evaluate.apply(self, *self.inputs)


def cross_kernel(kernel: Kernel, centres: Tensor, x: Tensor) -> CrossKernel:
    """Prepare k(centres, x) for `(*batch, u, d)` and `(*batch, n, d)`, whose batches broadcast. O(n d)."""
    if centres.shape[-1] != x.shape[-1]:
        raise ValueError(f"x has {x.shape[-1]} columns, but the model's points have {centres.shape[-1]}.")
    batch_shape = np.broadcast_shapes(centres.shape[:-2], x.shape[:-2])
    points = [part.double().expand(*batch_shape, -1, -1) for part in (centres, x)]
    terms = stationary_terms(kernel, torch.cat(points, -2))
    return _Stationary(terms, centres.shape[-2]) if terms else _General(kernel, *points)


def cross_covariance(kernel: Kernel, centres: Tensor, x: Tensor) -> Tensor:
    """k(centres, x) in float64, `(*batch, u, n)`. The backward pass keeps no array of that size."""
    return cross_kernel(kernel, centres, x).evaluate()[0]


def term_covariance(kernel: Kernel, term: int, centres: Tensor, x: Tensor) -> Tensor:
    """`cross_covariance` for one of the kernel's `stationary_terms`. The points have no batch."""
    terms = stationary_terms(kernel, torch.cat([centres, x]).double()) or []
    return _Stationary([terms[term]], len(centres)).evaluate()[0]


class _Evaluate(Adjoint):
    @staticmethod
    def forward(ctx: Any, cross: CrossKernel, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.cross = cross
        chunks = cross.chunks()
        if len(chunks) == 1:
            block = cross.block(chunks[0])
            return block.values, block.diagonal.clone()
        values = inputs[0].new_empty(cross.shape)
        diagonal = values.new_empty(*cross.shape[:-2], cross.shape[-1])

        def fill(share: Iterable[slice]) -> None:
            for rows in share:
                values[..., rows], diagonal[..., rows], _ = cross.block(rows)

        cross.map_chunks(fill)
        return values, diagonal

    @staticmethod
    def backward(ctx: Any, by_values: Tensor, by_diagonal: Tensor) -> tuple[Tensor | None, ...]:
        def pull_back(share: Iterable[slice], totals: Totals) -> None:
            for rows in share:
                block = ctx.cross.block(rows, differentiable=True)
                block.pull_back(by_values[..., rows], by_diagonal[..., rows], totals)

        return None, *ctx.cross.map_chunks_backward(pull_back)[1]

    @staticmethod
    def plain(ctx: Any) -> Plain:
        return ctx.cross.plain, ctx.cross.inputs


def pairwise_distances(x1: Tensor, x2: Tensor) -> Tensor:
    """`torch.cdist` in float64, accurate for near pairs too. Its own accurate mode is very slow on CUDA."""
    batch_shape = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    first, second = (_augmented(x.double()).expand(*batch_shape, -1, -1) for x in (x1, x2))
    squared = _squared_distances(first, second, is_careful=True)
    is_zero = squared == 0
    return squared.masked_fill(is_zero, 1.0).sqrt().masked_fill(is_zero, 0.0)


def _profile(profile: int, centres: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    # Matérn 1/2 has a corner at zero, which would magnify the rounding of the expanded square.
    return evaluate_in_place(profile, _squared_distances(centres, rows, is_careful=profile == MATERN_12))


def _squared_distances(first: Tensor, second: Tensor, *, is_careful: bool) -> Tensor:
    """Between points from `_augmented`, by one product. With care, near pairs are redone from differences."""
    squared = torch.cat([first[..., :2].flip(-1), -2 * first[..., 2:]], -1) @ second.mT
    if is_careful:
        for pairs in (squared <= _CANCELLATION * first[..., :1]).nonzero().split(CPU_CHUNK_ENTRIES):
            *batch, i, j = pairs.unbind(-1)
            squared[*batch, i, j] = (first[*batch, i, 2:] - second[*batch, j, 2:]).square().sum(-1)
    return squared


def _augmented(points: Tensor) -> Tensor:
    """The columns |p|^2, 1, p: one product then gives squared distances, or sums beside weighted sums."""
    squares = points.square().sum(-1, keepdim=True)
    return torch.cat([squares, torch.ones_like(squares), points], -1)


class _Stationary(CrossKernel):
    """`inputs` holds the coordinates of the rows and of the centres, and the variance, of each term."""

    def __init__(self, terms: list[StationaryTerm], num_centres: int) -> None:
        shapes = [shape for term in terms for shape in (term.coordinates.shape[:-2], term.variance.shape)]
        batch_shape = np.broadcast_shapes(*shapes)
        self.shape = torch.Size((*batch_shape, num_centres, terms[0].coordinates.shape[-2] - num_centres))
        self.inputs, self._terms = (), []
        for profile, coordinates, variance in terms:
            coordinates = coordinates.expand(*batch_shape, -1, -1)
            variance = variance.double().expand(batch_shape)
            centres, rows = coordinates.split(self.shape[-2:], -2)
            self.inputs += (rows, centres, variance)
            # About the centres, so that one far row cannot cost the others their digits.
            origin = coordinates.detach()[..., : max(num_centres, 1), :].mean(-2, keepdim=True)
            points = _augmented((coordinates.detach() - origin).mul_(stretch(profile)))
            z, x = points.split(self.shape[-2:], -2)
            self._terms.append((profile, z, x, variance.detach()[..., None, None]))

    def map_chunks[Result](self, work: Callable[[Iterable[slice]], Result]) -> list[Result]:
        # Once glibc has freed a block this large, it reuses one chunk's memory for the next instead of
        # returning it to the system. That saves an eighth of the time; the block itself is never touched.
        np.empty(31 * 2**20, dtype=np.uint8)
        chunks = self.chunks()
        # With too few chunks to keep half of the threads busy, torch does better by splitting each operation.
        is_shared = self.inputs[0].is_cpu and 2 * len(chunks) >= torch.get_num_threads()
        return share_chunks(work, chunks) if is_shared else [work(chunks)]

    def map_chunks_backward[Result](
        self, work: Callable[[Iterable[slice], Totals], Result]
    ) -> tuple[list[Result], Totals]:
        totals = self.zero_gradients()
        # Threads write to different rows, but each needs its own sums over rows.
        sums = {index: total for index, total in enumerate(totals) if index % 3 and total is not None}

        def work_privately(share: Iterable[slice]) -> tuple[Result, dict[int, Tensor]]:
            own = {index: torch.zeros_like(total) for index, total in sums.items()}
            return work(share, [own.get(index, total) for index, total in enumerate(totals)]), own

        outcomes = self.map_chunks(work_privately)
        for index, total in sums.items():
            total += sum(own[index] for _, own in outcomes)
        return [result for result, _ in outcomes], totals

    def block(self, rows: slice, *, differentiable: bool = False) -> Block:
        profiles = [_profile(profile, z, x[..., rows, :]) for profile, z, x, _ in self._terms]
        variances = [term[-1] for term in self._terms]
        first = profiles[0][0]
        values = first * variances[0] if differentiable else first.mul_(variances[0])
        for (correlation, _), variance in zip(profiles[1:], variances[1:], strict=True):
            values.addcmul_(correlation, variance)
        diagonal = sum(variances[1:], variances[0])[..., 0].expand(*self.shape[:-2], values.shape[-1])

        def pull_back(by_values: Tensor, by_diagonal: Tensor | None, totals: Totals) -> None:
            for index, (profile, z, x, variance) in enumerate(self._terms):
                by_x, by_z, by_variance = totals[3 * index : 3 * index + 3]
                correlation, slope = profiles[index]
                weights, chunk = slope.mul_(by_values), x[..., rows, :]
                if by_variance is not None:
                    by_variance += (weights if profile == RBF else correlation.mul_(by_values)).sum((-2, -1))
                    by_variance += 0.0 if by_diagonal is None else by_diagonal.sum(-1)
                if by_x is not None and by_z is not None:
                    factor = variance * (2 * SLOPES[profile] / stretch(profile))
                    by_z.addcmul_(_weighted_differences(z, weights @ chunk[..., 1:]), factor)
                    sums = (z[..., 1:].mT @ weights).mT
                    by_x[..., rows, :].addcmul_(_weighted_differences(chunk, sums), factor)

        return Block(values, diagonal, pull_back)

    def plain(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        terms = zip(self._terms, inputs[::3], inputs[1::3], inputs[2::3], strict=True)
        values = [
            variance[..., None, None] * plain_profile(profile, centres.unsqueeze(-2), rows.unsqueeze(-3))
            for (profile, *_), rows, centres, variance in terms
        ]
        variance = torch.stack(inputs[2::3], -1).sum(-1, keepdim=True)
        return sum(values[1:], values[0]), variance.expand(*self.shape[:-2], self.shape[-1])


def _weighted_differences(points: Tensor, sums: Tensor) -> Tensor:
    """The sum over j of w_ij (p_i - q_j), from the sums of w_ij and of w_ij q_j."""
    return points[..., 2:] * sums[..., :1] - sums[..., 1:]


class _Caller(torch.nn.Module):
    """Finishes the evaluation while `functional_call` has the parameters swapped."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, centres: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        with settings.lazily_evaluate_kernels(False):
            return self.kernel(centres, x).to_dense().double(), self.kernel(x, diag=True).double()


class _General(CrossKernel):
    """`inputs` holds the centres, the rows, and float64 copies of the kernel's parameters and buffers."""

    def __init__(self, kernel: Kernel, centres: Tensor, x: Tensor) -> None:
        self._caller = _Caller(kernel)
        named = [*self._caller.named_parameters(), *self._caller.named_buffers()]
        state = {
            name: value.to(torch.float64, copy=True) for name, value in named if value.is_floating_point()
        }
        self._names = list(state)
        self.inputs = (centres, x, *state.values())
        batch_shape = np.broadcast_shapes(x.shape[:-2], kernel.batch_shape)
        self.shape = torch.Size((*batch_shape, centres.shape[-2], x.shape[-2]))
        if torch.is_grad_enabled() and self.plain(*self._detached(slice(2)))[0].requires_grad:
            raise ValueError(
                "The base kernel reads a tensor that requires a gradient but is not one of its parameters. "
                "Register it, or the module that holds it, on the kernel."
            )

    def block(self, rows: slice, *, differentiable: bool = False) -> Block:
        leaves = self._detached(rows)
        wanted = [
            index for index, tensor in enumerate(self.inputs) if differentiable and tensor.requires_grad
        ]
        with torch.set_grad_enabled(differentiable):
            for index in wanted:
                leaves[index].requires_grad_()
            outputs = self.plain(*leaves)

        def pull_back(by_values: Tensor, by_diagonal: Tensor | None, totals: Totals) -> None:
            pairs = zip(outputs, (by_values, by_diagonal), strict=True)
            live = [(output, by) for output, by in pairs if by is not None and output.requires_grad]
            if not live:
                return
            ends, cotangents = zip(*live, strict=True)
            gradients = torch.autograd.grad(ends, [leaves[i] for i in wanted], cotangents, allow_unused=True)
            for index, gradient in zip(wanted, gradients, strict=True):
                if gradient is not None and (total := totals[index]) is not None:
                    (total[..., rows, :] if index == 1 else total).add_(gradient)

        values, diagonal = (output.detach() for output in outputs)
        return Block(values.clone(memory_format=torch.contiguous_format), diagonal, pull_back)

    def _detached(self, rows: slice) -> list[Tensor]:
        centres, x, *state = (tensor.detach() for tensor in self.inputs)
        return [centres, x[..., rows, :].detach(), *state]

    def plain(self, *leaves: Tensor) -> tuple[Tensor, Tensor]:
        state = dict(zip(self._names, leaves[2:], strict=True))
        values, diagonal = torch.func.functional_call(self._caller, state, (leaves[0], leaves[1]))
        return values.expand(*self.shape[:-1], -1), diagonal.expand(*self.shape[:-2], -1)

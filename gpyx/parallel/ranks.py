"""Sums over rows, shared out among processes that all hold the same data and the same model.

Each rank adds up its own share. The sums are then added over the ranks, and so are their gradients, so all
that comes before or after, the user's network and optimiser included, runs as it would in one process.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, distributed
from torch.nn import Module

from gpyx.guards.adjoints import Adjoint

if distributed.is_available():
    # This module keeps the default group of the moment in its default arguments, and the first optimiser
    # imports it. Such a group outlives `destroy_process_group`, and its threads can abort the exit.
    import torch.distributed.nn


@dataclass(frozen=True)
class Ranks:
    """The processes of a group. All of them must make the same calls, `share` aside, in the same order."""

    group: Any
    rank: int
    size: int

    def share(self, count: int) -> slice:
        """This rank's part of `range(count)`, which may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def require_same(self, device: torch.device, named: Mapping[str, object]) -> None:
        """Raise on every rank unless each value is the same on all of them, to the last bit.

        A value is a tensor, a module, or anything with a stable `repr`. Cost: O(entries), and one message.
        """
        sums = torch.stack([_checksum(value, device) for value in named.values()])
        # One MAX gives both extremes, since the largest of the inverted sums is the inverse of the least.
        extremes = torch.stack([sums, ~sums])
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX, self.group)
        is_same = (extremes[0] == ~extremes[1]).tolist()
        if differing := [name for name, same in zip(named, is_same, strict=True) if not same]:
            raise RuntimeError(
                f"The ranks differ in {', '.join(differing)}. Inside gpyx.sharded(), every rank needs all "
                "of the data and the same model: use one seed for all, and deterministic algorithms."
            )

    def together(self, device: torch.device, work: Callable[[], Any]) -> Any:
        """Return `work()`. If it fails on any rank, raise that error on all, so that none is left waiting."""
        result, error = None, None
        try:
            result = work()
        except Exception as caught:
            error = caught
        has_failed = torch.tensor([int(error is not None)], device=device)
        distributed.all_reduce(has_failed, group=self.group)
        if not has_failed.item():
            return result
        errors: list[Any] = [None] * self.size
        distributed.all_gather_object(errors, error, self.group)
        errors[self.rank] = error
        raise next(each for each in errors if each is not None)

    def add(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """The sum of each part over the ranks, taken in float64 and in one message. Not differentiable."""
        flat = torch.cat([part.detach().double().flatten() for part in parts])
        distributed.all_reduce(flat, group=self.group)
        totals = flat.split([part.numel() for part in parts])
        return [total.view(part.shape).to(part.dtype) for total, part in zip(totals, parts, strict=True)]

    def sum(
        self, work: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], module: Module
    ) -> tuple[Tensor, ...]:
        """Add up `work(*inputs)` over the ranks. Every rank gets the whole sums and their whole gradients.

        Args:
            work: Returns this rank's terms. It may read the parameters of `module` too.
            inputs: The same on every rank.
        """
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        return _Sum.apply(self, work, torch.is_grad_enabled(), len(inputs), *inputs, *parameters)


_ranks: ContextVar[Ranks | None] = ContextVar("ranks", default=None)


def sharded(group: Any = None) -> AbstractContextManager[None]:
    """A context in which marginal likelihoods, `fit` and the RVM's solvers share their work among processes.

    Every rank holds all the data and the same model, runs the same loop, and gets the whole loss and the
    whole gradients. Predictions are not shared out, so one rank may make them alone.

    Args:
        group: A process group of `torch.distributed`; by default all processes.
    """
    if not distributed.is_initialized():
        raise RuntimeError("Call torch.distributed.init_process_group() before gpyx.sharded().")
    if (rank := distributed.get_rank(group)) < 0:
        raise ValueError("This process is not a member of the group.")
    size = distributed.get_world_size(group)
    return _using(Ranks(group, rank, size) if size > 1 else None)


def unsharded() -> AbstractContextManager[None]:
    """A context in which this process works alone."""
    return _using(None)


def current_ranks() -> Ranks | None:
    """The processes that share the work here, if there are several."""
    return _ranks.get()


@contextmanager
def _using(ranks: Ranks | None) -> Iterator[None]:
    token = _ranks.set(ranks)
    try:
        yield
    finally:
        _ranks.reset(token)


def _checksum(value: object, device: torch.device) -> Tensor:
    if isinstance(value, Module):
        named = [*value.named_parameters(), *value.named_buffers()]
        layout = [type(part).__name__ for part in value.modules()], [name for name, _ in named]
        return sum(
            (_checksum(tensor, device) * (2 * i + 1) for i, (_, tensor) in enumerate(named)),
            _checksum(layout, device),
        )
    if not isinstance(value, Tensor):
        return torch.full((), crc32(repr(value).encode()), device=device)
    words = value.detach().to(device, value.dtype if value.dtype.itemsize >= 4 else torch.float32)
    # Fletcher's sum of running sums, which notices rows that have changed places.
    total = words.flatten().contiguous().view(torch.int32).cumsum(0).sum()
    return total + _checksum((value.shape, value.dtype, value.requires_grad), device)


class _Sum(Adjoint):
    """Holds the graph of this rank's terms, and differentiates it when its own turn comes."""

    @staticmethod
    def forward(
        ctx: Any,
        ranks: Ranks,
        work: Callable[..., Sequence[Tensor]],
        is_recording: bool,
        count: int,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        copies = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors[:count]]
        sources = [*copies, *tensors[count:]]

        def record() -> Sequence[Tensor]:
            with torch.set_grad_enabled(is_recording):
                terms = work(*copies)
            _require_no_other_sources(terms, sources)
            return terms

        terms = ranks.together(tensors[0].device, record)
        # Only the identity of the sources matters, and pruning may write to one before the backward pass.
        ctx.ranks, ctx.sources = ranks, sources
        # Saved this way, the inner graph is freed or retained along with the outer one.
        ctx.save_for_backward(*terms)
        return tuple(ranks.add(terms))

    @staticmethod
    def backward(ctx: Any, *by_sums: Tensor) -> tuple[Tensor | None, ...]:
        live = [(term, by) for term, by in zip(ctx.saved_tensors, by_sums, strict=True) if term.requires_grad]
        wanted = [source for source in ctx.sources if source.requires_grad]

        def differentiate() -> Sequence[Tensor]:
            if not live:
                return [torch.zeros_like(source) for source in wanted]
            terms, cotangents = zip(*live, strict=True)
            return torch.autograd.grad(terms, wanted, cotangents, retain_graph=True, materialize_grads=True)

        totals = iter(ctx.ranks.add(ctx.ranks.together(by_sums[0].device, differentiate)))
        return *[None] * 4, *(next(totals) if part.requires_grad else None for part in ctx.sources)


def _require_no_other_sources(terms: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Refuse a graph with further leaves, whose gradients would be lost."""
    seen = {None, *(torch.autograd.graph.get_gradient_edge(s).node for s in sources if s.requires_grad)}
    waiting = [term.grad_fn for term in terms]
    while waiting:
        if (node := waiting.pop()) in seen or node is None:
            continue
        if not node.next_functions:
            raise ValueError(
                "The base kernel reads a tensor that requires a gradient but is not one of its parameters. "
                "Register it, or the module that holds it, on the kernel."
            )
        seen.add(node)
        waiting.extend(earlier for earlier, _ in node.next_functions)

"""A `FICLinearOperator` that holds inputs instead of its n x u factor."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpyx.fic.process import Prior
from gpyx.guards.checks import require_small
from gpyx.guards.inference_mode import as_when_made
from gpyx.linalg.jackknife import GapErrors
from gpyx.linalg.low_rank_operator import FICLinearOperator
from gpyx.linalg.sharded_operator import Waiting
from gpyx.parallel.ranks import current_ranks


@dataclass(frozen=True)
class Source:
    """The process whose covariance it is: the prior at training rows, or a posterior by its `shrinker`."""

    prior: Prior
    shrinker: Tensor | None = None
    gaps: GapErrors | None = None

    def parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        factor, diagonal = self.prior.parts(x, training=self.shrinker is None, shrinker=self.shrinker)
        return factor if self.gaps is None else self.gaps.widened(factor), diagonal


class StreamedFICLinearOperator(Waiting, FICLinearOperator):
    """The covariance of a process at `x`, plus noise.

    The diagonal, and the likelihood under a prior, pass over chunks of rows. Everything else builds the
    factor on first use. For the variational bound, the log-determinant includes the trace term.

    Args:
        x: `(*batch, n, d)`.
        noise: `(*batch, n)`. It sets the operator's dtype.
        source: The process.
    """

    def __init__(self, x: Tensor, noise: Tensor, *, source: Source) -> None:
        LinearOperator.__init__(self, x, noise, source=source)
        self._x, self._noise, self._source = x, noise, source
        self._has_graph = torch.is_grad_enabled()

    @property
    def dtype(self) -> torch.dtype:
        return self._noise.dtype

    @property
    def requires_grad(self) -> bool:
        sources = self._x, self._noise, self._source.prior.whitener, self._source.prior.scale
        return any(part.requires_grad for part in sources)

    @cached_property
    def parts(self) -> tuple[Tensor, Tensor]:
        shape = (*self.shape[:-1], self._source.prior.rank)
        require_small(shape, "The low-rank factor", "Ask for samples or solves at fewer rows.")
        with as_when_made(self._has_graph):
            chunks = self._source.prior.chunks(self._x)
            factors, diagonals = zip(*map(self._source.parts, chunks), strict=True)
            diagonal = (torch.cat(diagonals, -1) + self._noise).to(self.dtype)
            return torch.cat(factors, -2).to(self.dtype).expand(*shape[:-1], -1), diagonal.expand(shape[:-1])

    @property
    def _whole(self) -> FICLinearOperator:
        return FICLinearOperator(*self.parts)

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        if self._source.shrinker is not None:
            return super().inv_gram_logdet(columns)
        gram, logdet = self._source.prior.inv_gram_logdet(self._x, self._noise, columns, current_ranks())
        return gram.to(self.dtype), logdet.to(self.dtype)

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return StreamedFICLinearOperator(self._x, self._noise + other.diagonal(), source=self._source)
        return super().__add__(other)

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return StreamedFICLinearOperator(self._x, self._noise.expand(*batch_shape, -1), source=self._source)

    def _diagonal(self) -> Tensor:
        parts = map(self._source.parts, self._source.prior.chunks(self._x))
        variances = torch.cat([factor.square().sum(-1) + diagonal for factor, diagonal in parts], -1)
        return (variances + self._noise).to(self.dtype)

    def _size(self) -> torch.Size:
        shrinker = self._source.shrinker
        batch_shape = np.broadcast_shapes(
            self._x.shape[:-2],
            self._noise.shape[:-1],
            self._source.prior.batch_shape,
            () if shrinker is None else shrinker.shape[:-2],
        )
        return torch.Size((*batch_shape, self._x.shape[-2], self._x.shape[-2]))

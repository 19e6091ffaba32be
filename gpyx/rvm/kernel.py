"""The kernel whose marginal likelihood is the evidence of a relevance vector machine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel, LinearKernel
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.guards.checks import require_choice, require_finite, require_small
from gpyx.kernels.cross import cross_covariance
from gpyx.kernels.tree import select_active_dims
from gpyx.linalg.low_rank import TINY, Sums, plus_diagonal
from gpyx.linalg.low_rank_operator import FICLinearOperator
from gpyx.linalg.sharded_operator import Recipe, ShardedLinearOperator
from gpyx.parallel.ranks import Ranks, current_ranks
from gpyx.rvm.novelty import Novelty
from gpyx.rvm.posterior import WeightPosterior, regression_posterior
from gpyx.rvm.prior import ARDPrior
from gpyx.rvm.search.design import MAX_ENTRIES, Design
from gpyx.rvm.search.problems import Observations
from gpyx.rvm.search.pruning import revise

MAX_INITIAL_VECTORS = 512
"""With more centres than this, a fixed random subset starts active, so no step needs an n x n matrix."""

MAX_RECONSIDERED = 256
"""How many pruned columns, drawn afresh each time, may return when the kernel prunes."""


class RVMKernel(ApproximationKernel):
    """k(x, x') = sum_i phi_i(x) phi_i(x') / alpha_i, where phi_i(x) = base_kernel(x, centers[i]).

    In an `ExactGP` the stock marginal likelihood is then the evidence (Tipping 2001), at O(n r^2) for r
    active columns.

    Attributes:
        prior: The `ARDPrior`, with one precision for each centre and then one for the bias.

    Args:
        centers: `(c, d)` fixed points; or a `range` of training rows, taken as this kernel receives them,
            so that they follow a feature network.
        bias: Whether to add a column of ones.
        variance: `"calibrated"` grows away from the data; `"textbook"` is the model's own, which shrinks.
        prune_every: After this many optimiser steps, prune columns that lower the evidence and restore
            some that would raise it. None leaves the mask alone.
    """

    defining_options = ("bias",)
    is_tied_to_data = True
    centers: Tensor

    def __init__(
        self,
        base_kernel: Kernel,
        centers: Tensor | range,
        *,
        bias: bool = True,
        variance: str = "calibrated",
        prune_every: int | None = 5,
        active_dims: Any = None,
    ) -> None:
        super().__init__(base_kernel, active_dims=active_dims)
        require_choice(variance, "variance", ["calibrated", "textbook"])
        if not len(centers):
            raise ValueError("centers is empty. Give at least one.")
        self.bias, self.variance, self.prune_every = bias, variance, prune_every
        self.register_buffer("centers", self._checked(centers))
        self.prior = ARDPrior(len(centers) + bias, batch_shape=base_kernel.batch_shape)
        self.prior.to(self.centers.device, self.centers.dtype if self.centers.is_floating_point() else None)
        self.prior.active[..., shuffled(len(centers), self.centers.device)[MAX_INITIAL_VECTORS:]] = False
        self._latest_rows: Tensor | None = None
        self._latest_log_alpha: Tensor | None = None
        self._num_steps = 0

    @property
    def relevance_index(self) -> Tensor:
        """The centres that are active, ascending, `(r,)`."""
        index = self.prior.index
        return index[index < len(self.centers)]

    def extra_repr(self) -> str:
        return f"bias={self.bias}, variance={self.variance!r}"

    def basis(self, numbers: Tensor, train_x: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """The function from inputs `(*batch, t, d)` to the float64 columns `numbers`, `(*batch, k, t)`."""
        points = self._points(numbers, train_x)
        is_bias = (numbers == len(self.centers)).nonzero()[:, 0]
        return _Basis(partial(cross_covariance, self.base_kernel, points), is_bias)

    def design(self, x: Tensor, numbers: Tensor, max_entries: int = MAX_ENTRIES) -> Design:
        """The columns `numbers` as candidates for a solver, on the training rows `x`."""
        if (ranks := current_ranks()) is not None:
            ranks.require_same(x.device, {"the inputs": x, "the kernel": self, "the candidates": numbers})
        return Design(partial(self.basis, train_x=x), x, numbers, max_entries)

    def novelty(self, x: Tensor, noise_share: Tensor) -> Novelty | None:
        """What the predictive variance needs to know of the training rows `x`."""
        if self.variance == "textbook":
            return None
        return Novelty(self.base_kernel, x, noise_share, len(self.prior.index))

    def add_noise(self, x: Tensor, noise: Tensor, scale: Tensor) -> LinearOperator:
        batch_shape = torch.broadcast_shapes(self.batch_shape, x.shape[:-2], noise.shape[:-1], scale.shape)
        index, ranks, report = self.prior.index, current_ranks(), None
        require_small((x.shape[-2], len(index)), "The active columns' matrix", "Use fewer rows or centers.")
        if not batch_shape and self._is_time_to_prune():
            report = partial(self._prune, x.detach(), noise.detach(), scale.detach())

        def whole() -> LinearOperator:
            covariance = _ReportingOperator(self._factor(x, index, x, scale).to(noise.dtype), noise)
            covariance.report = report if ranks is None else None
            return covariance

        if ranks is None:
            return whole()
        recipe = Recipe(partial(self._sum_over, ranks, (x, noise, scale), report), whole)
        return ShardedLinearOperator(noise.new_empty(*batch_shape, x.shape[-2], 0), recipe=recipe)

    def condition(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> WeightPosterior:
        index = self.prior.index
        spread = self.prior.stddev[..., index] * scale.sqrt().unsqueeze(-1)
        variance = columns[..., 0].double().var(-1, correction=0, keepdim=True).clamp_min(TINY)
        novelty = self.novelty(x, 1 / (variance * noise.reciprocal().mean(-1, keepdim=True)))
        return regression_posterior(self.basis(index, x), spread, x, noise, columns, novelty)

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        left, right = (self._factor(x, self.prior.index) for x in (x1, x2))
        return (left @ right.mT).to(x1.dtype)

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        left, right = (self._factor(x, self.prior.index) for x in (x1, x2))
        return (left * right).sum(-1).to(x1.dtype)

    def approximate_draw(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("An RVM has no sample paths. Sample its posterior at a set of candidates instead.")

    def on_rows(self, base_kernel: Kernel, num_outputs: int) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} has one output. Fit one model for each, or give each output its own row, "
            "with an index column for an IndexKernel inside the base kernel."
        )

    @contextmanager
    def holding_plan(self) -> Iterator[None]:
        prune_every, self.prune_every = self.prune_every, None
        try:
            yield
        finally:
            self.prune_every = prune_every

    def __getitem__(self, index: Any) -> Self:
        return self._with_batch(self.base_kernel[index], lambda tensor: tensor[index])

    def expand_batch(self, *sizes: Any) -> Self:
        base_kernel = self.base_kernel.expand_batch(*sizes)
        return self._with_batch(base_kernel, lambda tensor: tensor.expand(*base_kernel.batch_shape, -1))

    def _with_batch(self, base_kernel: Kernel, rearrange: Callable[[Tensor], Tensor]) -> Self:
        if base_kernel is self.base_kernel:
            return self
        prior = ARDPrior(*self.prior.event_shape, batch_shape=base_kernel.batch_shape).to(
            self.prior.log_alpha
        )
        prior.load_state_dict({name: rearrange(value) for name, value in self.prior.state_dict().items()})
        return deepcopy(self, {id(self.base_kernel): base_kernel, id(self.prior): prior})

    def _checked(self, centers: Tensor | range) -> Tensor:
        if isinstance(centers, range):
            return torch.arange(centers.start, centers.stop, centers.step)
        points = torch.as_tensor(centers).detach().clone()
        if points.dim() > 2:
            raise ValueError(
                f"centers must have shape (c, d); got {tuple(points.shape)}. A batch shares them."
            )
        points = points.reshape(len(points), -1)
        require_finite(points, "centers")
        return select_active_dims(self, points if points.is_floating_point() else points.double())

    def _points(self, numbers: Tensor, train_x: Tensor | None) -> Tensor:
        """The centres of these columns, with a stand-in for the bias."""
        centers = self.centers[numbers.clamp_max(len(self.centers) - 1)]
        if centers.is_floating_point():
            if train_x is not None and train_x.shape[-1] != centers.shape[-1]:
                raise ValueError(
                    f"The kernel gets {train_x.shape[-1]} columns, but centers has {centers.shape[-1]}. "
                    "After a feature network, pass centers=range(len(train_x)) to use the rows' features."
                )
            return centers
        if train_x is not None:
            if self.centers.max() >= train_x.shape[-2]:
                raise ValueError(f"centers names rows beyond the {train_x.shape[-2]} training rows.")
            self._latest_rows = train_x.detach()
            return train_x[..., centers, :]
        if self._latest_rows is None:
            raise ValueError("The centers are training rows, so evaluate the marginal likelihood first.")
        return self._latest_rows[..., centers, :]

    def _factor(
        self, x: Tensor, index: Tensor, train_x: Tensor | None = None, scale: Tensor | None = None
    ) -> Tensor:
        """Phi sqrt(scale / alpha), `(*batch, n, r)`."""
        spread = self.prior.stddev[..., index]
        spread = spread if scale is None else spread * scale.double().sqrt().unsqueeze(-1)
        return self.basis(index, train_x)(x).mT * spread.unsqueeze(-2)

    def _sum_over(
        self, ranks: Ranks, data: tuple[Tensor, ...], report: Callable[[Tensor], None] | None, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`inv_gram_logdet`, with each rank evaluating the columns at its own share of the rows."""
        names = "the inputs", "the noise", "the output scale", "the targets or the mean", "the kernel"
        ranks.require_same(columns.device, dict(zip(names, (*data, columns, self), strict=True)))
        rows = ranks.share(columns.shape[-2])

        def add_up(x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
            factor = self._factor(x[..., rows, :], self.prior.index, x, scale)
            return plus_diagonal(factor, noise[..., rows]).sums(columns[..., rows, :])

        result = Sums(*ranks.sum(add_up, (*data, columns), self)).inv_gram_logdet()
        _report_targets(report, columns)
        return result

    def _is_time_to_prune(self) -> bool:
        """Count the optimiser's steps, which show as changes of the precisions between two losses."""
        log_alpha = self.prior.log_alpha
        if not (self.prune_every and self.training and torch.is_grad_enabled() and log_alpha.requires_grad):
            return False
        previous, self._latest_log_alpha = self._latest_log_alpha, log_alpha.detach().clone()
        # With every column pruned the precisions cannot change, so then each loss counts as a step.
        if previous is None or (torch.equal(previous.to(log_alpha), log_alpha) and self.prior.active.any()):
            return False
        self._num_steps += 1
        return self._num_steps % self.prune_every == 0

    @torch.no_grad()
    def _prune(self, x: Tensor, noise: Tensor, scale: Tensor, residuals: Tensor) -> None:
        index, pruned = self.prior.index, (~self.prior.active).nonzero()[:, 0]
        numbers = torch.cat(
            [index, pruned[shuffled(len(pruned), x.device, self._num_steps)[:MAX_RECONSIDERED]]]
        )
        problem = Observations(x, residuals.double(), noise.double()).problem(self.design(x, numbers))
        active = revise(problem, self.prior.variance[index] * scale)
        if active is not None:
            self.prior.keep(numbers[active.index], scale / active.variances)


class DesignKernel(RVMKernel):
    """An `RVMKernel` whose inputs are the design matrix itself: sparse Bayesian linear regression.

    Its variance is the textbook one, which already grows with the inputs.
    """

    def __init__(self, num_columns: int, *, bias: bool = True, prune_every: int | None = 5) -> None:
        # The columns are this kernel at the unit vectors, but are read off directly.
        linear = LinearKernel().requires_grad_(False)
        super().__init__(linear, range(num_columns), bias=bias, variance="textbook", prune_every=prune_every)

    def basis(self, numbers: Tensor, train_x: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        size = len(self.centers)
        columns = partial(_design_columns, size, numbers.clamp_max(size - 1))
        return _Basis(columns, (numbers == size).nonzero()[:, 0])


def shuffled(size: int, device: torch.device, seed: int = 0) -> Tensor:
    """A permutation that is the same on every run and device, and leaves global generators alone."""
    return torch.from_numpy(np.random.default_rng(seed).permutation(size)).to(device)


def _design_columns(size: int, numbers: Tensor, x: Tensor) -> Tensor:
    if x.shape[-1] != size:
        raise ValueError(f"The design has {x.shape[-1]} columns, but the kernel was built for {size}.")
    return x.mT.index_select(-2, numbers).double()


@dataclass(frozen=True)
class _Basis:
    columns: Callable[[Tensor], Tensor]
    bias_positions: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.columns(x).index_fill_(-2, self.bias_positions, 1.0)


class _ReportingOperator(FICLinearOperator):
    """Shows the kernel the targets, which GPyTorch passes only to the covariance."""

    report: Callable[[Tensor], None] | None = None

    def evaluate_kernel(self) -> Self:
        return self

    def inv_gram_logdet(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        result = super().inv_gram_logdet(columns)
        report, self.report = self.report, None
        _report_targets(report, columns)
        return result


def _report_targets(report: Callable[[Tensor], None] | None, columns: Tensor) -> None:
    if report is not None and columns.dim() == 2 and columns.shape[-1]:
        # The targets come last, after any columns of a trend.
        report(columns[:, -1].detach())

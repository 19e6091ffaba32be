"""How `fit` trains a relevance vector machine: the kernel first, and then the columns.

The evidence alone would choose a narrow kernel, a column for every row and no noise. So the kernel starts
from a model with one shared precision, and a later change must pay for the vectors that it adds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf, log
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel, PeriodicKernel
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.fitting.lbfgs import Curvature
from gpyx.fitting.optimizer import FitResult, Optimizer, is_selection
from gpyx.fitting.parameters import ParameterVector, frozen
from gpyx.fitting.starting_values import Distances, start_kernel, start_parameter
from gpyx.fitting.terms import descend, has_range
from gpyx.kernels.tree import Node
from gpyx.rvm.kernel import shuffled
from gpyx.rvm.prior import ARDPrior
from gpyx.rvm.search.evidence import ActiveSet
from gpyx.rvm.search.growth import Shortlist
from gpyx.rvm.search.problems import Observations, Problem
from gpyx.rvm.search.sequential import Search
from gpyx.rvm.search.tuning import ProfiledEvidence, shared_evidence
from gpyx.rvm.solvers import candidates, set_noise

Start = tuple[Tensor, Tensor] | None
"""Where a search begins: places in the prior, and their ratios."""

MAX_STAGES = 8
"""Each moves the kernel for the current columns, and then searches again."""
SHARED_STEPS, KERNEL_TOLERANCE = 30, 0.2
"""The steps of the kernel under one precision, and the tolerance of all its steps in nats."""
MIN_STAGE_GAIN = 0.005
"""In nats a row. A stage that gains less is the last."""
TRIAL_TOLERANCE = 0.05
"""Of the short search that scores a kernel."""
CLEAR_GAIN = 3.0
"""In nats."""
VECTOR_PRICE = 1.0
"""In nats. A column for every row gains about 0.6 nats each, so this rules that out."""
STARTING_WIDTHS = (2.0, 1.0, 0.3, 0.1, 0.03)
"""As multiples of the starting lengthscales, the widest first. Closely spaced rows get narrower ones too."""
WIDER, NARROWER = 1.5, 0.7
"""Factors on the lengthscales."""
SMALL = 600
"""Up to this many rows a search is cheap, and the evidence often has several peaks."""
SHARED_SIZE = (1500, 200)
"""The most rows and centres of the model with one precision."""
TUNING_SIZE = (4000, 2000)
"""The most rows and centres on which the kernel is learned."""
NARROWING_SIZE = (16_000, 2000)
"""The most rows and centres on which its overall width is then checked."""
STREAMED_CANDIDATES = (1024, 4096)
"""The least and the most centres of a design that is too large to store."""
CLASSIFIER_CANDIDATES = 256
"""The least, however many rows there are."""
SCREENING_ROWS = 12_000
"""Those on which the candidates of such a design are cut down to the promising ones."""
CANDIDATES_PER_VECTOR, CANDIDATES_PER_ALLOWED_VECTOR = 60, 4
"""The most that are kept: for each vector that those rows need, and for each of `max_vectors`."""

is_selection.register(ARDPrior, lambda _: True)


@dataclass(frozen=True)
class Limits:
    """As in the arguments of `RVM`."""

    max_vectors: int
    max_candidates: int | None
    max_entries: int


class _Pace(NamedTuple):
    """How the kernel is learned.

    Attributes:
        steps: Of the kernel in a stage.
        rounds: Of a short search: from nothing, and from another kernel's columns.
        stretch: The factor on a stage's move. Columns hold the kernel near the one that they were chosen for,
            so the move itself falls short.
    """

    steps: int
    rounds: tuple[int, int]
    stretch: float


THOROUGH, BRISK = _Pace(10, (12, 12), 1.0), _Pace(3, (6, 3), 2.2)
"""For as many rows as the model with one precision sees, where stages are cheap, and for more."""


@dataclass(frozen=True)
class _Trial:
    """A kernel, the columns that a search found for it, and their log posterior less the vectors' price."""

    position: np.ndarray
    problem: Problem
    active: ActiveSet
    score: float


class Recipe:
    """Fits a model in place. After any interruption it holds a kernel and precisions that belong together."""

    def __init__(
        self, model: ExactGP, observations: Observations, limits: Limits, optimizer: Optimizer
    ) -> None:
        self._model, self._kernel, self._limits = model, model.covar_module, limits
        self._observations, self._optimizer = observations, optimizer
        self._for_tuning = _with_resolvable_noise(observations)
        self._vector = ParameterVector(self._kernel.base_kernel)
        self._kept, self._price = self._vector.get(), 0.0
        self._pace = THOROUGH if len(observations.x) <= SHARED_SIZE[0] else BRISK

    def run(self, *, learn_kernel: bool) -> FitResult:
        optimizer, start = self._optimizer, None
        # A kernel that was fitted to the rows makes chance gains easier, so columns then have a price.
        self._price = VECTOR_PRICE if learn_kernel and self._vector.parameters else 0.0
        numbers = candidates(self._kernel, self._num_candidates())
        try:
            if learn_kernel and self._vector.parameters:
                start = self._learn_kernel(numbers)
                start = start if self._for_tuning is self._observations else None
        except KeyboardInterrupt:
            if not self._kernel.prior.active.any():
                # No columns have been chosen yet; a search on the smallest subset takes a moment.
                trial = self._trial(*self._subset(*SHARED_SIZE), 0.0, self._vector.get())
                self._write(trial.problem, trial.active)
            raise
        finally:
            if learn_kernel:
                self._vector.set(self._kept)
        numbers, start = self._screened(numbers, start)
        problem = self._problem(self._observations, numbers)
        search = self._search(problem, start, optimizer.tolerance)
        num_rows = len(self._observations.x)
        try:
            with torch.inference_mode():
                converged = search.run(
                    optimizer.max_steps - optimizer.num_steps,
                    lambda value: optimizer.count_step(value / num_rows),
                )
        finally:
            self._write(problem, search.active)
        return FitResult(search.active.log_evidence, converged, optimizer.num_steps)

    def _num_candidates(self) -> int | None:
        limits, num_rows = self._limits, len(self._observations.x)
        if limits.max_candidates or not self._kernel.centers.is_floating_point():
            return limits.max_candidates
        storable = limits.max_entries // num_rows - 1
        # Regression needs one pass over the rows for its Gram matrix; classification needs one each round.
        if self._observations.targets.dim() == 1:
            return max(storable, min(STREAMED_CANDIDATES[1], int(limits.max_entries**0.5)) - 1, 1)
        return max(storable, CLASSIFIER_CANDIDATES)

    @torch.no_grad()
    def _screened(self, numbers: Tensor, start: Start) -> tuple[Tensor, Start]:
        """Streaming costs the square of the candidates, so a search on some of the rows picks them."""
        limits, data = self._limits, self._observations
        least = max(limits.max_entries // len(data.x) - 1, STREAMED_CANDIDATES[0])
        if limits.max_candidates or len(numbers) <= least + 1 or not self._kernel.centers.is_floating_point():
            return numbers, start
        problem = self._problem(self._some_rows(SCREENING_ROWS), numbers)
        active = self._short_search(problem, start)
        wanted = min(CANDIDATES_PER_VECTOR * len(active), CANDIDATES_PER_ALLOWED_VECTOR * limits.max_vectors)
        others = Shortlist(problem.sums, active, max(least, wanted) - len(active)).others
        # The bias comes last, and always stays.
        kept = torch.cat([active.index, others, others.new_tensor([len(numbers) - 1])]).unique()
        return numbers[kept], _start_from(problem, active) if self._for_tuning is data else None

    def _learn_kernel(self, all_numbers: Tensor) -> Start:
        """Leave the best kernel in the model, and return its columns as a start for the last search."""
        first, *others = self._starting_kernels()
        data, numbers = self._subset(*TUNING_SIZE)
        numbers = numbers if len(numbers) < len(all_numbers) else all_numbers
        # If no kernel beat the widest, the targets may be pure noise, and the best of many candidates
        # gains the logarithm of their number by chance.
        attempt = partial(self._trial, data, numbers, VECTOR_PRICE + (0 if others else log(len(numbers))))
        kept = best = attempt(first)
        self._write(kept.problem, kept.active)
        bar, least_gain = kept.score + _clear_gain(kept), max(1.0, MIN_STAGE_GAIN * len(data.x))
        for position in others:
            best = max(best, attempt(position), key=lambda trial: trial.score)
        self._optimizer.curvature, stretch = Curvature(), self._pace.stretch
        for _ in range(MAX_STAGES):
            if not len(best.active):
                break
            self._vector.set(best.position)
            evidence = ProfiledEvidence(best.problem, partial(self._columns, data, numbers), best.active)
            if self._pace is THOROUGH:
                # Its steps are enough to learn the curvature for the new columns.
                self._optimizer.curvature = Curvature()
            self._maximize(evidence, self._pace.steps)
            move, start = self._vector.get() - best.position, _start_from(best.problem, evidence.best)
            trial = attempt(best.position + stretch * move, start)
            if stretch > 1 and trial.score < best.score + least_gain:
                trial = max(trial, attempt(best.position + move, start), key=lambda trial: trial.score)
            gain, best = trial.score - best.score, max(best, trial, key=lambda trial: trial.score)
            if best.score > bar:
                kept = best
                self._vector.set(kept.position)
                self._write(kept.problem, kept.active)
            if gain < least_gain:
                break
        if len(data.x) < len(self._observations.x):
            kept = self._narrow(kept)
        return _start_from(kept.problem, kept.active)

    def _narrow(self, kept: _Trial) -> _Trial:
        """More rows support finer detail: narrow the kernel while that pays and vectors are to spare."""
        if 2 * len(kept.active) > self._limits.max_vectors:
            return kept
        attempt = partial(self._trial, *self._subset(*NARROWING_SIZE), VECTOR_PRICE)
        kept = attempt(kept.position)
        # A narrower kernel needs about a third more vectors.
        while 1.3 * len(kept.active) < self._limits.max_vectors:
            _widen(self._kernel.base_kernel, NARROWER)
            trial = attempt(self._vector.get())
            if trial.score < kept.score + _clear_gain(kept):
                break
            kept = trial
            self._write(kept.problem, kept.active)
        return kept

    def _starting_kernels(self) -> list[np.ndarray]:
        """Climb under one precision, from the best of the given parameters and several widths."""
        base, vector = self._kernel.base_kernel, self._vector
        data, numbers = self._subset(*SHARED_SIZE)
        problem, size = self._problem(data, numbers), data.num_functions
        index = torch.arange(len(numbers) * size, device=numbers.device)[: max(SHARED_SIZE[1] + 1, 16 * size)]
        # Backwards, so that the bias is among those that are kept.
        basis = self._kernel.basis(numbers.flip(0)[index // size])

        def evidence() -> Tensor:
            return shared_evidence(problem, basis(data.x), index)

        def widened(position: np.ndarray, factor: float) -> np.ndarray:
            vector.set(position)
            _widen(base, factor)
            return vector.get()

        given = vector.get()
        start_kernel(base, self._observations.x, data.x.new_ones(()), overwrite=True)
        fresh = vector.get()
        starts = [*(widened(fresh, factor) for factor in _starting_widths(base, data.x)), given]
        values = [self._value_at(evidence, position) for position in starts]
        start = starts[int(np.argmax(values))]
        vector.set(start)
        if self._maximize(evidence, SHARED_STEPS) < values[0] + CLEAR_GAIN:
            return starts[:1]
        shared = vector.get()
        # Sums of many basis functions are smoother than one, so a sparse model wants them wider.
        kernels = [widened(shared, WIDER), shared]
        return [*kernels, widened(start, NARROWER)] if len(data.x) <= SMALL else kernels

    @torch.no_grad()
    def _trial(
        self, data: Observations, numbers: Tensor, price: float, position: np.ndarray, start: Start = None
    ) -> _Trial:
        self._vector.set(position)
        problem = self._problem(data, numbers)
        active = self._short_search(problem, start)
        problem.release()
        score = active.log_evidence + float(self._log_prior()) - price * len(active)
        return _Trial(position, problem, active, score)

    def _short_search(self, problem: Problem, start: Start) -> ActiveSet:
        search = self._search(problem, start, TRIAL_TOLERANCE)
        search.run(self._pace.rounds[start is not None], restart=False)
        return search.active

    def _columns(self, data: Observations, numbers: Tensor, index: Tensor) -> Tensor:
        return self._kernel.basis(numbers[index // data.num_functions])(data.x)

    def _subset(self, num_rows: int, num_centers: int) -> tuple[Observations, Tensor]:
        # Rows and centres are shuffled alike, so centres that are training rows are among those drawn.
        limit = min(num_centers, self._num_candidates() or num_centers)
        return self._some_rows(num_rows), candidates(self._kernel, limit)

    def _some_rows(self, count: int) -> Observations:
        x = self._observations.x
        return self._for_tuning.subset(shuffled(len(x), x.device)[:count])

    def _problem(self, data: Observations, numbers: Tensor) -> Problem:
        return data.problem(self._kernel.design(data.x, numbers, self._limits.max_entries))

    @torch.no_grad()
    def _search(self, problem: Problem, start: Start, tolerance: float) -> Search:
        active = problem.empty()
        if start is not None and len(start[0]):
            size = problem.weighting.num_functions
            kept, columns = (start[0].unsqueeze(-1) // size == problem.design.numbers).nonzero().unbind(1)
            active = problem.at(columns * size + start[0][kept] % size, start[1][kept])
            active = active if active.is_valid else problem.update(problem.empty())
        return Search(
            problem, active, tolerance=tolerance, max_vectors=self._limits.max_vectors, price=self._price
        )

    def _write(self, problem: Problem, active: ActiveSet) -> None:
        self._kernel.prior.keep(problem.numbers(active.index), active.variances.reciprocal())
        set_noise(self._model.likelihood, active.noise)
        self._kept = self._vector.get()

    def _log_prior(self) -> Tensor | float:
        priors = self._kernel.base_kernel.named_priors()
        return sum(prior.log_prob(value(owner)).sum() for _, owner, prior, value, _ in priors)

    @torch.no_grad()
    def _value_at(self, evidence: Callable[[], Tensor], position: np.ndarray) -> float:
        self._vector.set(position)
        return (evidence() + self._log_prior()).nan_to_num(nan=-np.inf).item()

    def _maximize(self, evidence: Callable[[], Tensor], max_steps: int) -> float:
        optimizer, num_rows = self._optimizer, len(self._observations.x)
        with frozen(self._kernel.prior, self._model.likelihood):
            value, _ = optimizer.maximize(
                lambda: (evidence() + self._log_prior()) / num_rows,
                tolerance=KERNEL_TOLERANCE,
                max_steps=max_steps,
            )
        return num_rows * value


@torch.no_grad()
def _starting_widths(kernel: Kernel, x: Tensor) -> list[float]:
    """Down to less than two spacings of the rows, each a third of the last."""
    nodes = filter(has_range, descend(Node.called_on(kernel, x)))
    widths, ratio = list(STARTING_WIDTHS), max((Distances.of(node).ratio for node in nodes), default=1.0)
    while widths[-1] * ratio > 1 and len(widths) < 2 * len(STARTING_WIDTHS):
        widths.append(widths[-1] / 3)
    return widths


def _with_resolvable_noise(data: Observations) -> Observations:
    """Free a fixed noise that is nearly zero, which only a kernel too narrow to generalise could match."""
    size = data.targets.square().mean().item()
    largest = data.noise_bounds[1] if data.noise is None else data.noise.max().item()
    return replace(data, noise=None, noise_bounds=(1e-8 * size, inf)) if largest < 1e-7 * size else data


def _clear_gain(holder: _Trial) -> float:
    """The nats by which another kernel must win: one with more vectors gains more by chance."""
    return CLEAR_GAIN + 2 * len(holder.active) ** 0.5


def _start_from(problem: Problem, active: ActiveSet) -> Start:
    return problem.numbers(active.index), active.ratio


def _widen(kernel: Kernel, factor: float) -> None:
    for part in kernel.modules():
        if isinstance(part, Kernel) and part.has_lengthscale and not isinstance(part, PeriodicKernel):
            start_parameter(part, "lengthscale", factor * part.lengthscale, overwrite=True)

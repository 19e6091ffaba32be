"""How `fit` trains a relevance vector machine: the kernel first, and then the columns.

The evidence alone would choose a narrow kernel, a column for every row and no noise. So the kernel starts
from a model with one shared precision, and a later change must pay for the vectors that it adds.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from gpytorch.kernels import Kernel, PeriodicKernel
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.models.fitting import FitResult, Optimizer
from gpyx.models.lbfgs import Curvature
from gpyx.models.parameters import ParameterVector
from gpyx.models.starting_values import start_kernel, start_parameter
from gpyx.rvm.evidence import ActiveSet
from gpyx.rvm.kernel import shuffled
from gpyx.rvm.problems import Observations, Problem
from gpyx.rvm.sequential import Search
from gpyx.rvm.solvers import candidates, set_noise
from gpyx.rvm.tuning import ProfiledEvidence, shared_evidence

R=dict(price=1.0,stages=8,steps=10,min=1.0,verbose=0,tol=.05)
SHARED_SIZE = (1500, 200)
"""The most rows and centres of the model with one precision."""
TUNING_SIZE = (4000, 2000)
"""The most rows and centres on which the kernel is learned."""
STREAMED_CANDIDATES = 4096


@dataclass(frozen=True)
class Limits:
    """As in the arguments of `RVM`."""

    max_vectors: int
    max_candidates: int | None
    max_entries: int


class Recipe:
    """Fits a model in place. After any interruption it holds a kernel and precisions that belong together."""

    def __init__(self, model: ExactGP, observations: Observations, limits: Limits, optimizer: Optimizer) -> None:
        self._model, self._kernel, self._limits = model, model.covar_module, limits
        self._observations, self._optimizer = observations, optimizer
        self._vector = ParameterVector(self._kernel.base_kernel)
        self._kept = self._vector.get()

    def run(self, *, learn_kernel: bool) -> FitResult:
        optimizer, start = self._optimizer, None
        numbers = candidates(self._kernel, self._num_candidates())
        try:
            if learn_kernel and self._vector.parameters:
                self._start_kernel()
                start = self._tune_kernel(numbers)
        finally:
            if learn_kernel:
                self._vector.set(self._kept)
        problem = self._problem(self._observations, numbers)
        search = self._search(problem, start, optimizer.tolerance)
        num_rows = len(self._observations.x)
        try:
            with torch.inference_mode():
                converged = search.run(
                    optimizer.max_steps - optimizer.num_steps, lambda value: optimizer.count_step(value / num_rows)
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
            return max(storable, min(STREAMED_CANDIDATES, int(limits.max_entries**0.5)) - 1, 1)
        return max(storable, 256)

    def _start_kernel(self) -> None:
        """Try the given parameters and several widths, and climb from the best under one precision."""
        base, (data, numbers) = self._kernel.base_kernel, self._subset(*SHARED_SIZE)
        problem, size = self._problem(data, numbers), data.num_functions
        index = torch.arange(len(numbers) * size, device=numbers.device)[: max(SHARED_SIZE[1] + 1, 16 * size)]
        basis = self._kernel.basis(numbers.flip(0)[index // size])

        def evidence() -> Tensor:
            return shared_evidence(problem, basis(data.x), index)

        starts = [self._vector.get()]
        start_kernel(base, self._observations.x, data.x.new_ones(()), overwrite=True)
        for factor in (2.0, 0.5, 0.3, 0.3, 0.3):
            _widen(base, factor)
            starts.append(self._vector.get())
        self._vector.set(max(starts, key=partial(self._value_at, evidence)))
        self._maximize(evidence, 30)

    def _tune_kernel(self, all_numbers: Tensor) -> tuple[Tensor, Tensor] | None:
        """Alternate between choosing columns and moving the kernel. Returns a start for the last search."""
        data, numbers = self._subset(*TUNING_SIZE)
        numbers = numbers if len(numbers) < len(all_numbers) else all_numbers
        best, start, kept = -np.inf, None, None
        for _ in range(R['stages']):
            problem = self._problem(data, numbers)
            search = self._search(problem, start, R['tol'])
            with torch.no_grad():
                search.run(30)
            active = search.active
            gain = active.log_evidence - R['price'] * len(active) - best
            if R['verbose']: print(len(active),round(active.log_evidence,1),self._kernel.base_kernel.lengthscale.detach().numpy().round(2))
            if gain > 0:
                best, kept = best + gain if kept else active.log_evidence - R['price'] * len(active), (problem.numbers(active.index), active.ratio)
                self._write(problem, active)
            if not len(active) or gain < max(R['min'], 0.003 * len(data.x)):
                break
            evidence = ProfiledEvidence(problem, partial(self._columns, data, numbers), active)
            self._maximize(evidence, R['steps'])
            start = problem.numbers(evidence.best.index), evidence.best.ratio
        return kept

    def _columns(self, data: Observations, numbers: Tensor, index: Tensor) -> Tensor:
        return self._kernel.basis(numbers[index // data.num_functions])(data.x)

    def _subset(self, num_rows: int, num_centers: int) -> tuple[Observations, Tensor]:
        # Rows and centres are shuffled alike, so centres that are training rows are among those drawn.
        rows = shuffled(len(self._observations.x), self._observations.x.device)[:num_rows]
        limit = min(num_centers, self._limits.max_candidates or num_centers)
        return self._observations.subset(rows), candidates(self._kernel, limit)

    def _problem(self, data: Observations, numbers: Tensor) -> Problem:
        return data.problem(self._kernel.design(data.x, numbers, self._limits.max_entries))

    @torch.no_grad()
    def _search(self, problem: Problem, start: tuple[Tensor, Tensor] | None, tolerance: float) -> Search:
        """A search from `start`: places in the prior, and their ratios."""
        active = problem.empty()
        if start is not None and len(start[0]):
            size = problem.weighting.num_functions
            columns = (start[0].unsqueeze(-1) // size == problem.design.numbers).int().argmax(-1)
            active = problem.at(columns * size + start[0] % size, start[1])
            active = active if active.is_valid else problem.update(problem.empty())
        return Search(problem, active, tolerance=tolerance, max_vectors=self._limits.max_vectors)

    def _write(self, problem: Problem, active: ActiveSet) -> None:
        self._kernel.prior.keep(problem.numbers(active.index), active.variances.reciprocal())
        set_noise(self._model.likelihood, active.noise)
        self._kept = self._vector.get()

    def _log_posterior(self, evidence: Callable[[], Tensor]) -> Tensor:
        priors = self._kernel.base_kernel.named_priors()
        return evidence() + sum(prior.log_prob(value(owner)).sum() for _, owner, prior, value, _ in priors)

    @torch.no_grad()
    def _value_at(self, evidence: Callable[[], Tensor], position: np.ndarray) -> float:
        self._vector.set(position)
        return self._log_posterior(evidence).nan_to_num(nan=-np.inf).item()

    def _maximize(self, evidence: Callable[[], Tensor], max_steps: int) -> None:
        optimizer, num_rows = self._optimizer, len(self._observations.x)
        optimizer.objective, optimizer.curvature = lambda: self._log_posterior(evidence) / num_rows, Curvature()
        with _frozen(self._kernel.prior, self._model.likelihood):
            optimizer.maximize(tolerance=0.2, max_steps=max_steps)


def _widen(kernel: Kernel, factor: float) -> None:
    for part in kernel.modules():
        if isinstance(part, Kernel) and part.has_lengthscale and not isinstance(part, PeriodicKernel):
            start_parameter(part, "lengthscale", factor * part.lengthscale, overwrite=True)


@contextmanager
def _frozen(*modules: torch.nn.Module) -> Iterator[None]:
    parameters = [part for module in modules for part in module.parameters() if part.requires_grad]
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)

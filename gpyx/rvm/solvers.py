"""Solvers that set the precisions and the noise of an `ExactGP` with an `RVMKernel`, in place."""

from dataclasses import dataclass

import numpy as np
import torch
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.bridge.strategy import noise_variances
from gpyx.guards.checks import checked_count, require_finite
from gpyx.rvm.kernel import RVMKernel, shuffled
from gpyx.rvm.search.design import MAX_ENTRIES
from gpyx.rvm.search.evidence import ActiveSet
from gpyx.rvm.search.problems import Observations
from gpyx.rvm.search.reestimation import reestimate
from gpyx.rvm.search.sequential import STATIONARY, Search

SETTLED_NOISE = 1e-8  # the relative change of the noise at which re-estimation has converged
BOUND_MARGIN = 1e-3  # relative; on a bound itself the raw parameter would be infinite


@dataclass(frozen=True)
class SolverResult:
    """The total log evidence, whether it is a stationary point, and the rounds or steps that it took."""

    log_likelihood: float
    converged: bool
    num_steps: int


class _Solver:
    def __init__(self, model: ExactGP) -> None:
        self.model = model

    def _read(self) -> tuple[RVMKernel, Observations, float]:
        """The kernel, what it sees of the data now, and the factor of a `ScaleKernel` around it."""
        model = self.model
        prior = model.forward(*model.train_inputs)
        covariance = prior.lazy_covariance_matrix.evaluate_kernel()
        if not isinstance(getattr(covariance, "kernel", None), RVMKernel):
            raise TypeError(f"{type(self).__name__} needs a model whose covariance is an RVMKernel.")
        residuals = (model.train_targets - prior.mean).double()
        if covariance.batch_shape or residuals.dim() != 1:
            raise ValueError(f"{type(self).__name__} takes no batches. Build a model for each, or use Adam.")
        require_finite(covariance.x1, "the inputs")
        require_finite(residuals.unsqueeze(-1), "the targets", "Drop that row.")
        if isinstance(model.likelihood, GaussianLikelihood):
            observations = Observations(
                covariance.x1.double(), residuals, None, noise_bounds(model.likelihood)
            )
        else:
            noise = noise_variances(model.likelihood, prior.mean, model.train_inputs)
            observations = Observations(covariance.x1.double(), residuals, noise.double())
        return covariance.kernel, observations, covariance.scale.item()

    def _write(self, kernel: RVMKernel, numbers: Tensor, active: ActiveSet, scale: float) -> None:
        kernel.prior.keep(numbers[active.index], scale / active.variances)
        set_noise(self.model.likelihood, active.noise)
        self.model.prediction_strategy = None


class SequentialSolver(_Solver):
    """Adds, re-estimates and deletes many columns a round (after Tipping and Faul 2003).

    The base kernel, the mean and any network stay as they are. A round costs O(c r^2), and O(n c) for each
    column that it adds.

    Args:
        max_vectors: The most columns to keep active, the bias included.
        max_candidates: Consider only a fixed random sample of this many centres.
        max_entries: The most entries of a stored design. A larger one is evaluated in blocks of rows.
    """

    def __init__(
        self,
        model: ExactGP,
        *,
        max_vectors: int = 1000,
        max_candidates: int | None = None,
        max_entries: int = MAX_ENTRIES,
    ) -> None:
        super().__init__(model)
        require_positive(max_vectors=max_vectors, max_candidates=max_candidates, max_entries=max_entries)
        self.max_vectors, self.max_candidates, self.max_entries = max_vectors, max_candidates, max_entries

    @torch.no_grad()
    def solve(self, *, tolerance: float = 0.01, max_rounds: int = 500) -> SolverResult:
        """Search from an empty model until no column has `tolerance` nats to gain."""
        kernel, observations, scale = self._read()
        numbers = candidates(kernel, self.max_candidates)
        problem = observations.problem(kernel.design(observations.x, numbers, self.max_entries))
        search = Search(problem, problem.empty(), tolerance=tolerance, max_vectors=self.max_vectors)
        try:
            converged = search.run(max_rounds)
        finally:
            self._write(kernel, numbers, search.active, scale)
        return SolverResult(search.active.log_evidence, converged, search.num_rounds)


class ReestimationSolver(_Solver):
    """The textbook updates alpha <- gamma / m^2 and 1 / beta <- |t - Phi m|^2 / (n - sum(gamma)).

    It starts from the model's precisions and only ever prunes. `step` may alternate with an optimiser's.
    """

    def step(self) -> SolverResult:
        """One update, at O(n r^2)."""
        return self.solve(max_steps=1)

    @torch.no_grad()
    def solve(self, *, max_steps: int = 10_000) -> SolverResult:
        """Update until the evidence is stationary. Each step after the first costs O(r^3)."""
        kernel, observations, scale = self._read()
        numbers = kernel.prior.index
        problem = observations.problem(kernel.design(observations.x, numbers))
        bounds = problem.targets.min_noise, problem.targets.max_noise
        noise = self.model.likelihood.noise.item() if bounds[0] < bounds[1] else bounds[0]
        problem.targets = problem.targets.with_noise(noise)
        index = torch.arange(len(numbers), device=numbers.device)
        active = problem.at(index, kernel.prior.variance[numbers] * scale / noise)
        num_steps, converged = 0, False
        try:
            while num_steps < max_steps and not converged:
                previous, active = active, reestimate(active, bounds)
                change = abs(active.noise / previous.noise - 1)
                converged = change < SETTLED_NOISE and active.is_settled(STATIONARY)
                num_steps += 1
        finally:
            self._write(kernel, numbers, active, scale)
        return SolverResult(active.log_evidence, converged, num_steps)


def candidates(kernel: RVMKernel, limit: int | None) -> Tensor:
    """The numbers of distinct centres, a fixed sample of `limit` if there are more, and then the bias."""
    size = len(kernel.centers)
    numbers = shuffled(size, kernel.centers.device)
    if kernel.centers.is_floating_point():
        _, first = np.unique(kernel.centers[numbers].cpu().numpy(), axis=0, return_index=True)
        numbers = numbers[np.sort(first)]
    return torch.cat([numbers[:limit], numbers.new_full((int(kernel.bias),), size)])


def noise_bounds(likelihood: GaussianLikelihood) -> tuple[float, float]:
    """The range of the noise variance: just inside its constraint, or one value if it is frozen."""
    if not likelihood.raw_noise.requires_grad:
        return (likelihood.noise.item(),) * 2
    constraint = likelihood.noise_covar.raw_noise_constraint
    return constraint.lower_bound.item() * (1 + BOUND_MARGIN), constraint.upper_bound.item() * (
        1 - BOUND_MARGIN
    )


def set_noise(likelihood: Likelihood, noise: float) -> None:
    """Set the noise variance, if it is one number that is being learned."""
    if isinstance(likelihood, GaussianLikelihood) and likelihood.raw_noise.requires_grad:
        likelihood.noise = likelihood.raw_noise.new_tensor(noise)


def require_positive(**limits: int | None) -> None:
    """Refuse limits below one."""
    for name, limit in limits.items():
        if limit is not None:
            checked_count(limit, name, 1)

"""`fit`, and the optimiser that the models' fitting recipes share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gpytorch import settings
from gpytorch.kernels import InducingPointKernel
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from tqdm.auto import tqdm

from gpyx.bridge.mlls import ProfiledMarginalLogLikelihood
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.fitting.lbfgs import Curvature, Point, minimize
from gpyx.fitting.parameters import ParameterVector, frozen
from gpyx.guards.checks import require_small
from gpyx.guards.notices import each_warning_once
from gpyx.observations.likelihood import LaplaceLikelihood
from gpyx.parallel.ranks import current_ranks
from gpyx.rvm.prior import ARDPrior
from gpyx.vecchia.minibatch import MinibatchMarginalLogLikelihood

MINIBATCH_SIZES = (1000, 20_000)

MAX_STANDARD_ERRORS = 200
"""The most parameters whose Hessian `fit` computes: it takes two gradients for each."""


@dataclass(frozen=True)
class FitResult:
    """The outcome of `fit`.

    Attributes:
        log_likelihood: The total over rows, in the data's units, without priors.
        converged: Whether less than the tolerance was left to gain.
        num_steps: Optimiser steps, those of the warm start included.
        standard_errors: By parameter name, in the parameter's own units, if they were asked for.
    """

    log_likelihood: float
    converged: bool
    num_steps: int
    standard_errors: dict[str, Tensor] | None = None


class Optimizer:
    """Maximises a model's objective in one or more stages, which share their curvature and step count.

    Attributes:
        objective: Returns the log posterior per row at the current parameters. By default it is the
            profiled marginal likelihood of the model's current training data; a recipe may replace it.
    """

    def __init__(self, model: ExactGP, bar: tqdm, *, tolerance: float, max_steps: int) -> None:
        self.model, self.tolerance, self.max_steps = model, tolerance, max_steps
        self.mll = ProfiledMarginalLogLikelihood(model.likelihood, model)
        self.objective: Callable[[], Tensor] = lambda: self._on_training_data(self.mll)
        self.curvature = Curvature()
        self.num_steps = 0
        self._bar = bar

    def maximize(self, *, tolerance: float | None = None, max_steps: int | None = None) -> tuple[float, bool]:
        """Move the trainable parameters uphill, and return the objective and whether it converged.

        On any exception, Ctrl-C included, the model keeps the best parameters so far.
        """
        vector = ParameterVector(self.model)
        best = self._evaluate(vector, vector.get())
        if not np.isfinite([best.value, *best.gradient]).all():
            raise ValueError("The likelihood is not finite at the starting parameters. Set others.")
        if not vector.parameters:
            return -best.value, True

        def try_position(position: np.ndarray) -> Point:
            vector.set(position)
            try:
                point = self._evaluate(vector, position)
            except NanError, NotPSDError, ValueError:
                # The start was fine, so the step is at fault: too far for the factorisation or a prior.
                return Point(position, np.inf, position)
            return (
                point if np.isfinite([point.value, *point.gradient]).all() else replace(point, value=np.inf)
            )

        def accept(point: Point) -> None:
            nonlocal best
            best = point
            self.count_step(-point.value)

        try:
            _, converged = minimize(
                try_position,
                best,
                self.curvature,
                num_rows=self.model.train_targets.shape[-1],
                tolerance=tolerance or self.tolerance,
                max_steps=max(0, min(max_steps or self.max_steps, self.max_steps - self.num_steps)),
                on_step=accept,
            )
        finally:
            vector.set(best.position)
        return -best.value, converged

    def maximize_with_refreshes(self, *, tolerance: float | None = None) -> tuple[float, bool]:
        """`maximize`, and again whenever a gpyx kernel finds that its cached structure has gone stale."""
        # The early rounds are short, since the metric changes most at first.
        for max_steps in (10, 20, 40, None, None):
            with holding_plans(self.model) as kernels:
                value, converged = self.maximize(tolerance=tolerance, max_steps=max_steps)
            is_stale = any(kernel.is_stale() for kernel in kernels)
            if (converged or not max_steps) and not is_stale:
                break
        return value, converged

    def count_step(self, objective: float) -> None:
        """Record one step, and show the objective per row on the progress bar."""
        self.num_steps += 1
        self._bar.set_postfix_str(f"objective {objective:.5f} a row", refresh=False)
        self._bar.update()

    @torch.no_grad()
    def result(self, converged: bool) -> FitResult:
        """Evaluate the likelihood at the final parameters, which also brings `beta` up to date."""
        # In eval mode a kernel's plan depends on its parameters alone, and not on the path to them.
        for kernel in _approximations(self.model):
            kernel.eval()
        return FitResult(self._on_training_data(self.mll.log_likelihood).item(), converged, self.num_steps)

    def standard_errors(self) -> dict[str, Tensor]:
        """From the observed information, by differences of the gradient; infinite where it is flat."""
        vector = ParameterVector(self.model)
        centre, step = vector.get(), 1e-4
        if len(centre) > MAX_STANDARD_ERRORS:
            raise ValueError(
                f"Standard errors are limited to {MAX_STANDARD_ERRORS} parameters; the model has "
                f"{len(centre)}. Freeze some of them, or ask for none. A fit is not lost."
            )

        def gradient_at(position: np.ndarray) -> np.ndarray:
            vector.set(position)
            return self._evaluate(vector, position).gradient

        try:
            rows = [
                gradient_at(centre + move) - gradient_at(centre - move) for move in step * np.eye(len(centre))
            ]
        finally:
            gradient_at(centre)
        information = np.reshape(rows, (len(centre),) * 2) * self.model.train_targets.shape[-1] / (2 * step)
        eigenvalues, directions = np.linalg.eigh((information + information.T) / 2)
        is_flat = eigenvalues < 1e-6
        variances = directions[:, ~is_flat] ** 2 @ (1 / eigenvalues[~is_flat])
        variances[(directions[:, is_flat] ** 2).sum(1) > 1e-3] = np.inf
        return vector.in_value_units(np.sqrt(variances))

    def _on_training_data(self, function: Callable[..., Tensor]) -> Tensor:
        inputs = self.model.train_inputs
        return function(self.model(*inputs), self.model.train_targets, *inputs).sum()

    def _evaluate(self, vector: ParameterVector, position: np.ndarray) -> Point:
        loss = -self.objective()
        return Point(position, loss.item(), vector.gradient(loss))


def fit(
    model: ExactGP,
    *,
    progress: bool | None = None,
    standard_errors: bool = False,
    tolerance: float = 0.01,
    max_steps: int = 500,
) -> FitResult:
    """Maximise the marginal likelihood, with any priors, over the parameters that require gradients.

    The work is done in float64, and the model is left in eval mode in its own dtype. After Ctrl-C the
    model holds the best parameters so far, and `KeyboardInterrupt` is raised as usual.

    Args:
        model: A ready-made model, or any `ExactGP`. Without a gpyx kernel it is factored densely.
        progress: Whether to show a progress bar. By default it appears on a terminal after two seconds.
        standard_errors: Whether to compute them, which takes two more gradients for each parameter.
        tolerance: Stop when less than this many nats, in total, are left to gain.
        max_steps: Give up after this many steps.
    """
    bar = tqdm(
        desc="fit",
        unit=" steps",
        delay=0 if progress else 2,
        disable=None if progress is None else not progress,
    )
    with bar, _differentiating(model):
        optimizer = Optimizer(model, bar, tolerance=tolerance, max_steps=max_steps)
        if hasattr(model, "fit_with"):
            result = model.fit_with(optimizer)
        else:
            _centre_constant_mean(model)
            _warm_start_on_minibatches(optimizer)
            result = optimizer.result(optimizer.maximize_with_refreshes()[1])
    return replace(result, standard_errors=find_standard_errors(model)) if standard_errors else result


@torch.no_grad()
def _centre_constant_mean(model: ExactGP) -> None:
    """From zero, the output scale would take up a large offset of the targets, and leave a plateau."""
    mean = getattr(model, "mean_module", None)
    if isinstance(mean, ConstantMean) and not isinstance(model.likelihood, LaplaceLikelihood):
        raw, centre = mean.raw_constant, model.train_targets.mean(-1)
        is_untouched = (
            raw.requires_grad
            and not raw.any()
            and not any(mean.named_priors())
            and not any(mean.constraints())
        )
        if is_untouched and centre.isfinite().all():
            raw.copy_(centre if centre.shape == raw.shape else centre.mean())


def _warm_start_on_minibatches(optimizer: Optimizer) -> None:
    """Climb on fixed samples of a Vecchia likelihood's terms. They keep the neighbours that all rows give."""
    model = optimizer.model
    kernels, n = _approximations(model), model.train_targets.shape[-1]
    if [getattr(kernel, "variant", None) for kernel in kernels] != [
        "response"
    ] or current_ranks() is not None:
        return
    # A sample must be too large for the parameters, a network's included, to overfit it.
    sizes = [size for size in MINIBATCH_SIZES if 20 * len(ParameterVector(model).get()) <= size <= n / 20]
    if not sizes or isinstance(model.likelihood, LaplaceLikelihood):
        return
    mll = MinibatchMarginalLogLikelihood(model.likelihood, model, refresh_every=None)
    whole, shuffled = optimizer.objective, np.random.default_rng(0).permutation(n)
    for size in sizes:
        rows = torch.from_numpy(np.sort(shuffled[:size]))
        optimizer.objective = lambda rows=rows: mll(rows).sum()  # type: ignore[misc]
        optimizer.maximize(tolerance=0.5 * n / size, max_steps=30)
    optimizer.objective = whole


def find_standard_errors(model: ExactGP) -> dict[str, Tensor]:
    """Those of the trainable parameters at their current values. An RVM's precisions count as known."""
    priors = [module for module in model.modules() if isinstance(module, ARDPrior)]
    with _differentiating(model), frozen(*priors):
        for kernel in _approximations(model):
            kernel.eval()
        with holding_plans(model):
            return Optimizer(model, tqdm(disable=True), tolerance=0, max_steps=0).standard_errors()


@contextmanager
def _differentiating(model: ExactGP) -> Iterator[None]:
    """The conditions under which the likelihood and its gradient are exact enough for an optimiser."""
    with (
        _exact_log_determinants(model),
        _training_in_float64(model),
        torch.enable_grad(),
        each_warning_once(),
    ):
        yield


@contextmanager
def _training_in_float64(model: ExactGP) -> Iterator[None]:
    dtype = next(
        part.dtype for part in (*model.train_inputs, *model.parameters()) if part.is_floating_point()
    )
    try:
        model.double().train()
        yield
    finally:
        model.to(dtype).eval()


def _exact_log_determinants(model: ExactGP) -> AbstractContextManager[Any]:
    """A line search cannot work with the random ones that GPyTorch uses for larger matrices."""
    if _approximations(model):
        return nullcontext()
    n = model.train_targets.shape[-1]
    if not any(isinstance(part, InducingPointKernel) for part in model.modules()):
        require_small((n, n), "Fitting an exact GP", "Wrap its kernel in a VecchiaKernel or a FICKernel.")
    return settings.max_cholesky_size(model.train_targets.numel())


@contextmanager
def holding_plans(model: ExactGP) -> Iterator[list[ApproximationKernel]]:
    """A line search needs a smooth objective, so neighbours must not change under it."""
    kernels = _approximations(model)
    with ExitStack() as stack:
        for kernel in kernels:
            stack.enter_context(kernel.holding_plan())
        yield kernels


def _approximations(model: ExactGP) -> list[ApproximationKernel]:
    return [module for module in model.modules() if isinstance(module, ApproximationKernel)]

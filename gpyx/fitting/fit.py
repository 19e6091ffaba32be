"""`fit`, and the optimiser that the models' fitting recipes share."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch
from gpytorch import settings
from gpytorch.kernels import InducingPointKernel, Kernel
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from gpyx.bridge.mlls import ProfiledMarginalLogLikelihood
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.fitting.lbfgs import Curvature, Point, minimize
from gpyx.fitting.parameters import ParameterVector, frozen
from gpyx.guards.checks import NumericalError, require_small
from gpyx.guards.notices import each_warning_once

type Objective = Callable[[], Tensor]
"""Returns what a stage maximises, in nats a row, at the current parameters. A batch is summed."""

WARM_START_TOLERANCE = 0.5
"""In nats. A subset must not chase a variance towards zero, from where more rows could not pull it back."""

ROUND_STEPS = (10, 20, 40, None, None)
"""The most steps between checks of a kernel's plan: few at first, when the metric changes most."""

MAX_STANDARD_ERRORS = 200
"""The most parameters whose Hessian `fit` computes: it takes two gradients for each."""

FLAT_CURVATURE, FLAT_SHARE = 1e-6, 1e-3
"""A parameter is not determined if more than this share of it lies in directions of less curvature."""


@dataclass(frozen=True)
class FitResult:
    """The outcome of `fit`.

    Attributes:
        log_likelihood: The total over rows, in the data's units, without priors.
        converged: Whether the optimiser expected less than the tolerance from further steps.
        num_steps: Optimiser steps, those of the warm start included.
        standard_errors: By parameter name, in the parameter's own units, if they were asked for.
    """

    log_likelihood: float
    converged: bool
    num_steps: int
    standard_errors: dict[str, Tensor] | None = None


class Optimizer:
    """Runs the stages of a recipe, which share their curvature and step count."""

    def __init__(
        self, model: ExactGP, bar: tqdm | None = None, *, tolerance: float = 0.01, max_steps: int = 500
    ) -> None:
        self.model, self.tolerance, self.max_steps = model, tolerance, max_steps
        self.mll = ProfiledMarginalLogLikelihood(model.likelihood, model)
        self.curvature = Curvature()
        self.num_steps = 0
        self._bar = bar

    def log_posterior(self) -> Tensor:
        """The default objective: the profiled marginal likelihood of the current rows, with any priors."""
        return self._on_training_data(self.mll)

    def maximize(
        self,
        objective: Objective | None = None,
        *,
        tolerance: float | None = None,
        max_steps: int | None = None,
    ) -> tuple[float, bool]:
        """Move the trainable parameters uphill, and return the objective and whether it converged.

        On any exception, Ctrl-C included, the model keeps the best parameters so far.
        """
        vector, objective = ParameterVector(self.model), objective or self.log_posterior
        best = evaluate(vector, objective, vector.get())
        if best.value == np.inf:
            raise ValueError("The likelihood is not finite at the starting parameters. Set others.")
        if not vector.parameters:
            return -best.value, True

        def accept(point: Point) -> None:
            nonlocal best
            best = point
            self.count_step(-point.value)

        try:
            _, converged = minimize(
                partial(try_step, vector, objective),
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

    def maximize_with_refreshes(
        self, objective: Objective | None = None, *, tolerance: float | None = None
    ) -> tuple[float, bool]:
        """`maximize`, and again whenever a gpyx kernel finds that its cached structure has gone stale."""
        for max_steps in ROUND_STEPS:
            with holding_plans(self.model) as kernels:
                value, converged = self.maximize(objective, tolerance=tolerance, max_steps=max_steps)
            is_stale = any(kernel.is_stale() for kernel in kernels)
            if (converged or not max_steps) and not is_stale:
                break
        return value, converged

    def count_step(self, objective: float) -> None:
        """Record one step, and show the objective per row on the progress bar."""
        self.num_steps += 1
        if self._bar is not None:
            self._bar.set_postfix_str(f"objective {objective:.5f} a row", refresh=False)
            self._bar.update()

    @torch.no_grad()
    def result(self, converged: bool) -> FitResult:
        """Evaluate the likelihood at the final parameters, which also brings `beta` up to date."""
        # In eval mode a kernel's plan depends on its parameters alone, and not on the path to them.
        for kernel in _approximations(self.model):
            kernel.eval()
        return FitResult(self._on_training_data(self.mll.log_likelihood).item(), converged, self.num_steps)

    def _on_training_data(self, function: Callable[..., Tensor]) -> Tensor:
        inputs = self.model.train_inputs
        return function(self.model(*inputs), self.model.train_targets, *inputs).sum()


def evaluate(vector: ParameterVector, objective: Objective, position: np.ndarray) -> Point:
    """Move to `position`, and return the loss there: infinite if it or its gradient is not finite."""
    vector.set(position)
    loss = -objective().sum()
    value, gradient = loss.item(), vector.gradient(loss)
    return Point(position, value if np.isfinite([value, *gradient]).all() else np.inf, gradient)


def try_step(vector: ParameterVector, objective: Objective, position: np.ndarray) -> Point:
    """`evaluate`, where the loss is also infinite if the step went too far for a factorisation or a prior.

    Any other error, such as a refusal or a bug in a kernel, is raised.
    """
    try:
        if (point := evaluate(vector, objective, position)).value < np.inf:
            return point
    except NanError, NotPSDError, NumericalError, torch.linalg.LinAlgError:
        pass
    except ValueError:
        if _priors_allow(vector.model):
            raise
    return Point(position, np.inf, np.zeros_like(position))


def _priors_allow(model: ExactGP) -> bool:
    """Torch's distributions refuse a value outside their support with a plain `ValueError`."""
    values = [(prior, closure(module)) for _, module, prior, closure, _ in model.named_priors()]
    try:
        for prior, value in values:
            prior.log_prob(value)
    except ValueError:
        return False
    return True


def hessian(function: Callable[[np.ndarray], Point], centre: np.ndarray, step: float = 1e-4) -> np.ndarray:
    """Of a loss, by central differences of its gradient. Cost: two evaluations for each coordinate."""
    moves = step * np.eye(len(centre))
    rows = [function(centre + move).gradient - function(centre - move).gradient for move in moves]
    slopes = np.reshape(rows, moves.shape) / (2 * step)
    return (slopes + slopes.T) / 2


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
    model holds the best parameters so far, and `KeyboardInterrupt` is raised as usual. A fit that does not
    converge gives scikit-learn's `ConvergenceWarning`.

    Args:
        model: A ready-made model, or any `ExactGP`. Without a gpyx kernel it is factored densely.
        progress: Whether to show a progress bar. By default it appears on a terminal after two seconds.
        standard_errors: Whether to compute them, which takes two more gradients for each parameter.
        tolerance: Stop when the optimiser expects to gain less than this many nats, in total. On a
            ridge, several times more may be left.
        max_steps: Give up after this many steps.
    """
    with each_warning_once():
        with progress_bar(progress, desc="fit", unit=" steps") as bar, _differentiating(model):
            optimizer = Optimizer(model, bar, tolerance=tolerance, max_steps=max_steps)
            if hasattr(model, "fit_with"):
                result = model.fit_with(optimizer)
            else:
                _centre_constant_mean(model)
                kernels = _approximations(model)
                result = fit_stock_model(kernels[0] if len(kernels) == 1 else None, optimizer)
        if standard_errors:
            result = replace(result, standard_errors=find_standard_errors(model))
    if not result.converged:
        from sklearn.exceptions import ConvergenceWarning

        advice = "Fit again, or raise max_steps." if result.num_steps >= max_steps else "Try another start."
        message = f"The fit stopped after {result.num_steps} steps without converging. {advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result


@singledispatch
def fit_stock_model(kernel: Kernel | None, optimizer: Optimizer) -> FitResult:
    """The recipe for a user's own `ExactGP`. A method may register a better one for its kernel."""
    return optimizer.result(optimizer.maximize_with_refreshes()[1])


def progress_bar(progress: bool | None, **options: Any) -> tqdm:
    """With None, it appears on a terminal after two seconds."""
    return tqdm(delay=0 if progress else 2, disable=None if progress is None else not progress, **options)


@torch.no_grad()
def _centre_constant_mean(model: ExactGP) -> None:
    """From zero, the output scale would take up a large offset of the targets, and leave a plateau."""
    mean = getattr(model, "mean_module", None)
    # A likelihood with a family has a link, so the mean is not on the targets' scale.
    if isinstance(mean, ConstantMean) and not hasattr(model.likelihood, "family"):
        raw, centre = mean.raw_constant, model.train_targets.mean(-1)
        is_untouched = (
            raw.requires_grad
            and not raw.any()
            and not any(mean.named_priors())
            and not any(mean.constraints())
        )
        if is_untouched and centre.isfinite().all():
            raw.copy_(centre if centre.shape == raw.shape else centre.mean())


@singledispatch
def is_selection(module: Module) -> bool:
    """Whether its parameters choose among basis functions, and so count as known in errors and draws."""
    return False


def find_standard_errors(model: ExactGP) -> dict[str, Tensor]:
    """Those of the trainable parameters, from the observed information; infinite where it is flat."""
    with (
        _differentiating(model),
        frozen(*filter(is_selection, model.modules())),
        holding_plans(model) as kernels,
    ):
        vector = ParameterVector(model)
        centre, loss_at = vector.get(), partial(evaluate, vector, Optimizer(model).log_posterior)
        if len(centre) > MAX_STANDARD_ERRORS:
            raise ValueError(
                f"Standard errors are limited to {MAX_STANDARD_ERRORS} parameters; the model has "
                f"{len(centre)}. Freeze some of them, or ask for none. A fit is not lost."
            )
        for kernel in kernels:
            kernel.eval()
        try:
            information = model.train_targets.shape[-1] * hessian(loss_at, centre)
        finally:
            # This also solves for `beta` again.
            loss_at(centre)
        curvatures, directions = np.linalg.eigh(information)
        is_flat = curvatures < FLAT_CURVATURE
        variances = directions[:, ~is_flat] ** 2 @ (1 / curvatures[~is_flat])
        variances[(directions[:, is_flat] ** 2).sum(1) > FLAT_SHARE] = np.inf
        return vector.in_value_units(np.sqrt(variances))


@contextmanager
def _differentiating(model: ExactGP) -> Iterator[None]:
    """The conditions under which the likelihood and its gradient are exact enough for an optimiser."""
    dtype = next(
        part.dtype for part in (*model.train_inputs, *model.parameters()) if part.is_floating_point()
    )
    with _exact_log_determinants(model), torch.enable_grad():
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

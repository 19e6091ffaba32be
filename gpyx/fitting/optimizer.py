"""The optimiser that the stages of every fitting recipe share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, singledispatch

import numpy as np
import torch
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from gpyx.bridge.mlls import ProfiledMarginalLogLikelihood
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.fitting.lbfgs import Curvature, Point, minimize
from gpyx.fitting.overall_scale import OverallScale
from gpyx.fitting.parameters import ParameterVector
from gpyx.guards.checks import NumericalError

type Objective = Callable[[], Tensor]
"""Returns what a stage maximises, in nats a row, at the current parameters. A batch is summed."""

WARM_START_TOLERANCE = 0.5
"""In nats. A subset must not chase a variance towards zero, from where more rows could not pull it back."""

ROUND_STEPS = (10, 20, 40, None, None)
"""The most steps between checks of a kernel's plan: few at first, when the metric changes most."""

WARM_ROUNDS = (10, 30)
"""Likewise for a climb that need not finish."""

MAX_MEASURED_PARAMETERS = 200
"""With more, a Hessian by differences costs more steps than it saves."""

MAX_SLACK = 100.0
"""The most by which an inexact likelihood widens the tolerance: to one nat, by default."""


@dataclass(frozen=True)
class FitResult:
    """The outcome of `fit`.

    Attributes:
        log_likelihood: The total over rows, in the data's units, without priors.
        converged: Whether the optimiser expected less than the tolerance from further steps.
        num_steps: Optimiser steps, those of the warm start included.
        standard_errors: By parameter name, in the parameter's own units, if they were asked for.
        aic: Akaike's information criterion; lower is better. Compare restricted fits only under one trend.
        bic: The Bayesian one.
        approximation_error: As the function of that name gives it, for a `VecchiaKernel` in one process.
    """

    log_likelihood: float
    converged: bool
    num_steps: int
    standard_errors: dict[str, Tensor] | None = None
    aic: float = np.nan
    bic: float = np.nan
    approximation_error: float | None = None


class Optimizer:
    """Runs the stages of a recipe, which share their curvature and step count."""

    def __init__(
        self,
        model: ExactGP,
        bar: tqdm | None = None,
        *,
        tolerance: float = 0.01,
        max_steps: int = 500,
        restricted: bool = False,
    ) -> None:
        self.model, self.tolerance, self.max_steps = model, tolerance, max_steps
        self.mll = ProfiledMarginalLogLikelihood(model.likelihood, model, restricted=restricted)
        self.curvature = Curvature()
        self.num_steps = self._num_sampled = 0
        self._bar = bar
        self._scale: OverallScale | None = None

    @property
    def num_rows(self) -> int:
        """Those that the objective averages over."""
        return self._num_sampled or self.model.train_targets.shape[-1]

    @contextmanager
    def weighing(self, num_rows: int) -> Iterator[None]:
        """For an objective that samples this many of the model's rows: nats are counted on those alone."""
        self._num_sampled = num_rows
        try:
            yield
        finally:
            self._num_sampled = 0

    def slackened(self, error: float) -> float:
        """The tolerance for dear steps on a likelihood that is `error` nats a row from the exact GP's."""
        return self.tolerance * min(max(self.num_rows * error, 1.0), MAX_SLACK)

    def log_posterior(self) -> Tensor:
        """The default objective: the profiled marginal likelihood of the current rows, with any priors."""
        model = self.model
        value = self._on_training_data(self.mll) if self._scale is None else self._scale.log_likelihood()
        if hasattr(model, "observations"):
            value = value - model.observations.penalty(model.covar_module, *model.train_inputs)
        return value

    @torch.no_grad()
    def probe(self, objective: Objective | None = None) -> float:
        """The objective alone, or minus infinity where it is not defined. Sets the best overall scale."""
        vector = ParameterVector(self.model)
        with self._profiling(vector) as (loss_at, move_to):
            point = loss_at(try_step, objective, vector.get())
            move_to(point)
        return -point.value

    def measure_curvature(self, objective: Objective | None = None, num_rows: int = 0) -> None:
        """Replace the remembered curvature by the Hessian here, for a climb on these or on `num_rows` rows.

        Cost: a gradient for each parameter. A model with a network has too many, and is left as it is.
        """
        vector = ParameterVector(self.model)
        if not 0 < len(centre := vector.get()) <= MAX_MEASURED_PARAMETERS:
            return
        with self._profiling(vector) as (loss_at, _), holding_plans(self.model):
            try:
                matrix = hessian(partial(loss_at, try_step, objective), centre, is_central=False)
            finally:
                vector.set(centre)
        self.curvature = Curvature.of(matrix, num_rows or self.num_rows)

    @contextmanager
    def _profiling(self, vector: ParameterVector) -> Iterator[tuple[Callable[..., Point], Callable]]:
        """Gives a loss in which `log_posterior` takes the best overall scale, and a way to move there."""
        # The weights of an RVM have variances of their own.
        scale = (
            None
            if any(map(is_selection, self.model.modules()))
            else OverallScale.of(self.model, is_restricted=self.mll.restricted)
        )
        factors: dict[bytes, float] = {}

        def loss_at(evaluator: Callable[..., Point], objective: Objective | None, at: np.ndarray) -> Point:
            point = evaluator(vector, objective or self.log_posterior, at)
            if scale is not None and point.value < np.inf:
                factors[at.tobytes()] = scale.factor
            return point

        def move_to(point: Point) -> None:
            vector.set(point.position)
            if scale is not None:
                scale.multiply(factors.get(point.position.tobytes(), 1.0))

        self._scale = scale
        try:
            yield loss_at, move_to
        finally:
            self._scale = None

    def maximize(
        self,
        objective: Objective | None = None,
        *,
        tolerance: float | None = None,
        max_steps: int | None = None,
        rival: float = -np.inf,
    ) -> tuple[float, bool]:
        """Move the trainable parameters uphill, and return the objective and whether it converged.

        It gives up once it is clearly not going to reach the objective `rival`. On any exception, Ctrl-C
        included, the model keeps the best parameters so far.
        """
        vector = ParameterVector(self.model)
        with self._profiling(vector) as (loss_at, move_to):
            best = loss_at(evaluate, objective, vector.get())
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
                    partial(loss_at, try_step, objective),
                    best,
                    self.curvature,
                    num_rows=self.num_rows,
                    tolerance=tolerance or self.tolerance,
                    max_steps=max(0, min(max_steps or self.max_steps, self.max_steps - self.num_steps)),
                    on_step=accept,
                    rival=-rival,
                )
            finally:
                move_to(best)
        return -best.value, converged

    def maximize_with_refreshes(
        self,
        objective: Objective | None = None,
        *,
        tolerance: float | None = None,
        rounds: tuple[int | None, ...] = ROUND_STEPS,
        rival: float = -np.inf,
    ) -> tuple[float, bool]:
        """`maximize`, and again whenever a gpyx kernel finds that its cached structure has gone stale."""
        for max_steps in rounds:
            before = self.num_steps
            with holding_plans(self.model) as kernels:
                value, converged = self.maximize(
                    objective, tolerance=tolerance, max_steps=max_steps, rival=rival
                )
            was_cut_short = not converged and self.num_steps - before == max_steps
            if not (was_cut_short or any(kernel.is_stale() for kernel in kernels)):
                break
        return value, converged

    def approach(self, objective: Objective | None = None) -> float:
        """A loose climb from a warm start, for a stage that another follows."""
        return self.maximize_with_refreshes(objective, tolerance=WARM_START_TOLERANCE, rounds=WARM_ROUNDS)[0]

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
        for kernel in approximations(self.model):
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


def hessian(
    function: Callable[[np.ndarray], Point],
    centre: np.ndarray,
    step: float = 1e-4,
    *,
    is_central: bool = True,
) -> np.ndarray:
    """Of a loss, by differences of its gradient. Cost: an evaluation for each coordinate; two if central."""
    moves = step * np.eye(len(centre))
    ahead = [function(centre + move).gradient for move in moves]
    behind = [function(centre - move).gradient for move in moves] if is_central else function(centre).gradient
    slopes = np.subtract(ahead, behind).reshape(moves.shape) / (2 * step if is_central else step)
    return (slopes + slopes.T) / 2


@singledispatch
def is_selection(module: Module) -> bool:
    """Whether its parameters choose among basis functions, and so count as known in errors and draws."""
    return False


@contextmanager
def holding_plans(model: ExactGP) -> Iterator[list[ApproximationKernel]]:
    """A line search needs a smooth objective, so neighbours must not change under it."""
    kernels = approximations(model)
    with ExitStack() as stack:
        for kernel in kernels:
            stack.enter_context(kernel.holding_plan())
        yield kernels


def approximations(model: ExactGP) -> list[ApproximationKernel]:
    return [module for module in model.modules() if isinstance(module, ApproximationKernel)]

"""How `fit` trains a FIC model: it chooses inducing points and estimates parameters in turn."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization

from gpyx.fic.active_set import GREEDY_RULES
from gpyx.fic.greedy import MAX_GAP_COLUMNS
from gpyx.fic.held_out import held_out_score
from gpyx.fic.kernel import FICKernel
from gpyx.fic.process import NEGLIGIBLE_COST
from gpyx.fitting.lbfgs import Curvature
from gpyx.fitting.optimizer import WARM_START_TOLERANCE, FitResult, Optimizer
from gpyx.fitting.parameters import ParameterVector
from gpyx.fitting.restarts import Landscape, climb_to_end
from gpyx.fitting.starting_values import column_spreads, start_model
from gpyx.fitting.warm_start import SUBSET_SIZES, random_rows, subset_sizes, warm_start
from gpyx.kernels.tree import select_active_dims

STARTING_POINTS = 200
"""The most with which starts compete on a subset of the rows."""
MAX_SELECTIONS = 2
"""The most times that `fit` chooses the active set anew."""
MIN_GAIN_PER_POINT = 1 / 3
"""In nats. A rule that reads the targets can gain nearly this much from pure noise."""
MAX_LEARNING_STEPS = 100
"""For the inducing points, whose last thousands of steps gain little."""
ROUGH_STEPS = 10
"""After each choice of points."""
ROUGH_ROWS = 8, 24
"""For each point: the rows of the estimate before the first choice, and of those after."""


def fit_ready_model(optimizer: Optimizer, rule: str | None) -> FitResult:
    """Fit a `FICGP` whose points follow `rule`, or were given if that is None."""
    model = optimizer.model
    _start_cheaply(optimizer, choice_rows=SUBSET_SIZES[0])
    if rule in GREEDY_RULES:
        model.select_points(rule)
    if rule == "auto":
        _try_likelihood_rule(optimizer)
    elif rule not in (None, "random"):
        _alternate(optimizer, rule, _estimate_roughly(optimizer, ROUGH_ROWS[0]))
    elif subset_sizes(model):
        _estimate_roughly(optimizer)
    if model.learn_inducing_points:
        _learn_points(optimizer)
    tolerance = optimizer.slackened(_unexplained_cost(model)) if subset_sizes(model) else None
    return optimizer.result(climb_to_end(optimizer, tolerance=tolerance))


def _inputs(model: ExactGP) -> Tensor:
    return select_active_dims(model.covar_module, *model.train_inputs)


@torch.no_grad()
def _unexplained_cost(model: ExactGP) -> float:
    return model.covar_module.process().unexplained_cost(_inputs(model), model.working_data()[1])


@torch.no_grad()
def _held_out_score(model: ExactGP) -> float:
    residuals, noise = model.working_data()
    return held_out_score(model.covar_module.process(), _inputs(model), noise, residuals)


def _start_cheaply(optimizer: Optimizer, choice_rows: int = 0) -> None:
    """Let starts and kernels compete on the first subset, if there is one, with points in proportion."""
    model = optimizer.model
    points, sizes = model.inducing_points, subset_sizes(model)[:1]
    try:
        if sizes:
            model.inducing_points = points[:: 1 + (len(points) - 1) // STARTING_POINTS]
        warm_start(optimizer, sizes, choice_rows=choice_rows)
    finally:
        model.inducing_points = points


def _try_likelihood_rule(optimizer: Optimizer) -> None:
    """Keep the k-means points unless that rule gains more among the data than it loses in gaps."""
    model, afresh = optimizer.model, bool(Landscape(optimizer).retreats())
    value = _estimate_roughly(optimizer, ROUGH_ROWS[0])
    if _inputs(model).shape[-1] > MAX_GAP_COLUMNS:
        # Every new row is as good as in a gap. After the rule has dropped its surplus, a repeat gains little.
        _alternate(optimizer, "likelihood", value, afresh=afresh, rounds=1)
        return
    before = _State.of(optimizer)
    if gain := _alternate(optimizer, "likelihood", value, afresh=afresh) - value:
        after, merit = _State.of(optimizer), gain + _held_out_score(model)
        before.restore(optimizer)
        if merit > _held_out_score(model):
            after.restore(optimizer)
        else:
            _estimate_roughly(optimizer)


class _State(NamedTuple):
    points: Tensor
    position: np.ndarray
    curvature: Curvature

    @classmethod
    def of(cls, optimizer: Optimizer) -> _State:
        model = optimizer.model
        return cls(model.inducing_points, ParameterVector(model).get(), deepcopy(optimizer.curvature))

    def restore(self, optimizer: Optimizer) -> None:
        optimizer.model.inducing_points, optimizer.curvature = self.points, self.curvature
        ParameterVector(optimizer.model).set(self.position)


def _alternate(
    optimizer: Optimizer, rule: str, value: float, *, afresh: bool = False, rounds: int = MAX_SELECTIONS
) -> float:
    """Choose new points and estimate with them while the objective, now `value`, clearly gains. Returns it.

    With `afresh`, the first round begins again from the starting values: estimates made with poor points
    tend to switch off inputs that better points could use.
    """
    model = optimizer.model
    chance_gain = MIN_GAIN_PER_POINT * len(model.inducing_points) if rule == "likelihood" else 0
    margin = max(NEGLIGIBLE_COST, chance_gain / optimizer.num_rows)
    for _ in range(rounds):
        if _unexplained_cost(model) <= NEGLIGIBLE_COST:
            break
        state, is_better = _State.of(optimizer), False
        try:
            if afresh:
                start_model(model)
            model.select_points(rule)
            if afresh:
                _start_cheaply(optimizer)
                afresh = False
            is_better = (trial := _estimate_roughly(optimizer)) > value + margin
        finally:
            if not is_better:
                state.restore(optimizer)
        if not is_better:
            break
        value = trial
    return value


def _estimate_roughly(optimizer: Optimizer, rows_per_point: int = ROUGH_ROWS[1]) -> float:
    """Take a few steps on some of the rows, and return the objective on all."""
    model, n = optimizer.model, optimizer.num_rows
    size = (
        max(SUBSET_SIZES[0], min(rows_per_point * len(model.inducing_points), n // 3))
        if subset_sizes(model)
        else n
    )
    # The rules look at the first of these rows, which would flatter their points.
    with model.on_rows(random_rows(model, n)[-size:]):
        optimizer.maximize(tolerance=WARM_START_TOLERANCE, max_steps=ROUGH_STEPS)
    with torch.no_grad():
        return optimizer.log_posterior().item()


def _learn_points(optimizer: Optimizer) -> None:
    """Move the points under the variational bound, since under FIC the noise would collapse."""
    model = optimizer.model
    fixed, curvature = model.covar_module, optimizer.curvature
    moving = FICKernel(
        fixed.base_kernel, fixed.inducing_points, learn_inducing_points=True, approximation="variational"
    )
    # Set only now, since the points already lack the other columns.
    moving.active_dims = fixed.active_dims
    register_parametrization(moving, "inducing_points", _InSpreads(_inputs(model)))
    try:
        model.covar_module, optimizer.curvature = moving, Curvature()
        optimizer.maximize(max_steps=MAX_LEARNING_STEPS)
    finally:
        model.covar_module, optimizer.curvature = fixed, curvature
        model.inducing_points = moving.inducing_points


class _InSpreads(torch.nn.Module):
    """Gives the optimiser coordinates that do not depend on the data's units."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.origin, self.unit = x.mean(0), column_spreads(x)

    def forward(self, coordinates: Tensor) -> Tensor:
        return self.origin + self.unit * coordinates

    def right_inverse(self, points: Tensor) -> Tensor:
        return (points - self.origin) / self.unit

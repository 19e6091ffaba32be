"""How `fit` trains a Vecchia GP: on subsets or minibatches first, and then on all the rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.fitting.approximation import approximation_error
from gpyx.fitting.fit import fit_stock_model
from gpyx.fitting.optimizer import WARM_START_TOLERANCE, FitResult, Optimizer, holding_plans
from gpyx.fitting.parameters import ParameterVector
from gpyx.fitting.restarts import climb_from_best_start, climb_to_end, leave_plateaus
from gpyx.fitting.warm_start import random_rows, subset_sizes, warm_start
from gpyx.kernels.tree import metric_coordinates, select_active_dims
from gpyx.parallel.ranks import current_ranks
from gpyx.vecchia.kernel import VecchiaKernel
from gpyx.vecchia.minibatch import MinibatchMarginalLogLikelihood

MINIBATCH_SIZES = (1000, 20_000)
MINIBATCH_MARGIN = 20
"""A minibatch needs this many rows a parameter against overfitting, and the data this many times more."""
MINIBATCH_STEPS = 30

CHOICE_ROWS = 5000
"""Those on which a default kernel is chosen. The first subset is too small to show a second scale."""

MAX_DEAR_ROUNDS = 3

NUM_PATCHES = 32
SCATTERED_SHARE = 0.2
"""Of a subset's rows. The others lie in patches."""


def fit_ready_model(
    optimizer: Optimizer, sizes: list[int], choose_rows: Callable[[ExactGP, int], Tensor]
) -> FitResult:
    """Fit subsets of these sizes, and then all the rows."""
    model, kernel = optimizer.model, optimizer.model.covar_module
    sizes = [] if kernel.plans.rule.is_tied_to_rows else sizes
    choice_rows = (
        max(CHOICE_ROWS, 0 if sizes else optimizer.num_rows) if model.observations.is_gaussian else 0
    )
    variant = kernel.variant
    try:
        # SGV has nearly the latent variant's optimum, at a small part of its cost.
        kernel.variant = "sgv" if variant == "latent" and sizes else variant
        with kernel.roughly():
            # The nearest rows flatter a vast smooth term, which acts on them as a local regression.
            judging = partial(kernel.roughly, is_rough=False) if kernel.plans.rule.is_adaptive else None
            warm_start(optimizer, sizes, choose_rows, choice_rows=choice_rows, judging=judging)
            if sizes:
                optimizer.approach(optimizer.log_posterior)
    finally:
        kernel.variant = variant
    return _finish(optimizer, kernel)


@fit_stock_model.register
def _fit_stock_model(kernel: VecchiaKernel, optimizer: Optimizer) -> FitResult:
    """Climb on fixed samples of the likelihood's terms, which keep the neighbours that all rows give."""
    model, n = optimizer.model, optimizer.model.train_targets.shape[-1]
    is_gaussian = not hasattr(model.likelihood, "family")
    is_sum = is_gaussian and kernel.variant == "response" and current_ranks() is None
    least = MINIBATCH_MARGIN * len(ParameterVector(model).get())
    sizes = [size for size in MINIBATCH_SIZES if is_sum and least <= size <= n / MINIBATCH_MARGIN]
    with kernel.roughly():
        if not sizes:
            climb_from_best_start(optimizer)
        else:
            _climb_on_minibatches(optimizer, sizes)
            optimizer.approach()
    return _finish(optimizer, kernel)


def _climb_on_minibatches(optimizer: Optimizer, sizes: list[int]) -> None:
    model = optimizer.model
    mll = MinibatchMarginalLogLikelihood(model.likelihood, model, refresh_every=None)
    for size in sizes:
        objective = partial(mll.forward, random_rows(model, size).sort().values)
        with optimizer.weighing(size):
            if size == sizes[0]:
                climb_from_best_start(optimizer, objective)
            else:
                optimizer.maximize(objective, tolerance=WARM_START_TOLERANCE, max_steps=MINIBATCH_STEPS)
            leave_plateaus(optimizer, objective, is_final=False)


def _finish(optimizer: Optimizer, kernel: VecchiaKernel) -> FitResult:
    """The last climb, with any knots and selection. It inherits the curvature of the cheap ones."""
    model = optimizer.model
    # The estimate needs all rows in one process, and a covariance that is the kernel's alone.
    is_measurable = current_ranks() is None and getattr(model, "groups", None) is None
    may_change = kernel.plans.rule.is_adaptive and not kernel.plans.are_exact(optimizer.num_rows)
    start = optimizer.probe() if is_measurable and may_change else None
    if start is None or all(scheme.is_plain for scheme in kernel.plans.latest):
        # Each step for non-Gaussian data is an iteration over all the rows.
        is_dear = is_measurable and hasattr(model.likelihood, "family") and subset_sizes(model)
        tolerance = optimizer.slackened(approximation_error(model)) if is_dear else None
        result = optimizer.result(climb_to_end(optimizer, tolerance=tolerance))
    else:
        result = optimizer.result(_climb_dearly(optimizer, kernel, start))
    return replace(result, approximation_error=approximation_error(model)) if is_measurable else result


def _climb_dearly(optimizer: Optimizer, kernel: VecchiaKernel, value: float) -> bool:
    """From the objective `value`. Only a scheme that is chosen afresh can confirm a gain.

    Under fixed neighbours, a vast smooth term acts as a local regression, which the exact GP cannot follow.
    """
    error, vector = approximation_error(optimizer.model), ParameterVector(optimizer.model)
    tolerance = optimizer.slackened(error)
    for _ in range(MAX_DEAR_ROUNDS):
        start = vector.get()
        with holding_plans(optimizer.model):
            converged = optimizer.maximize(tolerance=tolerance)[1]
            if converged and leave_plateaus(optimizer, is_final=True):
                converged = optimizer.maximize(tolerance=tolerance)[1]
            is_stale = kernel.is_stale()
        kernel.eval()
        gain = optimizer.probe() - value
        kernel.train()
        if is_stale and gain < -error:
            vector.set(start)
            break
        if not (is_stale and gain > error):
            break
        value += gain
        # Each move calls for a new scheme, so another round must promise more than the approximation's error.
        tolerance = max(tolerance, optimizer.num_rows * error)
    return converged


@torch.no_grad()
def patch_rows(model: ExactGP, size: int) -> Tensor:
    """Scattered rows, and patches around some: most of the likelihood lies in the short distances."""
    (x,), kernel = model.train_inputs, model.covar_module
    shuffled = random_rows(model, len(x))
    coordinates = metric_coordinates(kernel.base_kernel, select_active_dims(kernel, x))
    distances = torch.full_like(coordinates[:, 0], torch.inf)
    # A few centres at a time bound the memory.
    for centres in coordinates[shuffled[:NUM_PATCHES]].split(8):
        distances = distances.minimum(torch.cdist(coordinates, centres).amin(1))
    distances[shuffled[: int(SCATTERED_SHARE * size)]] = 0.0
    return distances.float().argsort(stable=True)[:size]

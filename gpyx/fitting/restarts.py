"""Which hill to climb: starts that compete, and ways off the plateaus on which a climb can end.

A lengthscale far below the spacing of the rows or far above their extent, or a variance near zero, has no
effect on the likelihood. The gradient then vanishes whether or not a better optimum exists.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from math import ceil, log
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import PeriodicKernel
from gpytorch.models import ExactGP
from torch.nn import Module

from gpyx.fitting.lbfgs import Curvature
from gpyx.fitting.optimizer import (
    WARM_ROUNDS,
    WARM_START_TOLERANCE,
    Objective,
    Optimizer,
    approximations,
    holding_plans,
    is_selection,
)
from gpyx.fitting.parameters import ParameterVector, holding
from gpyx.fitting.starting_values import Distances, start_model, start_parameter
from gpyx.fitting.terms import Term, covariance_node, is_trainable, terms_of
from gpyx.kernels.tree import Node

type Move = Callable[[], object]
"""Changes a model's parameters in place."""
type Context = Callable[[], AbstractContextManager[None]]

FINAL_ROUNDS = (15, None)
"""The most steps of the last climb between checks of the kernel's plan, which is nearly right by then."""
RUNG_RATIO, MAX_RUNGS = 4, 7
"""Between the lengthscales that are tried."""
MANY_LENGTHSCALES, FEW_ROWS, NUM_SCATTERED = 5, 500, 4
"""With so many lengthscales and so few rows, this many random starts join the others."""
LEAST_NOISE = (1e-6, 1e-4, 0.05)
"""As shares of the whole variance: three ever longer steps back from a plateau."""
RANGE_LIMITS = ((0.25, 100.0), (0.5, 20.0), (1.0, 2.0))
"""Likewise for a lengthscale: the least in gaps between its column's values, and the most in spreads."""
FAINT, REVIVED = 0.1, 0.3
"""Variances relative to the noise: below the first a term is suspect, and at the second it starts again."""
AFFORDABLE_LOSS = 2.0
"""In nats: what a step back from a plateau may cost."""
CHANCE_GAIN = 1.5
"""In nats: what the best of many starts often gains from pure noise."""


class Contest(AbstractContextManager):
    """Climbs from several starts, and leaves the model at the best end, also after an interruption.

    Args:
        value: The objective at the model's present parameters, if they take part as they are.
        judging: A context in which the objective is dearer but more accurate. Ends are compared in it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        objective: Objective | None,
        value: float = -np.inf,
        judging: Context | None = None,
    ) -> None:
        self._optimizer, self._objective, self._judging = optimizer, objective, judging
        self.value, self._verdict = value, self._judge(value)
        self._best = self._state()

    def climb(self, move: Move, *, price: float = 0.0, curvature: Curvature | None = None) -> bool:
        """Make the move from the best end, and climb. Returns whether that gained over `price` nats."""
        optimizer, is_first = self._optimizer, self.value == -np.inf
        price /= optimizer.num_rows
        rival = min(self.value, self._verdict) + price
        self.restore()
        move()
        optimizer.curvature = deepcopy(curvature) or Curvature()
        if is_first:
            self._best = None
        elif optimizer.probe(self._objective) == -np.inf:
            return False
        options: dict[str, Any] = {} if is_first else {"rounds": WARM_ROUNDS, "rival": rival}
        value, _ = optimizer.maximize_with_refreshes(
            self._objective, tolerance=WARM_START_TOLERANCE, **options
        )
        verdict = self._judge(value) if value > rival else -np.inf
        if has_gained := verdict > self._verdict + price:
            self.value, self._verdict, self._best = value, verdict, self._state()
        return has_gained

    def probe(self, move: Move) -> float:
        """The objective after this move from the best end."""
        self.restore()
        move()
        return self._optimizer.probe(self._objective)

    def restore(self) -> None:
        if self._best is not None:
            parts, raws, self._optimizer.curvature = self._best
            for module, base_kernel in parts:
                module.base_kernel = base_kernel
            for raw, value in raws:
                raw.data.copy_(value)

    def _judge(self, value: float) -> float:
        if self._judging is None:
            return value
        with self._judging():
            return self._optimizer.probe(self._objective)

    def _state(self) -> Any:
        """A move may also exchange the kernel inside a gpyx kernel."""
        optimizer = self._optimizer
        parts = [(kernel, kernel.base_kernel) for kernel in approximations(optimizer.model)]
        return (
            parts,
            [(raw, raw.detach().clone()) for raw in optimizer.model.parameters()],
            optimizer.curvature,
        )

    def __exit__(self, *_: object) -> None:
        self.restore()


class Landscape:
    """The moves that suit a model's kernel on its current rows. None suit batches or learned features."""

    def __init__(self, optimizer: Optimizer) -> None:
        model, node = optimizer.model, _plain_node(optimizer.model)
        with torch.no_grad():
            self.terms = [] if node is None else terms_of(node)
            self._distances = {part.kernel: Distances.of(part) for term in self.terms for part in term.ranges}
        self._likelihood = model.likelihood
        self._noise: Any = getattr(model.likelihood, "noise_covar", None)

    def ladders(self) -> list[list[Move]]:
        """Ever shorter lengthscales. In a sum one term stays long: first the first, and then the last."""
        terms = [term for term in self.terms if term.ranges]

        def spread_out(order: list[Term], depth: float) -> None:
            for term, own in zip(order, np.linspace(depth, 0, len(order)), strict=True):
                self._set_depth(term, own)

        depths = self._depths(terms)[len(terms) > 1 :]
        orders = [terms[::-1], terms][: len(terms)]
        return [[partial(spread_out, order, depth) for depth in depths] for order in orders]

    def scatterings(self, num_rows: int) -> list[Move]:
        """Seeded starts, if there are many lengthscales and few rows. The likelihood then has many peaks."""

        def scatter(seed: int) -> None:
            generator = np.random.default_rng(seed)
            for kernel, distances in self._distances.items():
                depths = kernel.lengthscale.new_tensor(generator.random(kernel.lengthscale.shape[-1]))
                start_parameter(kernel, "lengthscale", distances.lengthscale(depths), overwrite=True)

        count = sum(kernel.lengthscale.numel() for kernel in self._distances)
        is_rugged = count >= MANY_LENGTHSCALES and num_rows <= FEW_ROWS
        return [partial(scatter, seed) for seed in range(NUM_SCATTERED if is_rugged else 0)]

    @torch.no_grad()
    def retreats(self) -> list[list[Move]]:
        """For the noise and for the lengthscales, if they may be on a plateau: ever longer steps back."""
        result: list[list[Move]] = []
        if is_trainable(self._noise, "noise") and self._noise.noise.numel() == 1 and self.terms:
            variance = self._noise_variance() + sum(map(_variance, self.terms))
            if self._noise.noise < LEAST_NOISE[1] * variance:
                result.append([partial(self._raise_noise, share * variance) for share in LEAST_NOISE])
        if any((self._limited(part, *RANGE_LIMITS[1]) != part.lengthscale).any() for part in self._distances):
            result.append([partial(self._limit_ranges, *limits) for limits in RANGE_LIMITS])
        return result

    @torch.no_grad()
    def revivals(self) -> list[list[Move]]:
        """For each term that is faint, constant or mere noise: starts at every scale, also by column."""
        result: list[list[Move]] = []
        for term in self.terms:
            is_faint = term.scale is not None and _variance(term) < FAINT * self._noise_variance()
            if is_faint or self._is_noise(term) or self._is_constant(term):
                width = max((part.kernel.lengthscale.shape[-1] for part in term.ranges), default=1)
                columns = [None, *range(width)] if width > 1 else [None]
                revive, depths = self._reviver(term), self._depths([term])
                result.append([partial(revive, depth, column) for column in columns for depth in depths])
        return result

    @torch.no_grad()
    def silencings(self) -> list[Move]:
        """For each term that may only be fitting the noise: a start at the longest scale."""
        suspects = (term for term in self.terms if self._is_noise(term) or self._is_weak_and_short(term))
        return [partial(self._reviver(term), 0.0, None) for term in suspects]

    def _is_weak_and_short(self, term: Term) -> bool:
        is_short = (part.lengthscale < self._distances[part].lengthscale(1.0) for part, _ in term.ranges)
        return _variance(term) < self._noise_variance() and any(each.all() for each in is_short)

    def _is_noise(self, term: Term) -> bool:
        return any(self._distances[kernel].is_unresolved(kernel.lengthscale) for kernel, _ in term.ranges)

    def _is_constant(self, term: Term) -> bool:
        """Alone, such a term is a polynomial that explains the data. In a sum it may be a wasted term."""
        longest = RANGE_LIMITS[1][1]
        flat = [(part.lengthscale > longest * self._distances[part].spread).all() for part, _ in term.ranges]
        return len(self.terms) > 1 and bool(flat) and all(flat)

    def _reviver(self, term: Term) -> Callable[[float, int | None], None]:
        unexplained = self._noise_variance() + (_variance(term) if self._is_noise(term) else 0.0)
        return partial(self._revive, term, unexplained)

    def _depths(self, terms: list[Term]) -> list[float]:
        ratios = [self._distances[part.kernel].ratio for term in terms for part in term.ranges]
        count = 1 + ceil(log(max(ratios, default=1.0), RUNG_RATIO))
        return np.linspace(0, 1, min(max(count, 1 + bool(ratios)), MAX_RUNGS)).tolist()

    def _set_depth(self, term: Term, depth: float, column: int | None = None) -> None:
        for kernel, _ in term.ranges:
            value = self._distances[kernel].lengthscale(depth, column)
            start_parameter(kernel, "lengthscale", value, overwrite=True)

    def _revive(self, term: Term, noise: float, depth: float, column: int | None) -> None:
        self._set_depth(term, depth, column)
        if term.scale is not None:
            start_parameter(term.scale, "outputscale", torch.tensor(REVIVED * noise), overwrite=True)
            for kernel in _periodic_kernels(term.scale):
                start_parameter(kernel, "lengthscale", torch.tensor(1.0), overwrite=True)
        self._raise_noise((1 - REVIVED) * noise)

    def _noise_variance(self) -> float:
        """Student's t has a scale. Behind a link, the scatter of one observation is of the order of one."""
        noise = getattr(self._noise, "noise", None)
        if noise is None:
            noise = getattr(self._likelihood, "scale", torch.ones(())) ** 2
        return noise.mean().item()

    def _raise_noise(self, least: float) -> None:
        if is_trainable(self._noise, "noise") and self._noise.noise.numel() == 1:
            start_parameter(self._noise, "noise", self._noise.noise.clamp_min(least), overwrite=True)

    def _limited(self, kernel: Any, gaps: float, spreads: float) -> torch.Tensor:
        distances = self._distances[kernel]
        return kernel.lengthscale.clamp(gaps * distances.gap, spreads * distances.spread)

    def _limit_ranges(self, gaps: float, spreads: float) -> None:
        for kernel in self._distances:
            start_parameter(kernel, "lengthscale", self._limited(kernel, gaps, spreads), overwrite=True)


def _plain_node(model: ExactGP) -> Node | None:
    # The weights of an RVM have variances of their own, which suit the present kernel only.
    node = None if any(map(is_selection, model.modules())) else covariance_node(model)
    if node is None or node.x.dim() != 2 or model.train_targets.dim() != 1:
        return None
    return None if node.kernel.batch_shape or node.x.requires_grad else node


def _periodic_kernels(module: Module) -> list[PeriodicKernel]:
    return [part for part in module.modules() if isinstance(part, PeriodicKernel)]


def _variance(term: Term) -> float:
    return 1.0 if term.scale is None else term.scale.outputscale.item()


def climb_from_best_start(optimizer: Optimizer, objective: Objective | None = None) -> float:
    """Let the present parameters and starts from the data compete, and return the best rough optimum.

    Periods are held meanwhile: the likelihood's peak in a period is narrow, and a first step would leave it.
    """
    model = optimizer.model
    periods = [kernel.raw_period_length for kernel in _periodic_kernels(model)]
    with holding(periods), Contest(optimizer, objective) as contest:
        vector = ParameterVector(model)
        given = vector.get()
        is_set = any(raw.any() for name, raw in vector.parameters.items() if "lengthscale" in name)
        if _plain_node(model) is not None:
            start_model(model)
        fresh, landscape, starts = vector.get(), Landscape(optimizer), []
        is_set &= not np.allclose(given, fresh, atol=1e-3)

        for ladder in landscape.ladders() or [[lambda: None]]:
            moves = [partial(_in_turn, [partial(vector.set, fresh), move]) for move in ladder]
            with holding_plans(model):
                values = [contest.probe(move) for move in moves] if len(moves) > 1 else [0.0]
            padded = np.pad(values, 1, constant_values=-np.inf)
            is_peak = (padded[1:-1] > padded[:-2]) & (padded[1:-1] >= padded[2:])
            starts += [(values[rung], moves[rung]) for rung in is_peak.nonzero()[0]]
        moves = [move for _, move in sorted(starts, key=lambda start: -start[0])]
        for move in [partial(vector.set, given)] * (is_set or not moves) + moves:
            contest.climb(move)
        for scatter in landscape.scatterings(optimizer.num_rows):
            contest.climb(partial(_in_turn, [partial(vector.set, fresh), scatter]))
        _restart_degenerate(contest, landscape)
    if any(period.requires_grad for period in periods):
        optimizer.measure_curvature(objective)
        return optimizer.maximize_with_refreshes(objective, tolerance=WARM_START_TOLERANCE)[0]
    return contest.value


def _restart_degenerate(contest: Contest, landscape: Landscape) -> None:
    """Climb again with whatever has ended on a plateau well away from it."""
    contest.restore()
    for moves in landscape.revivals():
        contest.climb(max(moves, key=contest.probe))
    contest.restore()
    if retreats := landscape.retreats():
        contest.climb(partial(_in_turn, [moves[-1] for moves in retreats]))
        contest.restore()
    for move in landscape.silencings():
        contest.climb(move, price=-CHANCE_GAIN)


def leave_plateaus(optimizer: Optimizer, objective: Objective | None = None, *, is_final: bool) -> bool:
    """Try values nearer the data's scales for any degenerate parameters, and return whether they moved.

    Before a climb on more rows, they go as far as costs little, so that those rows can pull at them. At
    the end they move only for a gain. Cost: a few values of the objective, and none if nothing is suspect.
    """
    landscape, has_moved = Landscape(optimizer), False
    groups = [*landscape.revivals(), *landscape.retreats()]
    if not groups:
        return False
    margin = (CHANCE_GAIN if is_final else -AFFORDABLE_LOSS) / optimizer.num_rows
    with holding_plans(optimizer.model):
        value = optimizer.probe(objective)
        for moves in groups:
            with Contest(optimizer, objective) as contest:
                values = np.array([contest.probe(move) for move in moves])
            good = (values >= max(value + margin, values.max() + min(margin, 0))).nonzero()[0]
            if len(good):
                moves[good[-1]]()
                value, has_moved = values[good[-1]], True
    return has_moved


def climb_to_end(
    optimizer: Optimizer, objective: Objective | None = None, *, tolerance: float | None = None
) -> bool:
    """The last climb, and another if its end was degenerate. Returns whether it converged."""
    climb = partial(optimizer.maximize_with_refreshes, objective, tolerance=tolerance, rounds=FINAL_ROUNDS)
    _, converged = climb()
    if converged and leave_plateaus(optimizer, objective, is_final=True):
        _, converged = climb()
    return converged


def _in_turn(moves: Iterable[Move]) -> None:
    for move in moves:
        move()

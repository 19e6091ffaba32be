"""L-BFGS for log-likelihoods.

It differs from the library versions in three ways that `fit` needs: curvature carries over from a cheap
stage to the next, steps are capped so that log parameters cannot overflow, and it stops on the gain in
nats that is left.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MAX_STEP = 2.0
"""The most that one coordinate moves in a step."""

MAX_TRIALS = 12
"""In one line search."""

DECREASE, FLATTENING = 1e-4, 0.9
"""Wolfe's conditions: the least share of the promised gain, and the most of the slope left at the end."""

ROUNDING_LEEWAY = 10
"""If no step descends, a predicted gain of up to this many tolerances is put down to rounding."""

IDLE_SLOPE = 0.01
"""In tolerances for a unit step. A coordinate with less slope stays where it is."""

HOPE = 3
"""The gain that is left is rarely more than this many times a Newton step's."""


@dataclass(frozen=True)
class Point:
    """An evaluation of a loss. The value is infinite where the loss is not defined."""

    position: np.ndarray
    value: float
    gradient: np.ndarray


class Curvature:
    """An estimate of the inverse Hessian from recent steps and the changes of gradient over them."""

    def __init__(self, memory: int = 40) -> None:
        self.pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=memory)

    @classmethod
    def of(cls, hessian: np.ndarray, num_rows: int) -> Curvature:
        """As if a step had been taken along each eigenvector. None counts as flatter than one nat."""
        values, vectors = np.linalg.eigh(hessian)
        result = cls(memory=3 * len(values) + 40)
        values = np.maximum(np.abs(values), 1 / num_rows)
        result.pairs.extend((vector, value * vector) for value, vector in zip(values, vectors.T, strict=True))
        return result

    def update(self, before: Point, after: Point) -> None:
        step, change = after.position - before.position, after.gradient - before.gradient
        # A pair without clearly positive curvature would make the estimate indefinite.
        if step @ change > 1e-10 * np.linalg.norm(step) * np.linalg.norm(change):
            self.pairs.append((step, change))

    def direction(self, gradient: np.ndarray, num_rows: int, *, is_hopeful: bool = False) -> np.ndarray:
        """The Newton step. If hopeful, directions that no step has taken count as flat as one nat."""
        if not self.pairs:
            return -gradient * (num_rows if is_hopeful else 0.5 / max(np.abs(gradient).max(), 1e-300))
        result, weights = -gradient, []
        for step, change in reversed(self.pairs):
            weights.append(step @ result / (step @ change))
            result = result - weights[-1] * change
        result = result * (num_rows if is_hopeful else self._inverse_diagonal(num_rows))
        for (step, change), weight in zip(self.pairs, reversed(weights), strict=True):
            result = result + (weight - change @ result / (step @ change)) * step
        return result

    def _inverse_diagonal(self, num_rows: int) -> np.ndarray:
        """A guess for the unexplored directions. Lengthscales differ a thousandfold in how much they matter.

        Over conjugate steps, the terms change change' / (step' change) add up to the Hessian. So their
        diagonals, the older ones fading, give the proportions, and the latest step gives the size.
        """
        step, change = self.pairs[-1]
        diagonal, fading = np.zeros_like(step), 1 - 1 / (len(step) + 3)
        for earlier, its_change in self.pairs:
            diagonal = fading * diagonal + its_change**2 / (earlier @ its_change)
        diagonal = np.maximum(diagonal, 1 / num_rows)
        return np.sqrt((step**2 @ diagonal) / (change**2 @ (1 / diagonal))) / diagonal


def minimize(
    evaluate: Callable[[np.ndarray], Point],
    start: Point,
    curvature: Curvature,
    *,
    num_rows: int,
    tolerance: float,
    max_steps: int,
    on_step: Callable[[Point], None],
    rival: float = np.inf,
) -> tuple[Point, bool]:
    """Minimise a negative log-likelihood per row, and return the best point and whether it converged.

    It has converged when a Newton step would gain less than `tolerance` nats in total, even if the
    directions not yet explored were as flat as one nat for a unit step. That keeps it going along ridges.
    It gives up if several times that gain would still not bring the loss below `rival`.
    """
    point = start
    for steps_left in range(max_steps, -1, -1):
        gradient = point.gradient
        direction = curvature.direction(gradient, num_rows)
        # A lengthscale on its way to infinity would be dragged along for ever, and cap every step.
        direction[num_rows * np.abs(gradient) < IDLE_SLOPE * tolerance] = 0.0
        likely_gain = -num_rows * gradient @ direction / 2
        possible_gain = -num_rows * gradient @ curvature.direction(gradient, num_rows, is_hopeful=True) / 2
        if possible_gain < tolerance and (likely_gain < tolerance or not curvature.pairs):
            return point, True
        hope = HOPE * max(likely_gain, possible_gain) / num_rows
        if not steps_left or point.value - hope > rival:
            break
        found = _line_search(evaluate, point, direction) if likely_gain > 0 else None
        if found is None:
            # Rounding hides any further gain, or the remembered curvature is wrong.
            is_rounding = bool(likely_gain < ROUNDING_LEEWAY * tolerance)
            if is_rounding or not curvature.pairs:
                return point, is_rounding
            curvature.pairs.clear()
            continue
        curvature.update(point, found)
        point = found
        on_step(point)
    return point, False


def _line_search(
    evaluate: Callable[[np.ndarray], Point], start: Point, direction: np.ndarray
) -> Point | None:
    """Find a step that meets the weak Wolfe conditions, or at least decreases the loss enough."""
    slope = start.gradient @ direction
    longest = MAX_STEP / np.abs(direction).max()
    length, best = min(1.0, longest), None
    too_short, too_long = 0.0, np.inf
    for _ in range(MAX_TRIALS):
        trial = evaluate(start.position + length * direction)
        rise = trial.value - start.value
        if rise <= DECREASE * length * slope and (best is None or trial.value < best.value):
            best, too_short = trial, length
            if trial.gradient @ direction >= FLATTENING * slope or length >= longest:
                break
        else:
            too_long = length
        if best is None:
            # Go to the lowest point of the parabola through the start and the trial, within limits.
            length *= np.clip(-slope * length / (2 * (rise - slope * length)), 0.05, 0.5)
        elif too_long == np.inf:
            length = min(4 * length, longest)
        elif too_long > 1.2 * too_short:
            # A wall lies between them. Stopping short would teach no curvature, and the next step the same.
            length = (too_short * too_long) ** 0.5
        else:
            break
    return best

"""The sequential search: rounds that add, re-estimate and delete many columns each."""

from collections.abc import Callable
from math import inf

import torch

from gpyx.rvm.evidence import ActiveSet, refine
from gpyx.rvm.growth import Shortlist, pull_for, shrink
from gpyx.rvm.problems import Problem

STATIONARY = 1e-10
"""The nats that re-estimating one column may still gain at the answer."""

MAX_RETURNS = 5
"""In classification a column can gain at one mode and lose at the next for ever; this ends such cycles."""


class Search:
    """Maximises the evidence over which candidates are active and over their prior variances.

    Attributes:
        active: The answer so far, valid also after an interruption.
        num_rounds: How many rounds have run.

    Args:
        tolerance: The nats that a column must gain to enter.
    """

    def __init__(self, problem: Problem, start: ActiveSet, *, tolerance: float, max_vectors: int) -> None:
        self.problem, self.active, self.tolerance, self.max_vectors = problem, start, tolerance, max_vectors
        self.num_rounds = 0
        self._entries = torch.zeros_like(problem.sums.squares)
        # With a narrow kernel each row can have its own column, and the evidence rises as the noise falls to
        # zero. Those columns gain less than half a nat each, so asking for one nat halts the collapse.
        targets = problem.targets
        is_noise_free_to_fall = targets.min_noise < targets.max_noise or not problem.is_exact
        can_collapse = is_noise_free_to_fall and 2 * len(problem.design.numbers) > targets.num_rows
        self._crowd = targets.num_rows // 3 if can_collapse else len(self._entries) + 1

    def run(self, max_rounds: int, on_round: Callable[[float], None] = lambda _: None) -> bool:
        """Return whether a stationary point was reached. `on_round` receives the evidence."""
        if len(self.active) > self.max_vectors:
            self.active = self.problem.update(shrink(self.active, self.max_vectors))
        last_escape = -inf
        for _ in range(max_rounds):
            self.num_rounds += 1
            start = self.active
            barred = None if self.problem.is_exact else (self._entries > MAX_RETURNS).nonzero()[:, 0]
            shortlist = Shortlist(self.problem.sums, start, max(128, 3 * len(start) // 4), barred)
            active = self._climb(shortlist, start)
            if active is start and start.log_evidence > last_escape + 1:
                active, last_escape = self._escape(shortlist, start), start.log_evidence
            self.active = self._polish() if active is start else self.problem.update(active)
            on_round(self.active.log_evidence)
            # Polishing can make room for a column, so the last word goes to a round that changes nothing.
            if active is start and abs(self.active.log_evidence - start.log_evidence) < self.tolerance / 100:
                return self.active.is_settled(self.tolerance / 100) or self._is_limited_by_rounding()
        return False

    def _climb(self, shortlist: Shortlist, start: ActiveSet) -> ActiveSet:
        """Alternate additions and joint re-estimation within the shortlist, while that pays."""
        if shortlist.best_pull <= self._threshold(start) and start.is_settled(self.tolerance):
            return start
        active, gains = start, []
        while len(gains) < (8 if self.problem.is_exact else 2):
            count = max(32, len(active) // 4)
            if len(active) < self._crowd:
                count = min(count, self._crowd - len(active))
            grown = shortlist.grow(active, count, self._threshold(active))
            if grown is None or not grown.log_evidence > active.log_evidence:
                return refine(active, self.tolerance / 10, 4)
            self._entries[grown.index[len(active) :]] += 1
            grown = refine(grown, self.tolerance / 10, 1)
            if len(grown) > self.max_vectors:
                grown = refine(shrink(grown, self.max_vectors), self.tolerance, 2)
                # Exchanges at the cap gain ever less, and never nothing.
                if grown.log_evidence < active.log_evidence + max(
                    self.tolerance, 3e-4 * active.targets.num_rows
                ):
                    return active
            gains.append(grown.log_evidence - active.log_evidence)
            active = grown
            if gains[-1] < gains[0] / 5:
                break
        return active

    def _threshold(self, active: ActiveSet) -> float:
        return pull_for(max(self.tolerance, active.rounding, 1.0 if len(active) >= self._crowd else 0.0))

    def _escape(self, shortlist: Shortlist, start: ActiveSet) -> ActiveSet:
        """Force columns in together. Those of a wide kernel help in groups, though none helps alone."""
        room = min(self._crowd, self.max_vectors) - len(start)
        count = min(room, max(8, len(start) // 3))
        forced = shortlist.grow(start, count, 0.0) if count > 0 else None
        if forced is None or not forced.is_valid:
            return start
        trial = refine(forced, 0.1, 6)
        return trial if trial.log_evidence > start.log_evidence + 1 else start

    def _polish(self) -> ActiveSet:
        active = self.active
        for _ in range(50):
            refined = refine(active, STATIONARY)
            if refined is active or self.problem.is_exact:
                return refined
            active = self.problem.update(refined)
        return active

    def _is_limited_by_rounding(self) -> bool:
        return refine(self.active, self.tolerance, 1) is self.active

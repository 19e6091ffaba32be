"""The sequential search: rounds that add, re-estimate and delete many columns each."""

from collections.abc import Callable
from math import inf

import torch

from gpyx.rvm.search.evidence import ActiveSet, finish, refine
from gpyx.rvm.search.growth import Shortlist, pull_for, shrink
from gpyx.rvm.search.problems import Problem

STATIONARY = 1e-10
"""The nats that re-estimating one column may still gain at the answer."""

MAX_RETURNS = 5
"""In classification a column can gain at one mode and lose at the next for ever; this ends such cycles."""

MAX_ROWS_TO_RESTART = 600
"""Peaks of the evidence differ by a few nats. With few rows that matters, and looking for others is cheap."""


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

    def run(
        self, max_rounds: int, on_round: Callable[[float], None] = lambda _: None, *, restart: bool = True
    ) -> bool:
        """Return whether a stationary point was reached.

        Args:
            on_round: Receives the evidence.
            restart: Whether a small regression may look for other peaks.
        """
        last_escape = -inf
        restart = restart and self.problem.is_exact and self.problem.targets.num_rows <= MAX_ROWS_TO_RESTART
        for _ in range(max_rounds):
            self.num_rounds += 1
            start = self.active
            shortlist = self._shortlist(start)
            active = self._climb(shortlist, start)
            if active is start and restart:
                active, restart = self._restart(start), False
            if active is start and start.log_evidence > last_escape + 1:
                active, last_escape = self._escape(shortlist, start), start.log_evidence
            self.active = self._polish() if active is start else self.problem.update(active)
            on_round(self.active.log_evidence)
            # Polishing can make room for a column, so the last word goes to a round that changes nothing.
            if active is start and abs(self.active.log_evidence - start.log_evidence) < self.tolerance / 100:
                return refine(self.active, self.tolerance / 10, 1) is self.active
        return False

    def _shortlist(self, active: ActiveSet) -> Shortlist:
        barred = None if self.problem.is_exact else (self._entries > MAX_RETURNS).nonzero()[:, 0]
        return Shortlist(self.problem.sums, active, max(128, 3 * len(active) // 4), barred)

    def _climb(self, shortlist: Shortlist, start: ActiveSet) -> ActiveSet:
        """Alternate additions and joint re-estimation within the shortlist, while that pays."""
        if shortlist.best_pull <= self._threshold(start) and start.is_settled(self.tolerance):
            return start
        active, gains = start, list[float]()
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
                worthwhile = max(self.tolerance, 3e-4 * active.targets.num_rows)
                if grown.log_evidence < active.log_evidence + worthwhile:
                    return refine(active, self.tolerance, 4)
            gains.append(grown.log_evidence - active.log_evidence)
            active = grown
            if gains[-1] < gains[0] / 2.5:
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
        trial = refine(forced, 0.2, 4)
        return trial if trial.log_evidence > start.log_evidence + 1 else start

    def _restart(self, start: ActiveSet) -> ActiveSet:
        """Climb again from two other places, and return the highest of the three peaks."""
        best = start
        for jump in (self._from_flat_bias, self._from_less_noise):
            trial = jump(best)
            for _ in range(5 if trial.is_valid else 0):
                previous, trial = trial, self._climb(self._shortlist(trial), trial)
                if trial.log_evidence < previous.log_evidence + 0.2:
                    break
            is_allowed = len(trial) <= min(self._crowd, self.max_vectors)
            if is_allowed and trial.log_evidence > best.log_evidence + self.tolerance:
                best = trial
        return best

    def _from_flat_bias(self, active: ActiveSet) -> ActiveSet:
        """The last candidate alone. A bias is no use to centred targets until other columns rest on it."""
        index = active.index.new_tensor([len(self._entries) - 1])
        return self.problem.at(index, 1e6 / self.problem.sums.squares[index].clamp_min(1e-100))

    def _from_less_noise(self, active: ActiveSet) -> ActiveSet:
        """The columns that would enter if the noise were far lower."""
        keen = active.with_ratio(8 * active.ratio, active.targets.with_noise(active.noise / 8))
        grown = self._shortlist(keen).grow(keen, 32, pull_for(self.tolerance)) if keen.is_valid else None
        keen = refine(grown, 0.1, 2) if grown is not None and grown.is_valid else keen
        return refine(keen.with_ratio(keen.ratio / 8, active.targets), 0.1, 4)

    def _polish(self) -> ActiveSet:
        active = self.active
        for _ in range(50):
            refined = refine(active, STATIONARY)
            if self.problem.is_exact:
                return finish(refined, STATIONARY)
            if refined is active:
                return refined
            active = self.problem.update(refined)
        return active

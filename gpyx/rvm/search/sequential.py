"""The sequential search: rounds that add, re-estimate and delete many columns each."""

from collections.abc import Callable
from math import inf

import numpy as np
import torch

from gpyx.linalg.low_rank import TINY
from gpyx.rvm.search.evidence import ActiveSet, finish, refine
from gpyx.rvm.search.growth import Shortlist, pull_for, shrink
from gpyx.rvm.search.problems import Problem

STATIONARY = 1e-10
"""The nats that re-estimating one column may still gain at the answer."""

MAX_RETURNS = 5
"""In classification a column can gain at one mode and lose at the next for ever; this ends such cycles."""

MAX_ROWS_TO_RESTART = 600
"""Peaks of the evidence differ by a few nats. With few rows that matters, and looking for others is cheap."""

CLEAR_GAIN = 1.0  # nats that forced columns must gain together, and each new column of a crowded model
PRICED_SHARES = 0.2, 0.7  # of a crowded model's columns; between these, a column's price rises from zero
ROUGH, FAIR = 0.2, 0.1  # tolerances, in nats, for trials that may be thrown away
SETTLED, UNCHANGED = 0.1, 0.01  # shares of `tolerance`: for re-estimation, and for a round that did nothing
SWAP_GAIN = 3e-4  # nats a row that an exchange at `max_vectors` must gain; smaller gains never run out
FADED = 2.5  # a shortlist is used up when an addition gains this many times less than its first

MIN_LISTED, MIN_ADDED, MIN_FORCED = 128, 32, 8  # columns at a time; more in proportion for a large model
MAX_ADDITIONS, MAX_LAPLACE_ADDITIONS = 8, 2  # from one shortlist; a classifier's goes stale as its mode moves
FEW_STEPS = 4  # of `refine`, where a later round will finish the job
RESTART_ROUNDS, POLISH_ROUNDS = 5, 50
FLAT_BIAS = 1e6  # the signal-to-noise ratio of the bias at one restart
NOISE_CUT = 8  # the factor by which the other restart lowers the noise


class Search:
    """Maximises the evidence over which candidates are active and over their prior variances.

    Attributes:
        active: The answer so far, valid also after an interruption.
        num_rounds: How many rounds have run.

    Args:
        tolerance: The nats that a column must gain to enter.
        price: The nats that a jump to another peak must gain for each column that it adds. A single column
            pays a share of it, which grows as the model becomes crowded.
    """

    def __init__(
        self, problem: Problem, start: ActiveSet, *, tolerance: float, max_vectors: int, price: float = 0.0
    ) -> None:
        self._price = price
        self.problem, self.active, self.tolerance, self.max_vectors = problem, start, tolerance, max_vectors
        self.num_rounds = 0
        self._entries = torch.zeros_like(problem.sums.squares)
        # With a narrow kernel each row can have its own column, and the evidence rises as the noise falls to
        # zero. Those columns gain less than half a nat each, so beyond `_crowd` columns we ask for more.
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
            if active is start and start.log_evidence > last_escape + CLEAR_GAIN:
                active, last_escape = self._escape(shortlist, start), start.log_evidence
            self.active = self._polish() if active is start else self.problem.update(active)
            on_round(self.active.log_evidence)
            # Polishing can make room for a column, so the last word goes to a round that changes nothing.
            change = abs(self.active.log_evidence - start.log_evidence)
            if active is start and change < UNCHANGED * self.tolerance:
                return refine(self.active, SETTLED * self.tolerance, 1) is self.active
        return False

    def _shortlist(self, active: ActiveSet) -> Shortlist:
        barred = None if self.problem.is_exact else (self._entries > MAX_RETURNS).nonzero()[:, 0]
        return Shortlist(self.problem.sums, active, max(MIN_LISTED, 3 * len(active) // 4), barred)

    def _climb(self, shortlist: Shortlist, start: ActiveSet) -> ActiveSet:
        """Alternate additions and joint re-estimation within the shortlist, while that pays."""
        if shortlist.best_pull <= self._threshold(start) and start.is_settled(self.tolerance):
            return start
        active, gains = start, list[float]()
        while len(gains) < (MAX_ADDITIONS if self.problem.is_exact else MAX_LAPLACE_ADDITIONS):
            count = max(MIN_ADDED, len(active) // 4)
            if len(active) < self._crowd:
                count = min(count, self._crowd - len(active))
            grown = shortlist.grow(active, count, self._threshold(active))
            if grown is None or not grown.beats(active):
                return refine(active, SETTLED * self.tolerance, FEW_STEPS)
            self._entries[grown.index[len(active) :]] += 1
            grown = refine(grown, SETTLED * self.tolerance, 1)
            if len(grown) > self.max_vectors:
                grown = refine(shrink(grown, self.max_vectors), self.tolerance, 2)
                if not grown.beats(active, max(self.tolerance, SWAP_GAIN * active.targets.num_rows)):
                    return refine(active, self.tolerance, FEW_STEPS)
            gains.append(grown.log_evidence - active.log_evidence)
            active = grown
            if gains[-1] < gains[0] / FADED:
                break
        return active

    def _pays(self, trial: ActiveSet, holder: ActiveSet, margin: float) -> bool:
        return trial.beats(holder, margin + self._price * (len(trial) - len(holder)))

    def _threshold(self, active: ActiveSet) -> float:
        share = len(active) / self._crowd if self._crowd else 1.0
        crowding = CLEAR_GAIN if share >= 1 else float(np.interp(share, PRICED_SHARES, (0, self._price)))
        return pull_for(max(self.tolerance, active.rounding, crowding))

    def _escape(self, shortlist: Shortlist, start: ActiveSet) -> ActiveSet:
        """Force columns in together. Those of a wide kernel help in groups, though none helps alone."""
        room = min(self._crowd, self.max_vectors) - len(start)
        count = min(room, max(MIN_FORCED, len(start) // 3))
        forced = shortlist.grow(start, count, 0.0) if count > 0 else None
        if forced is None or not forced.is_valid:
            return start
        trial = refine(forced, ROUGH, FEW_STEPS)
        return trial if self._pays(trial, start, CLEAR_GAIN) else start

    def _restart(self, start: ActiveSet) -> ActiveSet:
        """Climb again from two other places, and return the highest of the three peaks."""
        best = start
        for jump in (self._from_flat_bias, self._from_less_noise):
            trial = jump(best)
            for _ in range(RESTART_ROUNDS if trial.is_valid else 0):
                previous, trial = trial, self._climb(self._shortlist(trial), trial)
                if not trial.beats(previous, ROUGH):
                    break
            is_allowed = len(trial) <= min(self._crowd, self.max_vectors)
            if is_allowed and self._pays(trial, best, self.tolerance):
                best = trial
        return best

    def _from_flat_bias(self, active: ActiveSet) -> ActiveSet:
        """The bias (the last candidate) alone, which for centred targets would never enter first."""
        index = active.index.new_tensor([len(self._entries) - 1])
        return self.problem.at(index, FLAT_BIAS / self.problem.sums.squares[index].clamp_min(TINY))

    def _from_less_noise(self, active: ActiveSet) -> ActiveSet:
        """The columns that would enter if the noise were far lower."""
        keen = active.with_ratio(
            NOISE_CUT * active.ratio, active.targets.with_noise(active.noise / NOISE_CUT)
        )
        if keen.is_valid:
            grown = self._shortlist(keen).grow(keen, MIN_ADDED, pull_for(self.tolerance))
            keen = refine(grown, FAIR, 2) if grown is not None and grown.is_valid else keen
        return refine(keen.with_ratio(keen.ratio / NOISE_CUT, active.targets), FAIR, FEW_STEPS)

    def _polish(self) -> ActiveSet:
        active = self.active
        for _ in range(POLISH_ROUNDS):
            refined = refine(active, STATIONARY)
            if self.problem.is_exact:
                return finish(refined, STATIONARY)
            if refined is active:
                return refined
            active = self.problem.update(refined)
        return active

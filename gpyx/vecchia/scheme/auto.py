"""What `neighbors="auto"` resolves to: the cheapest remedy within a budget whose error is small."""

import warnings
from typing import NamedTuple

import torch

from gpyx.kernels.profiles import MATERN_12
from gpyx.vecchia.backends.choice import MAX_COMPILED_WIDTH
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.graph.neighborhoods import Neighborhoods
from gpyx.vecchia.scheme.error import NUM_PROBES, Probes, conditional_variances
from gpyx.vecchia.scheme.knots import Knots, KnotSequence
from gpyx.vecchia.scheme.selection import informative_neighbors

TOLERANCE = 0.005
"""In nats a row: of the likelihood, and of the latent function's posterior at a new row."""

LATENT_TOLERANCE = 5 * TOLERANCE
"""For non-Gaussian data. The estimate is the response variant's, which on the same graph is several times
further from the exact GP than SGV is, and knots there are paid for at every step of an iteration."""

LARGE_ERROR = 0.05
"""An approximation that is still this far off gives a warning."""

MAX_EXACT_ROWS = 512
"""Up to here the exact GP costs no more than finding out how good an approximation is."""

RANKS = (0, 32, 64, 128, 256, 512)

ROWS_PER_KNOT, MAX_KNOT_WORK = 4, 2**36
"""The budget for u knots: at most n / 4, and n u^2 at most this, which is 256 for a million rows."""

FREE_KNOT_WORK, FREE_KNOT_WORK_FOR_SUMS = 2**29, 2**33
"""An n u^2 that takes a fraction of a second; and a few seconds, since each term needs knots of its own."""

MAX_SELECTION_ROWS, MAX_SELECTION_ROWS_UNCOMPILED = 200_000, 20_000
"""The budget for selection: under a sum of stationary terms, and under any other kernel."""

WORTHWHILE = 1.2
"""If no remedy is within the tolerance, a dearer one must lower the error by more than this factor."""

MOST_PREDICTION_NEIGHBORS = 216
"""The budget for a new row's nearest rows. With the coarser ones, they fill a compiled block."""


class Remedy(NamedTuple):
    """For training. None leaves a part to be chosen."""

    rank: int | None = 0
    is_informative: bool | None = False


def training_remedy(
    problem: Problem, search: Neighborhoods, knots: KnotSequence, m: int, wish: Remedy, tolerance: float
) -> tuple[Remedy, float]:
    """Fill in the parts of `wish` that are None, and return the estimated error too."""
    n, probes, tried = len(problem.x), Probes(problem, search, m), {}
    limit = MAX_SELECTION_ROWS if problem.kernel.terms(problem.x[:1]) else MAX_SELECTION_ROWS_UNCOMPILED
    may_select = m > 0 and (n <= limit if wish.is_informative is None else wish.is_informative)
    positions = search.sets[0].nearest_earlier(search.order, m, probes.rows)
    nearest = search.order[positions].where(positions >= 0, -1)
    for rank in _ranks(n) if wish.rank is None else [wish.rank]:
        trial = Knots.at(problem, knots.first(rank))
        tables = [] if wish.is_informative else [nearest]
        tables += [informative_neighbors(problem, trial, search, probes.rows, m)] if may_select else []
        for number, error in enumerate(probes.error(trial, *tables)):
            tried[Remedy(rank, bool(number or wish.is_informative))] = error
        if min(tried.values()) <= tolerance or len(knots.first(rank)) < rank:
            break
    remedy = _cheapest(tried, tolerance)
    return remedy, tried[remedy]


def rank_for_gaps(problem: Problem, error: float | None) -> int:
    """Knots help in gaps, where no probe lies, so predictions get as many as cost little.

    The exception is a lone Matérn 1/2 term with little `error` in training. It is nearly Markov, so the rim
    of a gap screens off the rest.
    """
    n, profiles = len(problem.x), [term.profile for term in problem.kernel.terms(problem.x[:1]) or ()]
    screens = profiles == [MATERN_12] and error is not None and error < TOLERANCE / 10
    work = FREE_KNOT_WORK_FOR_SUMS if len(profiles) > 1 else FREE_KNOT_WORK
    return 0 if screens else max(rank for rank in _ranks(n) if n * rank**2 <= work)


def prediction_remedy(
    problem: Problem,
    search: Neighborhoods,
    knots: KnotSequence,
    rank: int,
    count: int,
    wish: tuple[bool, bool],
) -> tuple[int, int]:
    """Raise the `rank` of training and the `count` of neighbours, if `wish` allows each, as a new row needs.

    A latent value is known far better than an observation, so it needs more than the likelihood does.
    """
    n, (may_add_knots, may_add_neighbors) = len(problem.x), wish
    if len(knots.first(rank)) < rank:
        # They leave nothing for the neighbours to do.
        return rank, count
    rows = search.order[torch.linspace(0, n - 1, NUM_PROBES, device=problem.x.device).long()]
    counts = sorted(
        {
            count,
            *(k for k in (2 * count, MOST_PREDICTION_NEIGHBORS) if count < k <= MOST_PREDICTION_NEIGHBORS),
        }
    )
    tables = [search.around(rows, torch.full_like(rows, n), k, room_beside(k)) for k in counts]
    noise, tried = float(problem.noise.median() / problem.scale), {}
    # They are paid for once and not at every step, so the budget goes one doubling further.
    ranks = [*_ranks(n), 2 * _ranks(n)[-1]] if may_add_knots else []
    for more in [rank, *(each for each in ranks if each > rank and n * each**2 <= MAX_KNOT_WORK)]:
        trial = knots.first(more)
        variances = conditional_variances(problem, Knots.at(problem, trial), rows, tables, is_latent=True)
        # The knots' own uncertainty is about what their share of the rows leaves of the noise.
        losses = [float((part + noise * len(trial) / (2 * n)).log().mean() / 2) for part in variances]
        beyond = max(losses[-2:][0] - losses[-1], 0.0)
        for k, loss in zip(counts if may_add_neighbors else counts[:1], losses, strict=False):
            tried[k, more] = max(loss - losses[-1], 0.0) + beyond
        if tried[count, more] <= TOLERANCE or len(trial) < more:
            break
    # Knots are paid for once, and neighbours for every new row.
    count, rank = _cheapest(dict(sorted(tried.items())))
    return rank, count


def warn_if_far(error: float, m: int) -> None:
    if error > LARGE_ERROR:
        message = (
            f"The Vecchia approximation is about {error:.2g} nats a row from the exact GP, with all that its "
            f'budget allows. Raise num_neighbors above {m}, or pass prediction="exact" for the exact means.'
        )
        warnings.warn(message, stacklevel=1)


def room_beside(count: int) -> int:
    """For a new row's neighbours at other scales: what is left of a compiled block, or else a sixth more."""
    return max(MAX_COMPILED_WIDTH - 1 - count, count // 6)


def _ranks(n: int) -> list[int]:
    return [rank for rank in RANKS if ROWS_PER_KNOT * rank <= n and n * rank**2 <= MAX_KNOT_WORK]


def _cheapest[Choice](errors: dict[Choice, float], tolerance: float = TOLERANCE) -> Choice:
    """Of choices that are listed from the cheapest on."""
    least = min(errors.values())
    bar = tolerance if least <= tolerance else WORTHWHILE * least
    return next(choice for choice, error in errors.items() if error <= bar)

"""Each new row is predicted on its own: from the knots, and from training rows around it for the rest.

So its mean and variance do not depend on what else is predicted. The farthest rows of each list of
neighbours fade out before others take their place, which keeps both continuous in the new inputs.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gpyx.guards.checks import require_small
from gpyx.linalg.low_rank import TINY
from gpyx.vecchia.backends.pattern import Pattern, compacted
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.conditionals import conditional_weights, latent_nugget
from gpyx.vecchia.factor.sparse import multiply
from gpyx.vecchia.graph.neighborhoods import Neighborhoods, union
from gpyx.vecchia.graph.outputs import OutputPointSet
from gpyx.vecchia.graph.points import PointSet
from gpyx.vecchia.scheme.auto import room_beside
from gpyx.vecchia.scheme.knots import Knots, features_at

ROWS_PER_CHUNK = 2048

LEAST_VARIANCE = 1e-12
"""As a share of the prior's. Less is rounding."""

FADING_SHARE = 1 / 6
"""Of each list of neighbours."""

FADING_NOISE = 0.01
"""A neighbour that is half faded gets its own noise once more, and this share of the prior variance."""


class Local(NamedTuple):
    """Each of t new rows is `coefficients` times the values at `rows`, plus `features` times the knots'
    weights, plus an error with this variance. The errors of nearby rows are correlated.
    """

    rows: Pattern  # (t, k), over the training rows
    coefficients: Tensor  # (t, k)
    features: Tensor  # (t, u)
    variances: Tensor  # (t,), without the scale
    prior_variances: Tensor


class Regressor:
    """One member's training rows. Cost: O(k^3 + k^2 u) a new row with k neighbours, whatever their number.

    Args:
        problem: Its noise is that of what is conditioned on: zero for latent values.
        search: None for no neighbours.
        count: The nearest rows to take.
        is_plain: Whether to take those alone, and in full.
    """

    def __init__(
        self,
        problem: Problem,
        search: Neighborhoods | None,
        count: int,
        knots: Knots | None = None,
        *,
        is_plain: bool = False,
    ) -> None:
        self.problem, self.knots, self._search = problem, knots, search
        self._count, self._is_plain = min(count, len(problem.x)), is_plain

    def __str__(self) -> str:
        if self._search is None:
            return "from all rows"
        return f"from the {self._count} nearest rows and {0 if self.knots is None else self.knots.rank} knots"

    def chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        """The rows of `x`, `(t, d)`, in parts whose neighbours are largely the same."""
        require_small(
            (min(len(x), ROWS_PER_CHUNK), self._count, self._count),
            "This prediction",
            "Use fewer neighbours.",
        )
        if len(x) <= ROWS_PER_CHUNK:
            return (torch.arange(len(x), device=x.device),)
        return PointSet(self.problem.kernel.metric(x)).spatial_order.split(ROWS_PER_CHUNK)

    def regress(self, x: Tensor) -> Local:
        """For one chunk."""
        own = torch.arange(len(x), device=x.device).unsqueeze(-1)
        found, pattern, weights, features, priors, nuggets = self._factor(x, own, None)
        whitened = weights.new_empty(len(x), 0) if features is None else multiply(pattern, weights, features)
        first = weights[:, :1]
        # The nugget served the factorisation only.
        variances = (first[:, 0] ** -2 - nuggets).maximum(LEAST_VARIANCE * priors + TINY)
        return Local(Pattern.from_padded(found), -weights[:, 1:] / first, whitened / first, variances, priors)

    def link(self, x: Tensor, table: Tensor, added: Tensor, fading: Tensor) -> Tensor:
        """The weights of each first entry of `table` on the new rows after it, given the data as well.

        Args:
            x: All new rows, `(t, d)`.
            table: `(chunk, k)`: rows of `x`, padded with -1.
            added: `(chunk, k)`: noise on each.
            fading: `(chunk, k)`: as from `faded_union`.
        """
        weights = self._factor(x, table, (added, fading))[2]
        return weights[:, : table.shape[1]].where(table >= 0, 0.0)

    def _factor(
        self, x: Tensor, table: Tensor, extras: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Pattern, Tensor, Tensor | None, Tensor, Tensor]:
        kernel, train_x, noise, scale = self.problem
        found, fading = self._neighbors(x[table[:, 0]])
        added, own_fading = extras or (fading.new_zeros(table.shape),) * 2
        joined = torch.cat([table, (found + len(x)).where(found >= 0, -1)], 1)
        diagonal = torch.cat([added, (noise[found] / scale).double()], 1)
        fading = torch.cat([own_fading, fading], 1)
        if table.shape[1] > 1:
            moves = (joined < 0).byte().argsort(dim=1, stable=True)
            joined, diagonal, fading = (part.gather(1, moves) for part in (joined, diagonal, fading))
        used, pattern = compacted(joined, len(x) + len(train_x))
        is_new = used < len(x)
        both = torch.cat([x[used[is_new]], train_x[used[~is_new] - len(x)]])
        variances, features = kernel.variances(both), features_at(self.knots, both)
        nuggets, priors = latent_nugget(variances)[pattern.indices], variances.double()[pattern.indices]
        diagonal = diagonal.maximum(nuggets) + (diagonal + FADING_NOISE * priors) * fading
        weights = conditional_weights(kernel, both, diagonal, pattern, features, num_rows_in_all=len(train_x))
        return found, pattern, weights, features, priors[:, 0], nuggets[:, 0]

    def _neighbors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The training rows for each of `x`, padded with -1, and their fading factors."""
        kernel, train_x, search = self.problem.kernel, self.problem.x, self._search
        if search is None:
            return x.new_empty(len(x), 0, dtype=torch.int64), x.new_empty(len(x), 0, dtype=torch.float64)
        # A metric centres its inputs, so a training row goes along to tell by how much.
        with torch.no_grad():
            metrics = kernel.metrics(torch.cat([train_x[:1], x]))
        queries = [
            new[1:] - new[0] + points.points[0] for new, points in zip(metrics, search.sets, strict=False)
        ]
        limits = search.order.new_full((len(x),), len(train_x))
        lists = search.search(queries, limits, self._count, 0 if self._is_plain else room_beside(self._count))
        # With several outputs a list is not ordered by distance alone, since each is sure of a share.
        fading = [
            None
            if self._is_plain
            or rows.shape[1] >= len(train_x)
            or isinstance(search.sets[metric], OutputPointSet)
            else metric
            for metric, rows in lists
        ]
        return faded_union(self.problem, x, train_x, [part.rows for part in lists], fading)


def faded_union(
    problem: Problem, x: Tensor, others: Tensor, lists: list[Tensor], metrics: Sequence[int | None]
) -> tuple[Tensor, Tensor]:
    """The distinct rows of several lists, each with the least of its factors on added noise.

    A list holds rows of `others`, from the nearest to each of `x` on, in one of the kernel's `metrics`. Its
    factors are zero for most, and grow without bound towards its last distance. They are all zero if the
    list is not full, or its last distances are equal, or it has no metric.
    """
    joined, widths = torch.cat(lists, 1), [rows.shape[1] for rows in lists]
    factors, (table, columns) = joined.new_zeros(joined.shape, dtype=torch.float64), union(joined)
    tails = [
        (metric, range(stop - min(width, 2 + int(FADING_SHARE * width)), stop))
        for metric, width, stop in zip(metrics, widths, accumulate(widths), strict=True)
        if metric is not None and width > 1
    ]
    if tails:
        # For each entry of a tail: its column, its metric, and how far off the tail's two ends lie.
        layout = [(k, metric, tail[0] - k, tail[-1] - k) for metric, tail in tails for k in tail]
        own, metric, *steps = torch.tensor(layout, device=x.device).unbind(1)
        entries, rows = torch.arange(len(own), device=x.device), joined[:, own]
        points = torch.cat([x.unsqueeze(1), others[rows]], 1)
        parts = (part.unflatten(0, points.shape[:2]) for part in problem.kernel.metrics(points.flatten(0, 1)))
        distances = torch.stack([(part[:, 1:] - part[:, :1]).square().sum(-1) for part in parts], -1)
        factors[:, own] = _fading(rows, distances[:, entries, metric], *(entries + step for step in steps))
    least = torch.zeros_like(factors).scatter_reduce(1, columns, factors, "amin", include_self=False)
    return table, least[:, : table.shape[1]]


def _fading(rows: Tensor, distances: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """From squared distances, and for each of their columns the `first` and `last` one of its tail."""
    start = distances[:, first]
    span = distances[:, last] - start
    is_fading = (rows[:, last] >= 0) & (span > 1e-7 * start)
    share = ((distances - start) / span.where(is_fading, torch.inf)).clamp(0, 1)
    return (share / (1 + 1e-3 - share)) ** 4

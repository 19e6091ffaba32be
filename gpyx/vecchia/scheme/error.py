"""How far an approximation is from the exact GP, estimated on a sample of rows and without the targets.

The Kullback-Leibler divergence of response Vecchia is half the sum of log(d / d*), where d is a row's
variance given its neighbours and d* that given all earlier rows. Two far richer sets stand in for those: what
the second gains over the first, which has half its size, is taken to remain beyond it as well.
"""

from functools import cached_property

import torch
from torch import Tensor

from gpyx.vecchia.backends.choice import MAX_COMPILED_WIDTH
from gpyx.vecchia.backends.pattern import Pattern, compacted
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.conditionals import conditional_weights, latent_nugget
from gpyx.vecchia.graph.neighborhoods import Neighborhoods, union
from gpyx.vecchia.scheme.knots import Knots, features_at

NUM_PROBES = 96

NEAREST_SHARE = 0.6
"""Of a rich set. The rest come from other scales and metrics."""


class Probes:
    """Sampled rows, on which approximations with m neighbours are tried. Cost: O(n) and 200 wide blocks.

    Attributes:
        rows: `(p,)`.
    """

    def __init__(self, problem: Problem, search: Neighborhoods, m: int) -> None:
        self._problem, self._search, self._m = problem, search, m
        n, count = len(problem.x), min(NUM_PROBES, len(problem.x))
        # Early rows have the largest errors, so more of them are sampled, with less weight each.
        steps = (torch.arange(count, dtype=torch.float64, device=problem.x.device) + 0.5) / count
        self._positions, self._weights = (n * steps.square()).long(), 2 * steps / count
        self.rows = search.order[self._positions]

    def error(self, knots: Knots | None, *neighbors: Tensor) -> list[float]:
        """In nats a row, for each table `(p, m)` of the probes' neighbours. The first joins the rich sets."""
        rich = [union(torch.cat([neighbors[0], table], -1))[0] for table in self._rich_sets]
        variances = conditional_variances(self._problem, knots, self.rows, [*rich, *neighbors])
        half, whole, *own = (self._weights @ part.log() / 2 for part in variances)
        return [float((each - whole).clamp_min(0) + (half - whole).clamp_min(0)) for each in own]

    @cached_property
    def _rich_sets(self) -> list[Tensor]:
        size = max(MAX_COMPILED_WIDTH - 1 - self._m, 3 * self._m)
        sizes = [(int(NEAREST_SHARE * each), int((1 - NEAREST_SHARE) * each)) for each in (size // 2, size)]
        return [self._search.around(self.rows, self._positions, *each) for each in sizes]


@torch.no_grad()
def conditional_variances(
    problem: Problem, knots: Knots | None, rows: Tensor, tables: list[Tensor], *, is_latent: bool = False
) -> list[Tensor]:
    """Of `rows`, `(p,)`, given the knots and the observations that each table lists, without the scale."""
    tables = [torch.cat([rows.unsqueeze(-1), table], -1) for table in tables]
    widths = [table.shape[1] for table in tables]
    used, joined = compacted(torch.cat(tables, -1), len(problem.x))
    kernel, x, noise, scale = problem.take(used)
    features, nuggets, result = features_at(knots, x), latent_nugget(kernel.variances(x)), []
    for table, indices in zip(tables, joined.indices.split(widths, -1), strict=True):
        pattern = Pattern.from_padded(indices.where(table >= 0, -1))
        diagonal = (nuggets + noise / scale)[indices]
        if is_latent:
            diagonal[:, 0] = nuggets[indices[:, 0]]
        weights = conditional_weights(kernel, x, diagonal, pattern, features, num_rows_in_all=len(problem.x))
        result.append(weights[:, 0] ** -2)
    return result

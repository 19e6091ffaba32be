"""Rows at one location, as one site with less noise.

They tell about the function only through their weighted mean, and their scatter about it is pure noise. So
merging them is exact, and keeps a few locations with many readings from filling every conditioning set.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpyx.kernels.tree import select_active_dims
from gpyx.observations.smoothers import Locations
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.conditionals import latent_nugget

_ROWS_FOR_NUGGET = 256


class Sites(NamedTuple):
    first: Tensor  # (s,): a row of each site, ascending
    of_row: Tensor  # (n,)

    @classmethod
    def find(cls, problem: Problem) -> Sites | None:
        """None if no row repeats. Cost: O(n log n) a column."""
        of_row, size = Locations.of(_locations(problem))
        rows = torch.arange(len(of_row), device=of_row.device)
        if size == len(rows):
            return None
        return cls(rows[:size].scatter_reduce(0, of_row, rows, "amin", include_self=False), of_row)

    def fits(self, problem: Problem) -> bool:
        """Whether each site's rows still coincide."""
        x = _locations(problem)
        return torch.equal(x[self.first[self.of_row]], x)

    def on(self, device: torch.device) -> Sites:
        return Sites(self.first.to(device), self.of_row.to(device))


class Merged:
    """A problem over its sites. Without `sites` each row is one. Columns are float64, `(*batch, n, k)`.

    Attributes:
        problem: With one row a site.
        precisions: Of the original rows, `(n,)`; ones if there is nothing to merge.
    """

    def __init__(self, problem: Problem, sites: Sites | None) -> None:
        self.problem, self._sites = problem, sites
        self.precisions = torch.ones_like(problem.noise, dtype=torch.float64)
        if sites is not None:
            kernel, x, noise, scale = problem
            floor = scale * latent_nugget(kernel.variances(x[sites.first[:_ROWS_FOR_NUGGET]])).mean()
            self.precisions = 1 / noise.double().maximum(floor)
            self._totals = self.precisions.new_zeros(len(sites.first)).index_add(
                0, sites.of_row, self.precisions
            )
            self.problem = Problem(kernel, x[sites.first], 1 / self._totals, scale)

    def means(self, columns: Tensor) -> Tensor:
        """`(*batch, s, k)`."""
        if self._sites is None:
            return columns
        zeros = columns.new_zeros(*columns.shape[:-2], len(self._totals), columns.shape[-1])
        sums = zeros.index_add(-2, self._sites.of_row, columns * self.precisions.unsqueeze(-1))
        return sums / self._totals.unsqueeze(-1)

    def scatter(self, columns: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """What the scatter about the means adds to the inverse Gram matrix and to the log-determinant."""
        if self._sites is None:
            return 0.0, 0.0
        deviations = columns - self.means(columns)[..., self._sites.of_row, :]
        gram = deviations.mT @ (deviations * self.precisions.unsqueeze(-1))
        return gram, self._totals.log().sum() - self.precisions.log().sum()


def _locations(problem: Problem) -> Tensor:
    return select_active_dims(problem.kernel.kernel, problem.x.detach())

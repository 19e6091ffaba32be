"""The error of a low-rank model in gaps, measured by leaving out blocks of its training rows.

Such a model takes what its features miss to be independent between rows. Where that is fine detail of the
function, it is not: the weights then follow it, and their posterior is far too narrow. Among the data this
does no harm, but in a gap the prediction swings with the weights. How far the weights move without each block
shows by how much.
"""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from gpyx.linalg.low_rank import TINY
from gpyx.linalg.triangular import identity_like

WEIGHTS_PER_BLOCK, MIN_BLOCKS, MAX_BLOCKS = 8, 4, 64

CHANCE_DEVIATIONS = 3
"""Under the model the shifts add up to about a chi-square variable. So much above its mean is chance."""

_LEAST_PRECISION = 1e-8
"""The share of the weights' precision that is taken to be left without a block. Less is rounding."""


class GapErrors(NamedTuple):
    """In terms of weights whose posterior covariance is the identity.

    Attributes:
        shifts: `(u, blocks)`: a root of the weights' covariance beyond what the model expects.
        usual: The variance that the weights give a training row, on average.
    """

    shifts: Tensor
    usual: Tensor

    def widened(self, factor: Tensor) -> Tensor:
        """A posterior's factor, `(*batch, t, u)`, with a column for each block. They fade among the data."""
        variances = factor.square().sum(-1, keepdim=True)
        gate = (1 - self.usual / variances.clamp_min(TINY)).clamp_min(0)
        return torch.cat([factor, gate * (factor @ self.shifts)], -1)


@torch.no_grad()
def gap_errors(
    points: Tensor, rank: int, fitted: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
) -> GapErrors | None:
    """None if the weights move no more than the model expects. Cost: O(n u^2 + blocks u^3).

    Args:
        points: `(n, k)`: the training rows in the kernel's metric.
        rank: The number of weights, u.
        fitted: For some row numbers: the posterior's factor, the residuals, and their variances under the
            model, all in float64.
    """
    shifts, observed, expected, precision = [], 0.0, 0.0, 0.0
    for rows in compact_blocks(points, rank):
        factor, residuals, variances = fitted(rows)
        weighted = factor.mT / variances
        gram, score = weighted @ factor, weighted @ residuals
        shifts.append(_shift(gram, score))
        observed, expected = observed + float(score @ shifts[-1]), expected + float(gram.trace())
        precision += float(variances.reciprocal().sum())
    chance = expected + CHANCE_DEVIATIONS * sqrt(2 * expected)
    if observed <= chance:
        return None
    root = torch.stack(shifts, -1) * sqrt(1 - chance / observed)
    return GapErrors(root, root.new_tensor(expected / precision))


def _shift(gram: Tensor, score: Tensor) -> Tensor:
    """inv(I - gram) score: how far the weights move when the rows with these sums are left out."""
    rest = (1 + _LEAST_PRECISION) * identity_like(gram) - gram
    factor, has_failed = torch.linalg.cholesky_ex(rest)
    if not has_failed:
        return torch.cholesky_solve(score.unsqueeze(-1), factor)[:, 0]
    # The lowest eigenvalue shows how large the rounding is.
    values, directions = torch.linalg.eigh(rest)
    return directions @ (score @ directions / values.clamp_min(_LEAST_PRECISION + 10 * values[0].abs()))


def compact_blocks(points: Tensor, rank: int) -> list[Tensor]:
    """Sets of rows of about equal size, for a model of this rank. Ties stay together, in any row order."""

    def split(rows: Tensor, count: int) -> list[Tensor]:
        if count == 1 or len(rows) == 1:
            return [rows]
        values = points[rows, points[rows].std(0).argmax()]
        cut = values.kthvalue(max(1, len(rows) * (count // 2) // count)).values
        is_low = values <= cut if cut < values.max() else values < cut
        if not is_low.any():
            return [rows]
        return split(rows[is_low], count // 2) + split(rows[~is_low], count - count // 2)

    count = min(max(rank // WEIGHTS_PER_BLOCK, MIN_BLOCKS), MAX_BLOCKS)
    return split(torch.arange(len(points), device=points.device), count)

"""The global part of the process: what its values at a few rows explain (Gyger, Furrer and Sigrist 2025)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.linalg.triangular import lower_inverse
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.covariance import MemberKernel

NUGGET = 1e-8
"""The share of its variance that a knot leaves unexplained, which keeps the rest clear of rounding."""

ROWS_PER_KNOT, MIN_POOL = 8, 4096
"""Knots are drawn from a random pool of this many rows for each."""

_DRAWS_PER_ROUND = 32
_ALIGNMENT = 8


class Knots:
    """Features V with V V' = K_xz inv(K_zz + diag(noise)) K_zx, for `points` Z, `(u, d)`. Cost: O(u^3)."""

    def __init__(self, kernel: MemberKernel, points: Tensor, noise: Tensor | None = None) -> None:
        self._kernel, self._points, self.rank = kernel, points, len(points)
        matrix = kernel.cross(points, points)
        added = NUGGET * matrix.diagonal() if noise is None else noise
        # Zero features round the count up to whole SIMD vectors.
        self.whitener = pad(
            lower_inverse(jittered_cholesky(matrix + added.diag())[0]), (0, 0, 0, -len(points) % _ALIGNMENT)
        )

    @classmethod
    def at(cls, problem: Problem, rows: Tensor) -> Knots | None:
        return cls(problem.kernel, problem.x[rows]) if len(rows) else None

    def features(self, x: Tensor) -> Tensor:
        """V at `(n, d)`: `(n, u)`, in float64. Cost: O(n u^2)."""
        return self._kernel.cross(self._points, x).mT @ self.whitener.mT


def features_at(knots: Knots | None, x: Tensor) -> Tensor | None:
    return None if knots is None else knots.features(x)


class KnotSequence:
    """A Cholesky factorisation whose pivots are drawn in proportion to the variance that is left.

    It suits any kernel, and ends when nothing is left. Cost: O(pool u^2) for the first u knots.

    Args:
        order: The rows in an order that does not depend on the caller's, so that the draws do not either.
    """

    def __init__(self, problem: Problem, order: Tensor, most: int) -> None:
        self._rounds, self._rows = _rounds(problem, order, most), order[:0]

    @torch.no_grad()
    def first(self, count: int) -> Tensor:
        """The rows of that many knots, or of all that there are."""
        while len(self._rows) < count and (more := next(self._rounds, None)) is not None:
            self._rows = torch.cat([self._rows, more])
        return self._rows[:count]


def _rounds(problem: Problem, order: Tensor, most: int) -> Iterator[Tensor]:
    generator = np.random.default_rng(0)
    positions = generator.permutation(len(order))[: max(MIN_POOL, ROWS_PER_KNOT * most)]
    pool = order[torch.from_numpy(positions).to(order.device)]
    kernel, x, noise, _ = problem.take(pool)
    variances = kernel.variances(x).double()
    # A row with far more noise than most tells little, so knots need not explain it.
    worth = (noise.median() / noise).nan_to_num(1.0).clamp(NUGGET, 1)
    features, left = variances.new_empty(0, len(pool)), variances.clone()
    while (chances := (worth * left * (left > 10 * NUGGET * variances)).cpu().numpy()).any():
        draws = generator.choice(len(pool), _DRAWS_PER_ROUND, p=chances / chances.sum())
        rows = torch.from_numpy(draws).to(pool.device)
        covariances = kernel.cross(x[rows], x) - features[:, rows].mT @ features
        block = covariances[:, rows] + (NUGGET * variances[rows]).diag()
        kept = _accepted(block.cpu().numpy(), draws, generator)
        lower = jittered_cholesky(block[kept][:, kept])[0]
        new = torch.linalg.solve_triangular(lower, covariances[kept], upper=False)
        features, left = (
            torch.cat([features, new]),
            (left - new.square().sum(0)).index_fill(0, rows[kept], 0.0),
        )
        yield pool[rows[kept]]


def _accepted(block: np.ndarray, draws: np.ndarray, generator: np.random.Generator) -> list[int]:
    """Keep each draw with the share of its variance that those kept before it leave, as if drawn in turn."""
    bars, kept = block.diagonal() * generator.uniform(1e-3, 1, len(block)), list[int]()
    for k, bar in enumerate(bars):
        if not kept or (block[k, k] > bar and draws[k] not in draws[kept]):
            kept.append(k)
            block = block - np.outer(block[k], block[k] / block[k, k])
    return kept

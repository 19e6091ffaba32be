"""The global part of the process: what its values at a few rows explain (Gyger, Furrer and Sigrist 2025)."""

from collections.abc import Iterator
from copy import copy
from heapq import merge
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpyx.kernels.cross import term_covariance
from gpyx.linalg.low_rank import jittered_cholesky
from gpyx.linalg.single import single_product, whitens_in_single
from gpyx.linalg.tall import gram, whitened_rows
from gpyx.linalg.triangular import lower_inverse
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.covariance import MemberKernel

NUGGET = 1e-8
"""The share of its variance that a knot leaves unexplained, which keeps the rest clear of rounding."""

LEAST_NUGGET, NUGGET_PER_SQUARE = 1e-12, 1e-14
"""For a term of a sum: a trend's variance can be 10^8 times the others', which must not drown in what is left
of it. Its rounding grows with the points' squared distance from their centre, in lengthscales."""

ROWS_PER_KNOT, MIN_POOL = 8, 4096
"""Knots are drawn from a random pool of this many rows for each."""

_DRAWS_PER_ROUND = 32
_ALIGNMENT = 8


class Knots:
    """Features V with V V' = K_xz inv(K_zz + diag(noise)) K_zx, summed over parts of the kernel. O(u^3).

    Args:
        points: Z, `(u, d)`, for each part: 0 is the whole kernel, and t + 1 its stationary term t.
    """

    _is_single = False

    def __init__(self, kernel: MemberKernel, points: dict[int, Tensor], noise: Tensor | None = None) -> None:
        self._kernel, self._points, self.rank = kernel, points, sum(map(len, points.values()))
        matrix = torch.block_diag(*(_cross(kernel, part, own, own) for part, own in points.items()))
        self.variance = matrix.diagonal().mean().detach()
        if noise is None:
            shares = torch.cat([_nugget(kernel, part, own).expand(len(own)) for part, own in points.items()])
            noise = shares * matrix.diagonal()
        # Zero features round the count up to whole SIMD vectors.
        self.whitener = pad(
            lower_inverse(jittered_cholesky(matrix + noise.diag())[0]), (0, 0, 0, -self.rank % _ALIGNMENT)
        )

    @classmethod
    def at(cls, problem: Problem, codes: Tensor) -> Knots | None:
        """A code is a row, plus n times its part."""
        if not len(codes):
            return None
        parts, points = codes // len(problem.x), problem.x[codes % len(problem.x)]
        return cls(problem.kernel, {part: points[parts == part] for part in parts.unique().tolist()})

    def in_single(self, noise: Tensor) -> Knots | None:
        """These knots with float32 products, unless the rounding would show beside the rows' `noise`."""
        single = copy(self)
        single._is_single = True
        return single if whitens_in_single(self.whitener, self.variance, noise) else None

    def features(self, x: Tensor) -> Tensor:
        """V at `(n, d)`: `(n, u)`, in float64. Cost: O(n u^2)."""
        first, *others = (_cross(self._kernel, part, own, x) for part, own in self._points.items())
        wide = torch.cat([first, *others]) if others else first
        if self._is_single:
            return single_product(wide.mT, self.whitener.mT)
        return whitened_rows(self.whitener[: self.rank], wide, len(self.whitener))

    def gram(self, features: Tensor) -> Tensor:
        """`features.T @ features`, for `(n, u)`."""
        return single_product(features.mT, features) if self._is_single else gram(features)


def _cross(kernel: MemberKernel, part: int, points: Tensor, x: Tensor) -> Tensor:
    return (
        kernel.pick(term_covariance(kernel.kernel, part - 1, points, x), 2)
        if part
        else kernel.cross(points, x)
    )


@torch.no_grad()
def _nugget(kernel: MemberKernel, part: int, points: Tensor) -> Tensor:
    if not part:
        return points.new_full((), NUGGET, dtype=torch.float64)
    squares = (kernel.terms(points) or [])[part - 1].coordinates.square().sum(-1)
    return (NUGGET_PER_SQUARE * squares.max()).clamp(LEAST_NUGGET, NUGGET)


def features_at(knots: Knots | None, x: Tensor) -> Tensor | None:
    return None if knots is None else knots.features(x)


class KnotSequence:
    """A Cholesky factorisation whose pivots are drawn in proportion to the variance that is left.

    It suits any kernel, and ends when nothing is left. Cost: O(pool u^2) for the first u knots.

    Args:
        order: The rows in an order that does not depend on the caller's, so that the draws do not either.
        by_term: Whether each term of a sum gets knots of its own. A smooth term is then explained in full,
            where the value of the whole sum at a knot would be blurred by the rough ones.
    """

    def __init__(self, problem: Problem, order: Tensor, most: int, *, by_term: bool = False) -> None:
        count = len(problem.kernel.terms(problem.x[:1]) or ()) if by_term else 0
        streams = [
            _pivots(problem, part, order, most) for part in (range(1, count + 1) if count > 1 else [0])
        ]
        self._pivots, self._codes, self._device = merge(*streams, reverse=True), list[int](), order.device

    @torch.no_grad()
    def first(self, count: int) -> Tensor:
        """The codes of that many knots, or of all that there are."""
        self._codes += [code for _, code in islice(self._pivots, max(count - len(self._codes), 0))]
        return torch.tensor(self._codes[:count], dtype=torch.long, device=self._device)


def _pivots(problem: Problem, part: int, order: Tensor, most: int) -> Iterator[tuple[float, int]]:
    """Each knot's priority among those of all parts, and its code.

    That is the variance which it explains, times the share that this is of what was left. The share is tiny
    for a rough term, which neighbours serve well; a forecast needs next to nothing left of the smooth ones.
    """
    generator = np.random.default_rng(0)
    positions = generator.permutation(len(order))[: max(MIN_POOL, ROWS_PER_KNOT * most)]
    pool = order[torch.from_numpy(positions).to(order.device)]
    kernel, x, noise, _ = problem.take(pool)
    variances = (
        _cross(kernel, part, x[:1], x[:1]).expand(1, len(x))[0] if part else kernel.variances(x).double()
    )
    # A row with far more noise than most tells little, so knots need not explain it.
    worth = (noise.median() / noise).nan_to_num(1.0).clamp(NUGGET, 1)
    features, left = variances.new_empty(0, len(pool)), variances.clone()
    nuggets = _nugget(kernel, part, x) * variances
    while (chances := (worth * left * (left > 10 * nuggets)).cpu().numpy()).any():
        draws = generator.choice(len(pool), _DRAWS_PER_ROUND, p=chances / chances.sum())
        rows = torch.from_numpy(draws).to(pool.device)
        covariances = _cross(kernel, part, x[rows], x) - features[:, rows].mT @ features
        block = covariances[:, rows] + nuggets[rows].diag()
        kept = _accepted(block.cpu().numpy(), draws, generator)
        lower = jittered_cholesky(block[kept][:, kept])[0]
        new = torch.linalg.solve_triangular(lower, covariances[kept], upper=False)
        explained, total = new.square(), left.sum()
        features, left = torch.cat([features, new]), (left - explained.sum(0)).index_fill(0, rows[kept], 0.0)
        gains = explained.sum(1).flip(0).cummax(0).values.flip(0).square() / total
        yield from zip(gains.tolist(), (pool[rows[kept]] + part * len(problem.x)).tolist(), strict=True)


def _accepted(block: np.ndarray, draws: np.ndarray, generator: np.random.Generator) -> list[int]:
    """Keep each draw with the share of its variance that those kept before it leave, as if drawn in turn."""
    bars, kept = block.diagonal() * generator.uniform(1e-3, 1, len(block)), list[int]()
    for k, bar in enumerate(bars):
        if not kept or (block[k, k] > bar and draws[k] not in draws[kept]):
            kept.append(k)
            block = block - np.outer(block[k], block[k] / block[k, k])
    return kept

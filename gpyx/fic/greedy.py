"""Greedy rules for inducing points: a Cholesky factorisation of the kernel matrix, whose pivots they pick."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.kernels.cross import cross_kernel
from gpyx.linalg.tall import gram

RESOLVED = 1e-10
"""A smaller share of the kernel's variance is rounding error."""

TIE = 1e-9
"""Scores that differ by a smaller share are equal."""

POOL_PER_POINT, MIN_POOL, MAX_SPARE = 6, 256, 4000
"""The rows among which `"likelihood"` chooses: so many for each point, and at most `MAX_SPARE` too many."""

SURPLUS = 0.6
"""The share of further points that it takes and then drops. Later points make many early ones redundant."""

MAX_GAP_COLUMNS = 3
"""Up to here the points can cover the data. No surplus is then taken, since those to be dropped are the ones
in calm regions, without which FIC is too sure of itself in gaps."""

SQUARED_JITTER = 1e-12
"""Relative. Products of kernel values over the rows have the square of the kernel matrix's condition."""

_ROWS_PER_CHUNK = 2048


class _Factorisation:
    """The first `size` rows of a matrix's pivoted factor, and what they leave of its `diagonal`."""

    def __init__(self, diagonal: Tensor, size: int) -> None:
        self.left, self._rows, self._count = diagonal.clone(), diagonal.new_empty(size, len(diagonal)), 0

    def next_rows(self, pivots: Tensor, entries: Tensor, added: Tensor | float = 0.0) -> Tensor:
        """For each of `pivots`, if it came next. The matrix's `entries` in those rows are overwritten."""
        known = self._rows[: self._count]
        entries.addmm_(known[:, pivots].mT, known, alpha=-1)
        return entries.mul_((self.left[pivots] + added).rsqrt().unsqueeze(-1))

    def inverse_at(self, pivots: Tensor) -> Tensor:
        """The inverse of the matrix among all the pivots so far, which are given in their order."""
        return torch.cholesky_inverse(self._rows[: self._count, pivots].mT.tril())

    def add(self, row: Tensor) -> None:
        self._rows[self._count] = row
        self.left.sub_(row.square()).clamp_min_(0)
        self._count += 1


class _Search(ABC):
    """Chooses up to `size` of the first `num_distinct` rows of `x`, `(n, d)`."""

    def __init__(self, kernel: Kernel, x: Tensor, num_distinct: int, size: int) -> None:
        self._kernel, self._x, self._num_distinct, self._size = kernel, x, num_distinct, size
        self._variances = cross_kernel(kernel, x[:1], x).evaluate()[1]
        self._prior = _Factorisation(self._variances, size)

    def run(self, num_candidates: int, tolerance: float, generator: np.random.Generator) -> Tensor:
        """Return the positions of the chosen rows."""
        is_free, chosen, left = np.ones(self._num_distinct, dtype=bool), list[int](), self._prior.left
        while len(chosen) < self._size and left.sum() > tolerance * self._variances.sum():
            # A row that the chosen ones explain to rounding would give a pivot of noise.
            is_free &= (left > RESOLVED * self._variances)[: len(is_free)].cpu().numpy()
            if not len(free := np.flatnonzero(is_free)):
                break
            candidates = generator.choice(free, min(num_candidates, len(free)), replace=False)
            chosen.append(int(self._add_best(torch.from_numpy(candidates).to(left.device))))
            is_free[chosen[-1]] = False
        return torch.tensor(chosen, dtype=torch.int64, device=left.device)

    @abstractmethod
    def _add_best(self, candidates: Tensor) -> Tensor:
        """Make one of them the next pivot, and return it."""

    def _covariances(self, rows: Tensor) -> Tensor:
        return cross_kernel(self._kernel, self._x[rows], self._x).block(slice(None)).values

    def _resolvable(self, noise: Tensor) -> Tensor:
        return noise.maximum(RESOLVED * self._variances.mean())


class _Trace(_Search):
    """Cost: O(n u^2) for each candidate of a step."""

    def _add_best(self, candidates: Tensor) -> Tensor:
        rows = self._prior.next_rows(candidates, self._covariances(candidates))
        best = _first_best(torch.linalg.vector_norm(rows, dim=-1))
        self._prior.add(rows[best[0]])
        return candidates[best]


class _Entropy(_Search):
    """The pivots include the noise, so what they leave is the posterior variance. Cost: O(n u^2)."""

    def __init__(self, kernel: Kernel, x: Tensor, num_distinct: int, size: int, noise: Tensor) -> None:
        super().__init__(kernel, x, num_distinct, size)
        self._noise = self._resolvable(noise)

    def _add_best(self, candidates: Tensor) -> Tensor:
        best = candidates[_first_best(self._prior.left[candidates] / self._noise[candidates])]
        self._prior.add(self._prior.next_rows(best, self._covariances(best), self._noise[best])[0])
        return best


class _Likelihood(_Search):
    """With points Z, the subset of regressors has 2 log p = b' inv(A) b - log|A| + log|K| + a constant.

    Here K = k(Z, Z), A = K + k(Z, x) k(x, Z) / noise and b = k(Z, x) y / noise. The rows are summed once,
    for a pool of p candidates; A is then factored along with K. Cost: O(n p^2 + p u^2).
    """

    def __init__(
        self, kernel: Kernel, x: Tensor, num_distinct: int, size: int, noise: Tensor, y: Tensor
    ) -> None:
        pool = x[: min(num_distinct, max(POOL_PER_POINT * size, MIN_POOL), size + MAX_SPARE)]
        surplus = int(SURPLUS * size) if x.shape[-1] > MAX_GAP_COLUMNS else 0
        self._wanted, size = size, min(size + surplus, len(pool))
        super().__init__(kernel, pool, len(pool), size)
        self._matrix = cross_kernel(kernel, pool, pool).evaluate()[0]
        self._products = self._variances.new_zeros(len(pool), len(pool))
        self._mixed, weights = torch.zeros_like(self._variances), self._resolvable(noise).rsqrt()
        for own_x, own_y, own in zip(*(part.split(_ROWS_PER_CHUNK) for part in (x, y, weights)), strict=True):
            columns = cross_kernel(kernel, pool, own_x).evaluate()[0].mul_(own)
            self._products += gram(columns.mT)
            self._mixed += columns @ (own * own_y)
        self._products.diagonal().mul_(1 + SQUARED_JITTER)
        self._posterior = _Factorisation(self._variances + self._products.diagonal(), size)

    def run(self, num_candidates: int, tolerance: float, generator: np.random.Generator) -> Tensor:
        mixed = self._mixed.clone()
        chosen = super().run(num_candidates, tolerance, generator)
        return chosen if len(chosen) <= self._wanted else self._without_surplus(chosen, mixed[chosen])

    def _without_surplus(self, chosen: Tensor, mixed: Tensor) -> Tensor:
        """Drop the point whose loss costs least, again and again. Cost: O(u^3)."""
        count = len(chosen) - self._wanted
        inverses = self._posterior.inverse_at(chosen), self._prior.inverse_at(chosen)
        # Dropping a point is a Cholesky step on each inverse.
        posterior, prior = (_Factorisation(inverse.diagonal(), count) for inverse in inverses)
        weights, is_kept = inverses[0] @ mixed, torch.ones_like(chosen, dtype=torch.bool)
        for _ in range(count):
            losses = weights.square() / posterior.left + (posterior.left / prior.left).log()
            # Ties, and losses that rounding has swallowed, go to the point that was chosen last.
            worst = (
                len(chosen) - 1 - _first_best(-losses.nan_to_num(0, 0, 0).where(is_kept, torch.inf).flip(0))
            )
            (row,) = posterior.next_rows(worst, inverses[0][worst])
            weights -= row * weights[worst] * posterior.left[worst].rsqrt()
            posterior.add(row)
            prior.add(prior.next_rows(worst, inverses[1][worst])[0])
            is_kept[worst] = False
        return chosen[is_kept]

    def _add_best(self, candidates: Tensor) -> Tensor:
        prior, posterior, mixed = self._prior, self._posterior, self._mixed
        # Only rounding could make a pivot of A less than that of K.
        pivots = posterior.left.clamp_min_(prior.left)[candidates]
        gains = mixed[candidates].square() / pivots - (pivots / prior.left[candidates]).log()
        covariances = self._matrix[best := candidates[_first_best(gains)]]
        (row,) = posterior.next_rows(best, covariances + self._products[best])
        mixed -= row * mixed[best] * posterior.left[best].rsqrt()
        posterior.add(row)
        prior.add(prior.next_rows(best, covariances)[0])
        return best


SEARCHES: dict[str, type[_Search]] = {"sgma": _Trace, "entropy": _Entropy, "likelihood": _Likelihood}


def _first_best(scores: Tensor) -> Tensor:
    """The place, `(1,)`, of the first of the highest scores, so that rounding does not decide a tie."""
    highest = scores.max()
    return (scores >= highest - TIE * highest.abs()).int().argmax(0, keepdim=True)

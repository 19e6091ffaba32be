"""The exact GP: all of its posterior for a few rows, and its mean by conjugate gradients for many."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from gpytorch import settings
from torch import Tensor

from gpyx.guards.adjoints import recomputed
from gpyx.guards.checks import require_small
from gpyx.kernels.cross import CrossKernel, cross_kernel
from gpyx.linalg.iterative import conjugate_gradients
from gpyx.vecchia.backends import choice
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.conditionals import joined_terms
from gpyx.vecchia.factor.operator import one_by_one, side_by_side
from gpyx.vecchia.predict.posterior import Marginals, MemberPosterior
from gpyx.vecchia.predict.regression import Regressor
from gpyx.vecchia.scheme.knots import Knots
from gpyx.vecchia.scheme.operator import Covariance

MAX_CG_ROWS = 2**18
"""One step then evaluates 34 billion kernel entries, which takes one to three minutes."""

_STRIP_ROWS = 512
_ENTRIES_PER_PRODUCT = 2**22


class DensePosterior(MemberPosterior):
    """Every row is a knot, with its noise. What these leave of the kernel is the posterior covariance."""

    def __init__(self, problem: Problem, targets: Tensor) -> None:
        kernel, x, noise, scale = problem
        require_small((len(x), len(x)), "A prediction from all rows", "Use fewer neighbours.")
        self._knots = Knots(kernel, {0: x}, (noise / scale).double())
        mean = self._knots.whitener @ targets / scale.double().sqrt()
        super().__init__(
            Regressor(problem, None, 0, self._knots), targets, mean, mean.new_empty(mean.shape[1], 0)
        )

    def dense(self, sets: Tensor, found: Marginals) -> Tensor:
        (kernel, _, _, scale), (copies, t), x = self.regressor.problem, sets.shape[:2], sets.flatten(0, 1)
        require_small((copies, t, t), "The joint covariance", "Predict at fewer sets of rows at a time.")
        rows = torch.arange(len(x), device=x.device).view(copies, t, 1).expand(-1, -1, t)
        prior = kernel.on_pairs(x)(rows.flatten(), rows.mT.flatten()).view_as(rows)
        features = self._knots.features(x).unflatten(0, (copies, t))
        covariance = scale * (prior - features @ features.mT)
        return covariance.diagonal_scatter(found.variances.view(copies, t), dim1=-2, dim2=-1)


class ExactMeans(MemberPosterior):
    """The exact GP's mean, with an approximation's covariance. Cost: O(n^2) a step, and O(n) a new row.

    The steps end when the whitened residual is GPyTorch's `eval_cg_tolerance` of the targets. The
    approximation predicts that residual, so about this share of its own error remains.

    Args:
        targets: `(c, n, k)`.
        preconditioner: An approximate covariance of the rows.
        approximate: The approximate posterior for given targets.
    """

    def __init__(
        self,
        problem: Problem,
        targets: Tensor,
        preconditioner: Covariance,
        approximate: Callable[[Tensor], MemberPosterior],
    ) -> None:
        columns, (_, x, noise, _) = side_by_side(targets), problem
        whiten, restore = preconditioner.inv_root_transposed, preconditioner.inv_root

        def product(z: Tensor) -> Tensor:
            return whiten(_times_covariance(problem, restore(z)))

        with torch.no_grad():
            solution = restore(
                conjugate_gradients(product, whiten(columns), settings.eval_cg_tolerance.value())
            )
        if torch.is_grad_enabled():
            explained = _times_kernel(problem, x, solution) + noise.unsqueeze(-1) * solution
        else:
            explained = _times_covariance(problem, solution)
        self._problem, self._solution, self._num_sets = problem, solution, len(targets)
        self._rest = approximate(one_by_one(columns - explained, targets))
        self.regressor = self._rest.regressor

    def marginals(self, x: Tensor, sets: Tensor, *, with_root: bool) -> Marginals:
        rest = self._rest.marginals(x, sets, with_root=with_root)
        means = _times_kernel(self._problem, x, self._solution).unflatten(1, (self._num_sets, -1))
        return rest._replace(means=rest.means + means[torch.arange(len(x), device=x.device), sets])


def require_solvable(num_rows: int) -> None:
    if num_rows > MAX_CG_ROWS:
        raise ValueError(
            f'prediction="exact" takes time in n^2, and is limited to {MAX_CG_ROWS:,} rows; there are '
            f"{num_rows:,}. Use the default prediction."
        )


def _times_kernel(problem: Problem, new_x: Tensor, columns: Tensor) -> Tensor:
    """K(new_x, x) @ columns. It is differentiable, and stores no block of K."""
    kernel, x, _, scale = problem

    def product(rows: Tensor) -> Tensor:
        return kernel.cross(rows, x) @ columns

    parts = new_x.split(max(1, _ENTRIES_PER_PRODUCT // len(x)))
    return scale * torch.cat([recomputed(product, rows, preserve_rng_state=False) for rows in parts])


def _times_covariance(problem: Problem, columns: Tensor) -> Tensor:
    """(K + noise) @ columns, from the upper triangle of K in blocks that stay in the cache."""
    kernel, x, noise, scale = problem
    if (fused := choice.for_dense(x).times_covariance) and (terms := joined_terms(kernel, x)):
        return scale * fused(terms, columns) + noise.unsqueeze(-1) * columns
    total = torch.zeros_like(columns)

    def add_blocks(cross: CrossKernel, strip: slice, share: Iterable[slice]) -> Tensor:
        own = torch.zeros_like(columns[strip])
        for rows in share:
            values = kernel.pick(cross.block(rows).values, 2)
            own.addmm_(values, columns[strip.stop :][rows])
            total[strip.stop :][rows].addmm_(values.mT, columns[strip])
        return own

    for start in range(0, len(x), _STRIP_ROWS):
        strip = slice(start, start + _STRIP_ROWS)
        total[strip] += kernel.cross(x[strip], x[strip]) @ columns[strip]
        cross = cross_kernel(kernel.kernel, x[strip], x[strip.stop :])
        total[strip] += sum(cross.map_chunks(partial(add_blocks, cross, strip)))
    return scale * total + noise.unsqueeze(-1) * columns

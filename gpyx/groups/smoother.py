"""Random intercepts with many levels, for the iteration of non-Gaussian data. Cost: O(n) a step.

With Z the sparse design and C the covariance of the process plus noise, the effects have the posterior
precision K = I + Z' inv(C) Z. Their means come from conjugate gradients, and are exact. Their errors are
taken as independent with the variances 1 / K_ll, and the process as exact given them, which keeps the
evidence a lower bound. A few signed sums of Z's columns give that diagonal, with no bias.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpyx.groups.intercepts import signed_sets
from gpyx.guards.adjoints import Adjoint
from gpyx.linalg.entries import Entries
from gpyx.linalg.iterative import conjugate_gradients
from gpyx.observations.smoothers import Prior, Smoother

NUM_PROBES = 16
CG_TOLERANCE = 1e-7


class WithIntercepts(NamedTuple):
    """The `Prior` of `design @ b + r`, for standard normal effects b and r from `rest`."""

    design: Entries
    rest: Prior

    def given_noise(self, noise: Tensor) -> InterceptSmoother:
        return InterceptSmoother(self.design, self.rest.given_noise(noise), noise)


class InterceptSmoother:
    """A `Smoother`.

    Attributes:
        precisions: The diagonal of K, `(q,)`.
    """

    def __init__(self, design: Entries, rest: Smoother, noise: Tensor) -> None:
        self._design, self._rest, self._noise = design, rest, noise.unsqueeze(-1)
        self._probes = signed_sets(design.shape[1], NUM_PROBES, noise)
        self.precisions = 1 + (self._probes * self._pull(design.times(self._probes))).sum(1).clamp_min(0)
        self._latest: tuple[Tensor | None, Tensor] = None, noise

    def effects(self, columns: Tensor) -> Tensor:
        """The posterior means of b, `(q, k)`."""
        if self._latest[0] is not columns:
            with torch.no_grad():
                effects = self._solve(self._pull(columns))
            if torch.is_grad_enabled():
                residuals = self._pull(columns - self._design.times(effects)) - effects
                effects = effects + _Correction.apply(self._solve, residuals)
            self._latest = columns, effects
        return self._latest[1]

    def means(self, columns: Tensor) -> Tensor:
        intercepts = self._design.times(self.effects(columns))
        return intercepts + self._rest.means(columns - intercepts)

    def variances(self) -> Tensor:
        errors = self._design.times(self._probes * self.precisions.rsqrt().unsqueeze(-1))
        return self._rest.variances() + (errors - self._rest.means(errors)).square().sum(1)

    def whiten(self, columns: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        # The effects minimise the sum of squares, so its gradient is right without theirs.
        effects = self.effects(columns).detach()
        intercepts = self._design.times(effects)
        whitened, logdet = self._rest.whiten(columns - intercepts, self._rest.means(columns - intercepts))
        return torch.cat([whitened, effects]), logdet + self.precisions.log().sum()

    def _pull(self, columns: Tensor) -> Tensor:
        """Z' inv(C) columns."""
        return self._design.T.times((columns - self._rest.means(columns)) / self._noise)

    @torch.no_grad()
    def _solve(self, right: Tensor) -> Tensor:
        """inv(K) right."""
        scales = self.precisions.rsqrt().unsqueeze(-1)

        def product(scaled: Tensor) -> Tensor:
            return scales * (scales * scaled + self._pull(self._design.times(scales * scaled)))

        return scales * conjugate_gradients(product, scales * right, CG_TOLERANCE)


class _Correction(Adjoint):
    """The solve for residuals that are zero already. It gives a solution its gradient."""

    @staticmethod
    def forward(ctx: Any, solve: Callable[[Tensor], Tensor], residuals: Tensor) -> Tensor:
        ctx.solve = solve
        return torch.zeros_like(residuals)

    @staticmethod
    def backward(ctx: Any, by_solution: Tensor) -> tuple[None, Tensor]:
        return None, ctx.solve(by_solution)

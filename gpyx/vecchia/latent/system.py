"""The joint density of latent values f and observations y, as N(J [f; y]; 0, I) |J| with J sparse."""

from typing import Any

import torch
from torch import Tensor

from gpyx.vecchia.factor import sparse
from gpyx.vecchia.factor.conditionals import conditional_weights, latent_nugget, rescaled
from gpyx.vecchia.factor.covariance import MemberKernel
from gpyx.vecchia.latent import precision
from gpyx.vecchia.latent.layout import LatentPlan


class LatentPrior:
    """One member's kernel on a plan. `x` is in the caller's order, and all else in the order of slots.

    The products of `features`, `(n, u)` in the caller's order, are taken off the kernel first.
    """

    def __init__(
        self, kernel: MemberKernel, x: Tensor, scale: Tensor, plan: LatentPlan, features: Tensor | None = None
    ) -> None:
        self.plan, self._kernel, self._scale = plan, kernel, scale.double()
        self._x = x.index_select(0, plan.rows)
        self._features = None if features is None else features.index_select(0, plan.rows)
        self._nugget: Tensor | None = None
        self._fixed: Tensor | None = None

    def given_noise(self, noise: Tensor) -> LatentSystem:
        noise = noise.double()
        noise = noise.clamp_min(1e-12 * noise.detach().median() + 1e-150)
        conditionals = self._fixed
        if conditionals is None or (torch.is_grad_enabled() and not conditionals.requires_grad):
            conditionals = self._conditionals(noise / self._scale)
        # Without observations among the neighbours the noise plays no part, and one result serves any.
        self._fixed = None if self.plan.has_observations else conditionals
        inverse = torch.zeros_like(noise) if self.plan.is_response_first else noise.rsqrt()
        return LatentSystem(self.plan, _Join.apply(conditionals, inverse))

    def _conditionals(self, noise: Tensor) -> Tensor:
        def compute(nugget: Tensor, **options: bool) -> Tensor:
            x, diagonal, features = self._x, nugget, self._features
            if self.plan.has_observations:
                x, diagonal = torch.cat([x, x]), torch.cat([nugget, nugget + noise])
                features = None if features is None else torch.cat([features, features])
            return conditional_weights(self._kernel, x, diagonal, self.plan.conditionals, features, **options)

        if self._nugget is None:
            # Repeated points or a very smooth kernel make latent values all but determined by each other.
            # Only then do they get a nugget, to keep the posterior precision clear of rounding.
            nugget = latent_nugget(self._kernel.variances(self._x), for_precision=True)
            weights = compute(torch.zeros_like(nugget), may_fail=True)
            first = weights.detach()[:, 0]
            if ((first > 0) & (first.square() * nugget < 10)).all():
                self._nugget = torch.zeros_like(nugget)
                return rescaled(weights, self._scale)
            self._nugget = nugget
        return rescaled(compute(self._nugget), self._scale)


class LatentSystem:
    """Algebra with J, whose weights are `(2 n, width)`. Columns are float64, `(n, k)`, by slot."""

    def __init__(self, plan: LatentPlan, weights: Tensor, factor: precision.Factor | None = None) -> None:
        self.plan, self.weights, self.n = plan, weights.double(), len(plan.rows)
        self._factor = factor

    @property
    def factor(self) -> precision.Factor:
        if self._factor is None:
            self._factor = precision.factorise(self.plan, self.weights)
        return self._factor

    def covariance_product(self, columns: Tensor) -> Tensor:
        """Cov(f | y) @ columns."""
        return precision.solve(self.factor, self.plan.latent, self.weights, columns)

    def means(self, y: Tensor) -> Tensor:
        """E(f | y)."""
        return -self.deviations(self.innovations(torch.zeros_like(y), y))

    def variances(self) -> Tensor:
        """The diagonal of Cov(f | y). Cost: that of the factorisation."""
        return precision.variances(self.factor, self.plan, self.weights)

    def deviations(self, innovations: Tensor) -> Tensor:
        """The f that best explains `(2 n, k)` innovations. Normal ones give draws of f - E(f | y)."""
        return self.covariance_product(self.pull_back(innovations)[: self.n])

    def innovations(self, f: Tensor, y: Tensor) -> Tensor:
        """J [f; y]."""
        return sparse.multiply(self.plan.pattern, self.weights, torch.cat([f, y]))

    def pull_back(self, innovations: Tensor) -> Tensor:
        """J.T @ innovations."""
        return sparse.multiply_transposed(self.plan.pattern, self.weights, innovations)

    def whiten(self, y: Tensor, means: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return r with r.T r = y.T inv(C) y, and log|C|, for the covariance C of the observations.

        The means minimise r.T r, so its gradient is right without theirs.
        """
        if means is None:
            means = LatentSystem(self.plan, self.weights.detach(), self.factor).means(y.detach())
        joint = sparse.InverseFactor(self.plan.pattern, self.weights)
        whitened, logdet = joint.whiten(torch.cat([means.detach(), y]))
        return whitened, logdet + precision.logdet(self.factor, self.weights)


class _Join(torch.autograd.Function):
    """The weights of J, from the conditionals and the inverse standard deviations of the noise."""

    @staticmethod
    def forward(ctx: Any, conditionals: Tensor, inverse: Tensor) -> Tensor:
        return precision.joined(conditionals, torch.stack([inverse, -inverse], 1))

    @staticmethod
    def backward(ctx: Any, by_weights: Tensor) -> tuple[Tensor, Tensor]:
        by_conditionals, by_observations = by_weights.chunk(2)
        return by_conditionals, by_observations[:, 0] - by_observations[:, 1]

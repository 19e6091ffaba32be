"""The evidence of a few columns under Gaussian noise, and its maximum over their prior variances.

The rows enter only through sums, so nothing here depends on their number. The noise of a row is a common
factor `noise` over the row's weight, and the prior variance of a weight is `noise * ratio`. In these units
the factor has a closed form, and B = I + sqrt(ratio) G sqrt(ratio) ignores the units of the columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, log

import torch
from torch import Tensor

from gpyx.linalg.indexing import principal_block
from gpyx.linalg.low_rank import EPSILON, Weights

MAX_SIGNAL = 1e12
"""The largest diagonal entry of B. Beyond it the identity, which is the prior, would be lost to rounding."""

# Newton steps add a damping to the curvature, whose diagonal is one. It falls after a gain, else rises.
FIRST_DAMPING, RETRY_DAMPING, MAX_DAMPING, FINAL_DAMPING = 0.3, 0.01, 1e3, 1e-4
DAMPING_FALL, DAMPING_RISE = 4, 5
STIFFNESS = 1e12  # a curvature so large that it holds a step where it is put


@dataclass(frozen=True)
class Targets:
    """What the evidence needs of the targets t, apart from the columns. W holds the rows' weights."""

    square: float  # t' W t
    num_rows: int
    min_noise: float
    max_noise: float = inf
    constant: float = 0.0  # (log|W| - n log(2 pi)) / 2

    def with_noise(self, noise: float) -> Targets:
        """The same targets with the noise held at this value."""
        return replace(self, min_noise=noise, max_noise=noise)


class ActiveSet(Weights):
    """The posterior and the evidence at given prior variances, in float64. Cost: O(r^3).

    The inherited attributes describe the weights over `spread`, whose precision is B, for a noise of one.

    Args:
        index: `(r,)`, the columns' numbers among the candidates.
        ratio: `(r,)`, positive.
        gram: `(r, r)`, G = Phi' W Phi.
        projection: `(r,)`, Phi' W t.
    """

    def __init__(
        self, index: Tensor, ratio: Tensor, gram: Tensor, projection: Tensor, targets: Targets
    ) -> None:
        self.index, self.gram, self.projection, self.targets = index, gram, projection, targets
        self.max_ratio = gram.diagonal().reciprocal().mul_(MAX_SIGNAL)
        self.ratio = ratio.minimum(self.max_ratio)
        self.spread = self.ratio.sqrt()
        matrix = torch.outer(self.spread, self.spread).mul_(gram)
        matrix.diagonal().add_(1)
        # Jitter would change the evidence, so a set that cannot be factored is marked as invalid instead.
        factor, info = torch.linalg.cholesky_ex(matrix)
        super().__init__(factor, (self.spread * projection).unsqueeze(-1))
        self.whitened = self.explained[:, 0]
        sums = [self.whitened @ self.whitened, self.logdet, matrix.trace(), info]
        explained, logdet, signal, failed = torch.stack(sums).tolist()
        n, misfit = targets.num_rows, targets.square - explained
        self.noise = min(max(misfit / n, targets.min_noise), targets.max_noise)
        value = targets.constant - (n * log(self.noise) + misfit / self.noise + logdet) / 2
        self.is_valid, self._may_be_capped = not failed, signal > MAX_SIGNAL / 2
        self.log_evidence = value if self.is_valid else -inf
        self.rounding = 4 * EPSILON * (signal + abs(targets.square) / self.noise)
        """Differences of the evidence below this mean nothing."""

    def __len__(self) -> int:
        return self.index.shape[0]

    @cached_property
    def standardised(self) -> Tensor:
        """The posterior mean of the weights, over `spread`."""
        return self.whitened @ self.inverse_factor

    @property
    def weights(self) -> Tensor:
        """The posterior mean."""
        return self.standardised * self.spread

    @cached_property
    def determination(self) -> Tensor:
        """I - inv(B). Its diagonal is MacKay's gamma: how far the data, and not the prior, fix a weight."""
        matrix = self.covariance.neg_()
        matrix.diagonal().add_(1).clamp_min_(EPSILON)
        return matrix

    @cached_property
    def gamma(self) -> Tensor:
        return self.determination.diagonal()

    @cached_property
    def excess(self) -> Tensor:
        """alpha m^2 / gamma - 1: zero at a stationary point and positive where a variance should grow."""
        excess = self.standardised.square().div_(self.gamma).div_(self.noise).sub_(1)
        return (
            excess.masked_fill_((self.ratio >= self.max_ratio) & (excess > 0), 0.0)
            if self._may_be_capped
            else excess
        )

    @cached_property
    def single_gains(self) -> Tensor:
        """What each column would gain by its best re-estimation or deletion, the others staying put."""
        reachable = self.excess.maximum(-self.gamma).clamp_min_(EPSILON - 1)
        return (self.excess - (self.excess - reachable) / (1 + reachable) - reachable.log1p()) / 2

    @property
    def variances(self) -> Tensor:
        """The prior variances, 1 / alpha."""
        return self.ratio * self.noise

    @property
    def covariance_root(self) -> Tensor:
        """R such that R R' is the posterior covariance."""
        return self.inverse_factor.mT * self.variances.sqrt().unsqueeze(-1)

    def is_settled(self, tolerance: float) -> bool:
        """Whether no single column has `tolerance` nats left to gain."""
        return not len(self) or self.single_gains.max().item() < max(tolerance, self.rounding)

    def beats(self, other: ActiveSet, margin: float = 0.0) -> bool:
        """Whether its evidence is higher by more than `margin` nats."""
        return self.log_evidence > other.log_evidence + margin

    def with_ratio(self, ratio: Tensor, targets: Targets | None = None) -> ActiveSet:
        """The same columns at other variances, less those whose variance is not positive."""
        kept, targets = (ratio > 0).nonzero()[:, 0], targets or self.targets
        if kept.shape[0] == len(self):
            return ActiveSet(self.index, ratio, self.gram, self.projection, targets)
        gram = principal_block(self.gram, kept)
        return ActiveSet(self.index[kept], ratio[kept], gram, self.projection[kept], targets)


def refine(active: ActiveSet, tolerance: float, max_steps: int = 100) -> ActiveSet:
    """Re-estimate and delete columns together, until no single one has `tolerance` nats left to gain.

    These are damped Newton steps, at O(r^3) each. The result has a higher evidence, or is `active` itself.
    """
    damping = FIRST_DAMPING
    for _ in range(max_steps):
        if active.is_settled(tolerance):
            return active
        curvature = _curvature(active)
        while damping < MAX_DAMPING:
            ratio = _newton_step(active, curvature, damping)
            if ratio is not None and (trial := active.with_ratio(ratio)).beats(active):
                damping /= DAMPING_FALL
                break
            damping = max(DAMPING_RISE * damping, RETRY_DAMPING)
        else:
            trial, damping = active.with_ratio(_best_single_step(active)), 1.0
            if not trial.beats(active):
                # In exact arithmetic that step cannot fail, so only rounding is left.
                return active
        active = trial
    return active


def finish(active: ActiveSet, tolerance: float) -> ActiveSet:
    """One more step, for when gains are too small for the evidence to show. It must shrink the gradient."""
    if not len(active) or (gain := active.single_gains.max().item()) < tolerance:
        return active
    ratio = _newton_step(active, _curvature(active), FINAL_DAMPING)
    trial = active if ratio is None else active.with_ratio(ratio)
    is_level = len(trial) == len(active) and trial.beats(active, -active.rounding)
    return trial if is_level and trial.single_gains.max().item() < gain else active


def _curvature(active: ActiveSet) -> Tensor:
    """Minus twice the Hessian by the steps gamma * d(ratio) / ratio, with every excess set to 0.

    This is the true Hessian at a stationary point, so convergence is quadratic. Far from one it is better
    than the true Hessian: for a column that is independent of the others, the step is exact.
    """
    scales = active.gamma.rsqrt().copysign_(active.standardised)
    # Single precision is enough for a direction, since the evidence judges every step.
    correlation = (active.determination * scales).mul_(scales.unsqueeze(-1)).float()
    return (2 - correlation).mul_(correlation)


def _newton_step(active: ActiveSet, curvature: Tensor, damping: float) -> Tensor | None:
    """The new ratios, not positive for deleted columns, or None if the damping is too weak."""
    gamma, slope = active.gamma.float(), active.excess.float()
    matrix = curvature.clone()
    diagonal = matrix.diagonal().add_(damping)
    step = _solve(matrix, slope, gamma)
    if step is None:
        return None
    if step.min().item() <= -1:
        # These variances would turn negative. Solve again with them held at zero, so the others adjust.
        crossed = step <= -1
        diagonal.masked_fill_(crossed, STIFFNESS)
        step = _solve(matrix, torch.where(crossed, -STIFFNESS * gamma, slope), gamma)
        if step is None:
            return None
        step.masked_fill_(crossed, -1.0)
    return torch.addcmul(active.ratio, active.ratio, step)


def _solve(matrix: Tensor, slope: Tensor, gamma: Tensor) -> Tensor | None:
    factor, info = torch.linalg.cholesky_ex(matrix)
    return None if info.item() else torch.cholesky_solve(slope.unsqueeze(-1), factor).view(-1).div_(gamma)


def _best_single_step(active: ActiveSet) -> Tensor:
    growth = 1 + active.excess / active.gamma
    is_best = torch.arange(len(active), device=growth.device) == active.single_gains.argmax()
    return torch.where(is_best, active.ratio * growth, active.ratio)

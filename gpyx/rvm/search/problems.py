"""Regression and classification, both as a Gaussian problem over a design.

Classification is Gaussian only near the mode of the weights, so its problem moves with the solver.
"""

from dataclasses import dataclass, replace
from math import inf, log, pi, sqrt

import torch
from torch import Tensor

from gpyx.linalg.low_rank import TINY
from gpyx.observations.families import Bernoulli
from gpyx.observations.newton import iterate
from gpyx.parallel.ranks import current_ranks
from gpyx.rvm.search.design import Design, Sums, Weighting
from gpyx.rvm.search.evidence import ActiveSet, Targets

MODE_TOLERANCE = 1e-9
"""The nats that a further Newton step may promise at the mode."""

MIN_RELATIVE_NOISE = 1e-11
"""Below this share of the targets' mean square, a misfit that is computed from sums is rounding error."""


class Problem:
    """A design with a Gaussian likelihood. `ratio` is a weight's prior variance over `Targets`' noise."""

    is_exact = True

    def __init__(self, design: Design, weighting: Weighting, targets: Targets) -> None:
        self.design, self.weighting, self.targets = design, weighting, targets
        self._sums: Sums | None = None

    @property
    def sums(self) -> Sums:
        """The sums for all candidates."""
        if self._sums is None:
            self._sums = Sums(self.design, self.weighting, is_lasting=self.is_exact)
        return self._sums

    def release(self) -> None:
        """Free the stored design and its sums."""
        self._sums = None
        self.design.release()

    def at(self, index: Tensor, ratio: Tensor) -> ActiveSet:
        """The posterior for these candidates. Cost: O(n r^2)."""
        sums = self.design.sum_over_rows(
            lambda block, rows: self.weighting.bordered(block, index, rows), index
        )
        return ActiveSet(index, ratio, sums[:-1], sums[-1], self.targets)

    def empty(self) -> ActiveSet:
        """The model without columns."""
        nothing = self.weighting.information.new_empty(0)
        return ActiveSet(self.design.numbers[:0], nothing, nothing.view(0, 0), nothing, self.targets)

    def numbers(self, index: Tensor) -> Tensor:
        """The places of these candidates in the prior, which has K for each column."""
        size = self.weighting.num_functions
        return self.design.numbers[index // size] * size + index % size

    def update(self, active: ActiveSet) -> ActiveSet:
        """Make the Gaussian problem the right one for these variances."""
        return active


class Classification(Problem):
    """The Laplace approximation for a logistic (K = 1) or softmax likelihood.

    Args:
        labels: `(K, n)`, ones and zeros.
        counts: `(n,)`, a factor on each row's log-likelihood.
    """

    is_exact = False

    def __init__(self, design: Design, labels: Tensor, counts: Tensor) -> None:
        self.labels, self._counts = labels, counts
        super().__init__(design, *_laplace_likelihood(labels, torch.zeros_like(labels), counts))

    def at(self, index: Tensor, ratio: Tensor, start: Tensor | None = None) -> ActiveSet:
        """Move to the mode by Newton's method, from the weights `start` or from zero."""
        block = self.design.columns(index // len(self.labels))
        active: ActiveSet

        def objective(weights: Tensor) -> float:
            latent = latent_values(block, index, weights, len(self.labels))
            return (
                _log_likelihood(self.labels, latent, self._counts) - (weights.square() / ratio).sum() / 2
            ).item()

        def newton_step(weights: Tensor) -> tuple[Tensor, float]:
            nonlocal active
            latent = latent_values(block, index, weights, len(self.labels))
            self.weighting, self.targets = _laplace_likelihood(self.labels, latent, self._counts)
            sums = self.weighting.gram(block, index), self.weighting.projection(block, index)
            active = ActiveSet(index, ratio, *sums, self.targets)
            step = active.weights - weights
            gain = (step @ (active.gram @ step + step / ratio)).item() / 2
            return step, sqrt(gain) if gain > max(MODE_TOLERANCE, active.rounding) else 0.0

        zero = torch.zeros_like(ratio)
        iterate(newton_step, zero if start is None else max(zero, start, key=objective), objective)
        self._sums = None
        return active

    def update(self, active: ActiveSet) -> ActiveSet:
        return self.at(active.index, active.ratio, active.weights)


@dataclass(frozen=True)
class Observations:
    """Training rows in float64.

    Attributes:
        x: `(n, d)`.
        targets: `(n,)` less their prior mean; or class labels `(K, n)`, as for `Classification`.
        noise: `(n,)`, fixed variances; or None for one variance within `noise_bounds`.
        weights: `(n,)`. They divide that one variance, or multiply a classifier's log-likelihood.
    """

    x: Tensor
    targets: Tensor
    noise: Tensor | None = None
    noise_bounds: tuple[float, float] = (0.0, inf)
    weights: Tensor | None = None

    @property
    def num_functions(self) -> int:
        return 1 if self.targets.dim() == 1 else len(self.targets)

    def subset(self, rows: Tensor) -> Observations:
        noise, weights = (None if part is None else part[rows] for part in (self.noise, self.weights))
        return replace(self, x=self.x[rows], targets=self.targets[..., rows], noise=noise, weights=weights)

    def problem(self, design: Design) -> Problem:
        if (ranks := current_ranks()) is not None:
            named = {
                "the targets or the mean": self.targets,
                "the noise": self.noise,
                "the weights": self.weights,
                "its bounds": self.noise_bounds,
            }
            ranks.require_same(self.x.device, named)
        if self.targets.dim() == 2:
            counts = torch.ones_like(self.targets[0]) if self.weights is None else self.weights
            return Classification(design, self.targets, counts)
        targets, n = self.targets, len(self.targets)
        floor = least_noise(targets.unsqueeze(-1)).item()
        if self.noise is None:
            weight, (lower, upper) = self.weights, (max(bound, floor) for bound in self.noise_bounds)
        else:
            weight, lower, upper = self.noise.clamp_min(floor).reciprocal(), 1.0, 1.0
        if weight is None:
            weighting, log_weight = Weighting(None, targets.unsqueeze(0)), 0.0
        else:
            weighting, log_weight = Weighting(weight[None], weight[None] * targets), weight.log().sum().item()
        square, constant = (weighting.information[0] @ targets).item(), (log_weight - n * log(2 * pi)) / 2
        return Problem(design, weighting, Targets(square, n, lower, upper, constant))


def least_noise(columns: Tensor) -> Tensor:
    """The least noise variance, `(*batch, 1)`, that sums resolve for the first of `(*batch, n, k)`."""
    return MIN_RELATIVE_NOISE * columns[..., 0].detach().square().mean(-1, keepdim=True) + TINY


def latent_values(block: Tensor, index: Tensor, weights: Tensor, num_functions: int) -> Tensor:
    """The functions, `(K, n)`, that the candidates `index` with columns `block` add up to."""
    function = torch.arange(num_functions, device=index.device).unsqueeze(-1)
    return (weights * (index % num_functions == function)) @ block


def _laplace_likelihood(labels: Tensor, latent: Tensor, counts: Tensor) -> tuple[Weighting, Targets]:
    """The second-order expansion of the log-likelihood about `latent`, `(K, n)`."""
    if len(labels) == 1:
        _, gradient, weight = Bernoulli().expected(labels, latent, latent.new_zeros(()))
        weighted = weight * latent
    else:
        weight = latent.softmax(0)
        gradient, weighted = labels - weight, weight * (latent - (weight * latent).sum(0))
    at_zero = _log_likelihood(labels, latent, counts) - (counts * (gradient + weighted / 2) * latent).sum()
    weighting = Weighting(counts * weight, counts * (gradient + weighted), coupling=counts.sqrt() * weight)
    return weighting, Targets(-2 * at_zero.item(), labels.shape[1], 1.0, 1.0)


def _log_likelihood(labels: Tensor, latent: Tensor, counts: Tensor) -> Tensor:
    if len(labels) == 1:
        return (counts * Bernoulli().log_density(labels, latent)).sum()
    return (counts * labels * latent.log_softmax(0)).sum()

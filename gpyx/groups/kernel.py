"""A gpyx kernel plus random intercepts: the covariance C + Z Z', with C approximated and Z Z' exact."""

from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor
from torch.nn.functional import pad

from gpyx.bridge.precision import precision_of
from gpyx.bridge.strategy import PredictionStrategy
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.groups.intercepts import Levels, RandomIntercepts
from gpyx.groups.posterior import Effects, GroupedPosterior
from gpyx.groups.smoother import WithIntercepts
from gpyx.guards.checks import require_small
from gpyx.kernels.tree import select_active_dims
from gpyx.linalg.entries import Entries
from gpyx.linalg.low_rank import Sums
from gpyx.linalg.members import Members
from gpyx.linalg.precision import Precision, WithEffects, require_few_levels
from gpyx.linalg.sharded_operator import Recipe, ShardedLinearOperator
from gpyx.observations.likelihood import LatentLikelihood
from gpyx.observations.marginal import SiteStrategy, locations_of, priors_of_rows
from gpyx.observations.smoothers import Prior, WithLowRank

MAX_LOW_RANK_LEVELS = 256
"""For non-Gaussian data. So few cost O(q^2) a row, and keep the correlations of their effects."""


class GroupedKernel(ApproximationKernel):
    """A view of a ready-made model's kernel and intercepts, with no state of its own. It gets all of `x`.

    With q levels, a Gaussian likelihood costs O(q^3) more than the kernel's, and O(q^2) memory. Any other
    takes up to `MAX_LOW_RANK_LEVELS` as a low-rank part, and more as in `smoother.py`.
    """

    base_kernel: ApproximationKernel

    def __init__(self, kernel: ApproximationKernel, groups: RandomIntercepts) -> None:
        super().__init__(kernel.base_kernel)
        self.base_kernel, self.groups, self.training = kernel, groups, kernel.training

    def add_noise(self, x: Tensor, noise: Tensor, scale: Tensor) -> LinearOperator:
        def whole() -> LinearOperator:
            process = self.base_kernel.add_noise(self._inputs(x), noise, scale)
            return DenseLinearOperator(process.to_dense() + self._shared(x.unsqueeze(-2), x))

        def inv_gram_logdet(columns: Tensor) -> tuple[Tensor, Tensor]:
            _require_one_model(columns)
            return self.precision(x, noise).inv_gram_logdet(columns.double())

        return ShardedLinearOperator(x[..., :0], recipe=Recipe(inv_gram_logdet, whole))

    def precision(self, x: Tensor, noise: Tensor, widening: float = 1) -> WithEffects:
        process = precision_of(self.base_kernel, self._inputs(x), noise, widening)
        assert isinstance(process, Precision)
        return WithEffects(process, self._design(x))

    def latent_priors(self, x: Tensor, noise: Tensor, scale: Tensor) -> list[Prior]:
        design, priors = self._design(x), priors_of_rows(self.base_kernel, self._inputs(x), noise, scale)
        if design.shape[1] > MAX_LOW_RANK_LEVELS:
            require_few_levels(design)
            return [WithIntercepts(design, prior) for prior in priors]
        require_small(design.shape, "Grouping non-Gaussian data", "Merge the rarest levels.")
        factor = design.values.new_zeros(design.shape).index_put((design.rows, design.columns), design.values)
        return [WithLowRank(factor, prior) for prior in priors]

    def condition(
        self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor, **options: Any
    ) -> GroupedPosterior:
        labels, inputs, kernel = x[..., self.groups.columns], self._inputs(x), self.base_kernel
        levels, variances = Levels.of(labels), self.groups.variance.detach()
        is_gaussian = options.get("is_gaussian", True)
        with torch.no_grad():
            find = self._gaussian_effects if is_gaussian else self._latent_effects
            spreads = levels.for_each(variances.double().sqrt()).unsqueeze(-1)
            effects = Effects.of(*(spreads * part for part in find(x, noise, scale, columns.double())))
        rest = pad(columns, (0, effects.root.shape[-1])) - effects.at(*levels.find(labels)).to(columns)
        if not is_gaussian:
            locations = locations_of(kernel, inputs)
            inputs, (noise, rest) = locations.inputs(inputs), locations.pool(noise, rest)
        process = kernel.condition(inputs, noise, scale, rest, **options)
        return GroupedPosterior(process, kernel.active_dims, self.groups.columns, levels, variances, effects)

    def prediction_strategy(self, *arguments: Any) -> PredictionStrategy:
        is_latent = isinstance(arguments[-1], LatentLikelihood)
        return (SiteStrategy if is_latent else PredictionStrategy)(*arguments)

    def approximation_error(self, x: Tensor, noise: Tensor, scale: Tensor) -> float:
        """That of the process, since the intercepts are exact."""
        return self.base_kernel.approximation_error(self._inputs(x), noise, scale)

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        process = self.base_kernel.dense(self._inputs(x1), self._inputs(x2))
        return process + self._shared(x1.unsqueeze(-2), x2.unsqueeze(-3))

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.base_kernel.diagonal(self._inputs(x1), self._inputs(x2)) + self._shared(x1, x2)

    def _shared(self, x1: Tensor, x2: Tensor) -> Tensor:
        columns = self.groups.columns
        return (x1[..., columns] == x2[..., columns]).to(x1) @ self.groups.variance

    def _inputs(self, x: Tensor) -> Tensor:
        return select_active_dims(self.base_kernel, x)

    def _design(self, x: Tensor) -> Entries:
        _require_one_model(x)
        labels = x[:, self.groups.columns]
        return Levels.of(labels).design(labels, self.groups.variance)

    def _gaussian_effects(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> list[Tensor]:
        """The standardised effects' means, and a root of their covariance."""
        _require_one_model(columns)
        weights = self.precision(x, noise).weights(columns)
        return [weights.mean, weights.inverse_factor.mT]

    def _latent_effects(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> list[Tensor]:
        """The same under the prior that the sites were fitted with. Several classes are a batch."""
        members = Members(noise.shape[:-1], columns.shape[:-2])
        priors = self.latent_priors(x, noise.expand(*members.shape, -1).contiguous(), scale)
        data = members.unbind(noise.double(), 1), members.unbind(columns, 2)
        parts = [_effects_under(*each) for each in zip(priors, *data, strict=True)]
        return list(map(members.stack, zip(*parts, strict=True)))


def _effects_under(prior: Prior, noise: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(prior, WithIntercepts):
        many = prior.given_noise(noise)
        return many.effects(targets), many.precisions.rsqrt().diag()
    assert isinstance(prior, WithLowRank)
    smoother, both = prior.rest.given_noise(noise), torch.cat([prior.factor, targets], -1)
    whitened, logdet = smoother.whiten(both, smoother.means(both))
    design, targets = whitened.tensor_split([prior.factor.shape[-1]], -1)
    weights = Sums(design.mT @ design, design.mT @ targets, targets.mT @ targets, logdet).weights()
    return weights.mean, weights.inverse_factor.mT


precision_of.register(GroupedKernel, GroupedKernel.precision)


def _require_one_model(matrix: Tensor) -> None:
    if matrix.dim() > 2:
        raise ValueError("A model with groups takes no batch of training data. Build a model for each.")

"""The kernel that turns an `ExactGP` into a Vecchia GP."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.strategy import Posterior, PredictionStrategy
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.guards.checks import checked_count, require_choice
from gpyx.kernels.tree import metric_coordinates
from gpyx.linalg.sharded_operator import Recipe, ShardedLinearOperator
from gpyx.observations.likelihood import LaplaceLikelihood, LaplaceStrategy
from gpyx.parallel.ranks import Ranks, current_ranks
from gpyx.vecchia.choices import PREDICTIONS, VARIANTS, Choices, Data, choose
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.factor.operator import VecchiaLinearOperator
from gpyx.vecchia.factor.plan import Plan, PlanCache
from gpyx.vecchia.factor.shards import ShardCache, sharded_inv_gram_logdet
from gpyx.vecchia.graph.rules import GraphRule
from gpyx.vecchia.latent.layout import latent_plan, response_first_plan
from gpyx.vecchia.latent.operator import LatentVecchiaLinearOperator
from gpyx.vecchia.latent.system import LatentPrior, LatentSystem
from gpyx.vecchia.predict.latent import LatentPosterior
from gpyx.vecchia.predict.posterior import ResponsePosterior, VecchiaStrategy


class VecchiaKernel(ApproximationKernel):
    """Conditions each row on a few earlier ones: p(y) = prod_i p(y_i | y_N(i)) (Vecchia 1988).

    Wrap the whole kernel of an `ExactGP` in it, `ScaleKernel` included. A loss and its gradient cost
    O(n m^3) time and O(n m) memory, and m >= n - 1 gives the exact GP.

    The plan (the order and the neighbours) follows the base kernel's metric. It is rebuilt when the inputs
    change, or when learned lengthscales or features have moved enough to matter.

    Args:
        base_kernel: Any GPyTorch kernel with one output a row.
        num_neighbors: m.
        ordering: `"maximin"`, `"random"`, `"coordinate"`, `"none"`, or indices whose entry i is the row at
            position i.
        neighbors: `"nearest"`, `"previous"`, `"grouped"`, `"mra"`, `"mesh"`, or an `(n, m)` table of earlier
            positions, padded with -1.
        variant: What a row is conditioned on: its neighbours' observations (`"response"`), their latent
            values (`"latent"`), or as many latent values as cause no fill-in (`"sgv"`).
        prediction: Condition test points on the `"nearest"` observations, or on the latent values under the
            `"latent"`, `"sgv"` or `"response_first"` posterior. By default the response variant takes the
            first, and the latent variant its own. SGV takes the latent one while its fill-in is cheap, and
            otherwise the nearest observations, three times as many as usual.
        num_prediction_neighbors: The observations that a test point is conditioned on, by default about
            2 m. It also gets a third as many earlier test points.
        active_dims: The columns to pass to the base kernel.
        **neighbor_options: `max_block_size` for `"grouped"`; `num_levels`, `num_splits` and `num_knots` for
            `"mra"`; `num_cells` for `"mesh"`. See `GraphRule`.
    """

    defining_options = ("variant",)

    def __init__(
        self,
        base_kernel: Kernel,
        num_neighbors: int = 30,
        *,
        ordering: Any = "maximin",
        neighbors: Any = "nearest",
        variant: str = "response",
        prediction: str | None = None,
        num_prediction_neighbors: int | None = None,
        active_dims: Any = None,
        **neighbor_options: Any,
    ) -> None:
        super().__init__(base_kernel, active_dims=active_dims)
        require_choice(variant, "variant", VARIANTS)
        if prediction is not None:
            require_choice(prediction, "prediction", PREDICTIONS)
        self.variant, self.prediction = variant, prediction
        self._data: Data | None = None
        self.plans = PlanCache(GraphRule(num_neighbors, ordering, neighbors, **neighbor_options))
        # Apart from `plans`, so that a rank that works alone for a while stays in step with the others.
        self.shards = ShardCache(self.plans.rule)
        if num_prediction_neighbors is not None:
            num_prediction_neighbors = max(
                1, checked_count(num_prediction_neighbors, "num_prediction_neighbors")
            )
        self._num_prediction_neighbors = num_prediction_neighbors

    @property
    def num_neighbors(self) -> int:
        return self.plans.rule.num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: int) -> None:
        self.plans.rule.num_neighbors = checked_count(value, "num_neighbors")
        self.refresh_plan()

    @property
    def num_prediction_neighbors(self) -> int:
        m = self.num_neighbors
        return self._num_prediction_neighbors or max(10, min(2 * m, m + 60))

    def freeze_plan(self, frozen: bool = True) -> Self:
        """Keep the plan while the inputs keep their shape, so that the loss is smooth, as L-BFGS needs."""
        self.plans.is_frozen = self.shards.is_frozen = frozen
        return self

    def refresh_plan(self) -> Self:
        """Rebuild the plan at the next evaluation, even if it is frozen."""
        self.plans.clear()
        self.shards.clear()
        return self

    @contextmanager
    def holding_plan(self) -> Iterator[None]:
        with self.plans.holding(), self.shards.holding():
            yield

    def resolve(self, x: Tensor, *, is_gaussian: bool = True) -> Choices:
        """What the defaults stand for on these training inputs, `(*batch, n, d)`. `repr` then shows it."""
        with torch.no_grad():
            num_dims = metric_coordinates(self.base_kernel, x[..., :1, :]).shape[-1]
        self._data = Data(x.shape[-2], num_dims, is_gaussian)
        return choose(self.variant, self.prediction, self.plans.rule, self._data)

    def extra_repr(self) -> str:
        variant, prediction = self.variant, self.prediction
        if self._data is not None:
            variant, prediction = choose(variant, prediction, self.plans.rule, self._data)
        return f"num_neighbors={self.num_neighbors}, {variant=}, {prediction=}"

    def is_stale(self) -> bool:
        return (self.plans if current_ranks() is None else self.shards).is_stale

    def add_noise(self, x: Tensor, noise: Tensor, scale: Tensor) -> LinearOperator:
        batch, ranks = Batch(self.base_kernel, x, noise, scale), current_ranks()
        if ranks is None or not self._is_response(batch):
            return self._covariance(batch)
        recipe = Recipe(partial(self._sum_over, ranks, batch), partial(self._covariance, batch))
        return ShardedLinearOperator(x.new_empty(*batch.shape, x.shape[-2], 0), recipe=recipe)

    def _sum_over(self, ranks: Ranks, batch: Batch, columns: Tensor) -> tuple[Tensor, Tensor]:
        shards = self.shards.for_batch(batch, ranks, is_exact=not self.training)
        return sharded_inv_gram_logdet(batch, shards, ranks, columns)

    def _covariance(self, batch: Batch) -> LinearOperator:
        if self._is_response(batch):
            plans = self._plans_of(batch)
            weights = [
                member.take(plan.rows).factor(plan.pattern).weights.to(batch.x.dtype)
                for member, plan in zip(batch, plans, strict=True)
            ]
            covariance = VecchiaLinearOperator.from_members(batch.members, plans, weights)
        else:
            systems = self._systems(batch, self.variant)
            plans, weights = [system.plan for system in systems], [system.weights for system in systems]
            covariance = LatentVecchiaLinearOperator.from_members(
                batch.members, plans, weights, batch.x.dtype
            )
        return (
            covariance if covariance.batch_shape == batch.shape else covariance.expand(*batch.shape, -1, -1)
        )

    def condition(
        self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor, *, is_gaussian: bool = True
    ) -> Posterior:
        batch = Batch(self.base_kernel, x, noise, scale)
        (variant, kind), count = self.resolve(x, is_gaussian=is_gaussian), self.num_prediction_neighbors
        if (variant, kind, self.prediction, self._num_prediction_neighbors) == ("sgv", "nearest", None, None):
            # Such models are chosen for noisy data, where many more rows inform each point.
            count = max(count, min(3 * count, 180))
        if kind == "nearest" or self._is_exact(batch):
            # Points in gaps would get all of so few rows anyway, so one factorisation may serve all.
            is_small = self._num_prediction_neighbors is None and columns.shape[-2] <= min(4 * count, 256)
            return ResponsePosterior(batch, columns, count, is_small)
        return LatentPosterior(self._systems(batch, kind), batch, columns, count)

    def prediction_strategy(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Likelihood,
    ) -> PredictionStrategy:
        kind = LaplaceStrategy if isinstance(likelihood, LaplaceLikelihood) else VecchiaStrategy
        return kind(train_inputs, train_prior_dist, train_labels, likelihood)

    def latent_priors(self, x: Tensor, scale: Tensor, batch_shape: tuple[int, ...]) -> list[LatentPrior]:
        """For non-Gaussian data, the prior of the latent values under each entry of the batch."""
        batch = Batch(self.base_kernel, x, x.new_ones(*batch_shape, x.shape[-2]), scale)
        return self._priors_under(batch, self.resolve(x, is_gaussian=False).variant)

    def _priors_under(self, batch: Batch, variant: str) -> list[LatentPrior]:
        """Each member's prior under `"latent"`, `"sgv"` or `"response_first"`."""
        if self.training and current_ranks() is not None:
            raise ValueError(
                "gpyx.sharded() needs variant='response' and Gaussian noise. The 'latent' and 'sgv' variants "
                "and LaplaceLikelihood factor one sparse matrix for all rows: run them in one process."
            )
        priors = []
        for (kernel, x, _, scale), plan in zip(batch, self._plans_of(batch), strict=True):
            if variant == "response_first":
                points, count = kernel.point_set(x), min(max(self.num_neighbors, 1), len(x))
                layout = response_first_plan(
                    plan, plan.slots[points.nearest(points.points[plan.rows], count)]
                )
            else:
                layout = latent_plan(plan, variant)
            priors.append(LatentPrior(kernel, x, scale, layout))
        return priors

    def _systems(self, batch: Batch, variant: str) -> list[LatentSystem]:
        pairs = zip(self._priors_under(batch, variant), batch, strict=True)
        return [prior.given_noise(member.noise[prior.plan.rows]) for prior, member in pairs]

    def _plans_of(self, batch: Batch) -> list[Plan]:
        return self.plans.get(batch.kernels, batch.inputs, is_exact=not self.training)

    def _is_exact(self, batch: Batch) -> bool:
        return self.num_neighbors >= batch.x.shape[-2] - 1 and isinstance(self.plans.rule.neighbors, str)

    def _is_response(self, batch: Batch) -> bool:
        """The variants coincide without noise or with all neighbours, and the response one is cheapest."""
        return self.variant == "response" or self._is_exact(batch) or not batch.noise.any()

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        # The approximation belongs to a set of noisy observations, and not to a pair of inputs.
        return self.base_kernel(x1, x2).to_dense()

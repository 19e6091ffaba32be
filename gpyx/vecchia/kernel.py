"""The kernel that turns an `ExactGP` into a Vecchia GP."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from statistics import fmean
from typing import Any, Self

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.strategy import Posterior, PredictionStrategy
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.guards.checks import checked_count, require_choice, require_finite, require_small
from gpyx.linalg.sharded_operator import Recipe
from gpyx.observations.likelihood import LatentLikelihood
from gpyx.observations.marginal import SiteStrategy
from gpyx.observations.smoothers import Prior
from gpyx.parallel.ranks import Ranks, current_ranks
from gpyx.vecchia import choices
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.graph.rules import GraphRule
from gpyx.vecchia.latent.layout import latent_plan, response_first_plan
from gpyx.vecchia.latent.operator import LatentVecchiaLinearOperator
from gpyx.vecchia.latent.priors import exact_prior, sparse_prior
from gpyx.vecchia.latent.system import LatentPrior, LatentSystem
from gpyx.vecchia.predict.conditioning import Request, on_latent_values, on_observations
from gpyx.vecchia.predict.exact import require_solvable
from gpyx.vecchia.predict.posterior import VecchiaPosterior
from gpyx.vecchia.scheme.cache import Scheme, SchemeCache, Wish
from gpyx.vecchia.scheme.knots import Knots, features_at
from gpyx.vecchia.scheme.likelihood import inv_gram_logdet
from gpyx.vecchia.scheme.operator import LazyVecchiaLinearOperator, covariance_operator
from gpyx.vecchia.scheme.shards import ShardCache


class VecchiaKernel(ApproximationKernel):
    """Conditions each row on a few earlier ones: p(y) = prod_i p(y_i | y_N(i)) (Vecchia 1988).

    Wrap the whole kernel of an `ExactGP` in it, `ScaleKernel` included. With u knots, a loss and its gradient
    cost O(n (m^3 + m^2 u + u^2)) time and O(n (m + u)) memory at most, and m >= n - 1 gives the exact GP.

    The plan (the order, the neighbours and the knots) follows the base kernel. It is rebuilt when the inputs
    change, or when learned parameters or features have moved enough to matter.

    Args:
        base_kernel: Any GPyTorch kernel with one output a row.
        num_neighbors: m.
        ordering: `"maximin"`, `"random"`, `"coordinate"`, `"none"`, or indices whose entry i is the row at
            position i.
        neighbors: `"auto"` adds knots and selection where it estimates that the nearest rows fall short of
            the exact GP. Or a fixed rule: `"informative"`, `"nearest"`, `"previous"`, `"grouped"`, `"mra"`,
            `"mesh"`, or an `(n, m)` table of earlier positions, padded with -1.
        rank: u, the most knots of the low-rank part. By default automatic with `"auto"`, and otherwise 0.
        variant: What a row is conditioned on: its neighbours' observations (`"response"`), their latent
            values (`"latent"`), or as many latent values as cause no fill-in (`"sgv"`).
        prediction: Condition new rows on observations at several scales (`"multiscale"`) or on the
            `"nearest"`; on the latent values under the `"latent"`, `"sgv"` or `"response_first"` posterior;
            or find the `"exact"` GP's means, at O(n^2). The latent variant's default is its own posterior.
        num_prediction_neighbors: The nearest observations that a new row is conditioned on. By default
            about 2 m, which `"auto"` raises where that is needed.
        active_dims: The columns to pass to the base kernel.
        **neighbor_options: `max_block_size` for `"grouped"`; `num_levels`, `num_splits` and `num_knots` for
            `"mra"`; `num_cells` for `"mesh"`. See `GraphRule`.
    """

    defining_options = ("variant",)
    checks_inputs = True

    def __init__(
        self,
        base_kernel: Kernel,
        num_neighbors: int = 30,
        *,
        ordering: Any = "maximin",
        neighbors: Any = "auto",
        rank: int | None = None,
        variant: str = "response",
        prediction: str | None = None,
        num_prediction_neighbors: int | None = None,
        active_dims: Any = None,
        **neighbor_options: Any,
    ) -> None:
        super().__init__(base_kernel, active_dims=active_dims)
        require_choice(variant, "variant", choices.VARIANTS)
        if prediction is not None:
            require_choice(prediction, "prediction", choices.PREDICTIONS)
        self.variant, self.prediction = variant, prediction
        self.rank = None if rank is None else checked_count(rank, "rank")
        require_small((rank or 0, rank or 0), "The knots' covariance", "Use a lower rank.")
        if rank and variant != "response":
            raise ValueError(f"rank needs the response variant; got variant={variant!r}.")
        self.plans = SchemeCache(GraphRule(num_neighbors, ordering, neighbors, **neighbor_options))
        # Apart from `plans`, so that a rank that works alone for a while stays in step with the others.
        self.shards = ShardCache(self.plans.rule)
        count = num_prediction_neighbors
        self._count = None if count is None else max(1, checked_count(count, "num_prediction_neighbors"))
        self._is_rough = False
        # An object of its own, since for several outputs the bridge works on shallow copies of the kernel.
        self._latest = choices.Latest()

    @property
    def num_neighbors(self) -> int:
        return self.plans.rule.num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: int) -> None:
        self.plans.rule.num_neighbors = checked_count(value, "num_neighbors")
        self.refresh_plan()

    @property
    def num_prediction_neighbors(self) -> int:
        """Before `"auto"` raises it."""
        return self._request.num_nearest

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

    @contextmanager
    def roughly(self, *, is_rough: bool = True) -> Iterator[None]:
        """A context without knots and selection, in which a fit gets near its optimum cheaply."""
        was_rough, self._is_rough = self._is_rough, is_rough
        try:
            yield
        finally:
            self._is_rough = was_rough

    def is_stale(self) -> bool:
        return (self.plans if current_ranks() is None else self.shards).is_stale

    def resolve(self, x: Tensor, *, is_gaussian: bool = True) -> str:
        """The variant for these training inputs, `(*batch, n, d)`. `repr` then shows it."""
        self._latest.num_rows, self._latest.is_gaussian = x.shape[-2], is_gaussian
        return choices.variant_for(self.variant, self._latest)

    def options(self) -> str:
        return str((self.num_neighbors, self.rank, self.variant, self.prediction))

    def extra_repr(self) -> str:
        """The options as they were last resolved; in a batch, for its first member."""
        rule, variant = self.plans.rule, choices.variant_for(self.variant, self._latest)
        neighbors, rank = rule.neighbors if isinstance(rule.neighbors, str) else "given", self.rank
        for scheme in (self.plans.latest or self.shards.latest)[:1]:
            neighbors, rank = scheme.neighbors if rule.is_adaptive else neighbors, len(scheme.knots)
        prediction = f"prediction={self._request.kind!r}{self._latest.predictor}"
        return f"num_neighbors={self.num_neighbors}, {neighbors=}, {rank=}, {variant=}, {prediction}"

    def add_noise(self, x: Tensor, noise: Tensor, scale: Tensor) -> LinearOperator:
        batch, ranks = Batch(self.base_kernel, x, noise, scale), current_ranks()
        self.resolve(x)
        if not self._is_response(batch):
            systems = self._systems(batch, self.variant)
            parts = [system.plan for system in systems], [system.weights for system in systems]
            return batch.expanded(LatentVecchiaLinearOperator.from_members(batch.members, *parts, x.dtype))
        if ranks is None:
            schemes = self._schemes(batch)
            recipe = Recipe(
                partial(inv_gram_logdet, batch, schemes, None), partial(covariance_operator, batch, schemes)
            )
        else:
            require_finite(x, "the inputs")
            recipe = Recipe(
                partial(self._sum_over, ranks, batch),
                lambda: covariance_operator(batch, self._schemes(batch)),
            )
        return LazyVecchiaLinearOperator(x.new_empty(*batch.shape, x.shape[-2], 0), recipe=recipe)

    def condition(
        self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor, *, is_gaussian: bool = True
    ) -> Posterior:
        # A detached posterior keeps its own parameters: its factors fit no others.
        base = (
            self.base_kernel if torch.is_grad_enabled() else deepcopy(self.base_kernel).requires_grad_(False)
        )
        self.resolve(x, is_gaussian=is_gaussian)
        batch, request = Batch(base, x, noise, scale), self._request
        if request.kind == "exact":
            require_solvable(x.shape[-2])
        if request.kind in choices.LATENT_PREDICTIONS and not self._is_exact(batch):
            systems = self._systems(batch, request.kind)
            makers = [partial(on_latent_values, *pair, request) for pair in zip(batch, systems, strict=True)]
        else:
            has_use = choices.predicts_with_scheme(self.plans.rule, self.rank, request, x.shape[-2])
            schemes: Sequence[Any] = self._schemes(batch) if has_use else [None] * len(batch.kernels)
            makers = [partial(on_observations, *pair, request) for pair in zip(batch, schemes, strict=True)]
        posterior = VecchiaPosterior(batch.members, columns, makers)
        self._latest.predictor = f" ({posterior.parts[0].regressor})"
        return posterior

    @torch.no_grad()
    def approximation_error(self, x: Tensor, noise: Tensor, scale: Tensor) -> float:
        batch = Batch(self.base_kernel, x, noise, scale)
        wish = self._wish if self._is_response(batch) else choices.graph_only(self.plans.rule)
        pairs = zip(self.plans.get(list(batch), wish, is_exact=not self.training), batch, strict=True)
        return fmean(
            scheme.measured_error(own) if scheme.error is None else scheme.error for scheme, own in pairs
        )

    def prediction_strategy(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Likelihood,
    ) -> PredictionStrategy:
        kind = SiteStrategy if isinstance(likelihood, LatentLikelihood) else PredictionStrategy
        return kind(train_inputs, train_prior_dist, train_labels, likelihood)

    def latent_priors(self, x: Tensor, noise: Tensor, scale: Tensor) -> list[Prior]:
        """For non-Gaussian data, each member's prior. Knots and neighbours are chosen for this `noise`."""
        batch, variant = Batch(self.base_kernel, x, noise, scale), self.resolve(x, is_gaussian=False)
        self._require_one_process()
        wish = self._wish if self.variant == "response" else choices.graph_only(self.plans.rule)
        schemes = self.plans.get(list(batch), wish._replace(merges_rows=False), is_exact=not self.training)
        return [
            exact_prior(own)
            if scheme.is_exact
            else sparse_prior(
                own, latent_plan(scheme.plan, variant), features_at(Knots.at(own, scheme.knots), own.x)
            )
            for own, scheme in zip(batch, schemes, strict=True)
        ]

    def plain_plans(self, batch: Batch, *, is_exact: bool) -> list[Plan]:
        """Each member's graph over all its rows, without knots."""
        schemes = self.plans.get(list(batch), choices.graph_only(self.plans.rule), is_exact=is_exact)
        return [scheme.plan for scheme in schemes]

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        # The approximation belongs to a set of noisy observations, and not to a pair of inputs.
        return self.base_kernel(x1, x2).to_dense()

    @property
    def _wish(self) -> Wish:
        return choices.wish_for(
            self.plans.rule, self.rank, is_rough=self._is_rough, is_gaussian=self._latest.is_gaussian
        )

    @property
    def _request(self) -> Request:
        return choices.request_for(
            self.plans.rule, self.rank, self.variant, self.prediction, self._count, self._latest
        )

    def _schemes(self, batch: Batch) -> list[Scheme]:
        return self.plans.get(list(batch), self._wish, is_exact=not self.training)

    def _sum_over(self, ranks: Ranks, batch: Batch, columns: Tensor, **hints: bool) -> tuple[Tensor, Tensor]:
        schemes = self.shards.for_batch(batch, ranks, self._wish, is_exact=not self.training)
        ranks.require_same(columns.device, {"the targets or the mean": columns})
        return inv_gram_logdet(batch, schemes, ranks, columns, **hints)

    def _priors_under(self, batch: Batch, variant: str) -> list[LatentPrior]:
        """Each member's prior under `"latent"`, `"sgv"` or `"response_first"`."""
        self._require_one_process()
        priors, plans = [], self.plain_plans(batch, is_exact=not self.training)
        for (kernel, x, _, scale), plan in zip(batch, plans, strict=True):
            if variant == "response_first":
                points, count = kernel.point_set(x), min(max(self.num_neighbors, 1), len(x))
                layout = response_first_plan(
                    plan, plan.slots[points.nearest(points.points[plan.rows], count)]
                )
            else:
                layout = latent_plan(plan, variant)
            priors.append(LatentPrior(kernel, x, scale, layout))
        return priors

    def _require_one_process(self) -> None:
        if self.training and current_ranks() is not None:
            raise ValueError(
                "gpyx.sharded() needs variant='response' and Gaussian noise. The 'latent' and 'sgv' variants "
                "and non-Gaussian data factor one sparse matrix for all rows: run them in one process."
            )

    def _systems(self, batch: Batch, variant: str) -> list[LatentSystem]:
        pairs = zip(self._priors_under(batch, variant), batch, strict=True)
        return [prior.given_noise(member.noise[prior.plan.rows]) for prior, member in pairs]

    def _is_exact(self, batch: Batch) -> bool:
        return self.num_neighbors >= batch.x.shape[-2] - 1 and isinstance(self.plans.rule.neighbors, str)

    def _is_response(self, batch: Batch) -> bool:
        """The variants coincide without noise or with all neighbours, and the response one is cheapest."""
        return self.variant == "response" or self._is_exact(batch) or not batch.noise.any()

"""The posterior of the response variant."""

from collections.abc import Sequence

import torch
from linear_operator import LinearOperator, settings
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator
from gpyx.bridge.strategy import PredictionStrategy
from gpyx.guards.checks import require_small
from gpyx.linalg.members import compact
from gpyx.linalg.triangular import lower_inverse
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.factor.operator import VecchiaLinearOperator
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.graph.points import inverse_permutation
from gpyx.vecchia.predict.exact import DenseCovariance, exact_posterior
from gpyx.vecchia.predict.regression import MAX_SMALL_SET, Regressor, TestSets
from gpyx.vecchia.predict.sequence import SequentialRegressor

MAX_EXACT_ROWS = 2048
"""The most test rows whose exact covariance is computed; four times as many where blocks would be wide."""


class ResponsePosterior:
    """A `Posterior` that conditions test points on nearby observations.

    Small test sets get a plain covariance matrix, which suits batches of them; large ones a sparse factor.

    Args:
        prefers_exact: Whether small test sets see all rows, even if those are more than `num_neighbors`.
    """

    def __init__(
        self, batch: Batch, columns: Tensor, num_neighbors: int, prefers_exact: bool = False
    ) -> None:
        self._batch, self._members, self._columns = batch, batch.members, columns
        self._max_exact = MAX_EXACT_ROWS if prefers_exact else 0
        if (n := columns.shape[-2]) <= num_neighbors:
            self._max_exact = MAX_EXACT_ROWS * (4 if n > 128 else 1)
        self._regressors = [Regressor(*member, num_neighbors) for member in batch]
        # It gives the farthest third of its neighbours little weight, so it takes half as many again.
        self._sequential = [SequentialRegressor(*member, 3 * num_neighbors // 2) for member in batch]

    def predict(self, x: Tensor, *, in_sequence: bool = False) -> tuple[Tensor, LinearOperator]:
        """With `in_sequence`, test points keep the caller's order, and roots are Cholesky factors."""
        k, t, batch = self._columns.shape[-1], x.shape[-2], self._batch
        if not t:
            shape = torch.broadcast_shapes(self._members.shape, x.shape[:-2], self._columns.shape[:-2])
            return x.new_empty(*shape, 0, k), DenseCovariance(x.new_empty(*shape, 0, 0))
        if t <= self._max_exact:
            return exact_posterior(batch.kernel, batch.x, batch.noise, batch.scale, self._columns, x)
        return self._on_observations(self._sequential, x) if in_sequence else self._approximate(x)

    def _approximate(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        return self._on_observations(self._regressors, x)

    def _on_observations(self, regressors: Sequence[Regressor], x: Tensor) -> tuple[Tensor, LinearOperator]:
        t, plans = x.shape[-2], list[Plan]()

        def predict_member(number: int, sets: Tensor, columns: Tensor) -> list[Tensor]:
            regression = regressors[number].regress(sets)
            order, weights, _ = regression
            means = regression.means(compact(columns, 2)).to(x.dtype)
            if t <= MAX_SMALL_SET:
                root = _dense_root(order.pattern, weights, t)
                root = root.take_along_dim(inverse_permutation(order.rows).unsqueeze(-1), 1)
                return [means, (root @ root.mT).to(x.dtype)]
            numbers = len(plans) + torch.arange(len(sets), device=x.device).view(-1, 1, 1)
            plans.extend(_separate_plans(order))
            return [means, weights.unflatten(0, (-1, t)).to(x.dtype), numbers.to(x.dtype)]

        means, *parts = self._members.map(predict_member, x, self._columns)
        return means, DenseCovariance(*parts) if t <= MAX_SMALL_SET else VecchiaLinearOperator.from_plans(
            plans, *parts
        )


class VecchiaStrategy(PredictionStrategy):
    """BoTorch switches fast roots off, and then takes the root of a posterior for its Cholesky factor."""

    def exact_prediction(
        self,
        test_mean: Tensor,
        test_test_covar: DeferredLinearOperator,
        test_train_covar: LinearOperator,
        **options: object,
    ) -> tuple[Tensor, LinearOperator]:
        in_sequence = settings.fast_computations.covar_root_decomposition.off()
        return super().exact_prediction(test_mean, test_test_covar, test_train_covar, in_sequence=in_sequence)


def _dense_root(pattern: Pattern, weights: Tensor, t: int) -> Tensor:
    """inv(W) for each set, `(c, t, t)`, where the slots are in sequence."""
    require_small((len(weights), t), "The joint covariance", "Predict at fewer sets of rows at a time.")
    factor = (
        weights.new_zeros(len(weights), t).scatter_add(1, pattern.indices.long() % t, weights).view(-1, t, t)
    )
    return lower_inverse(factor)


def _separate_plans(sets: TestSets) -> list[Plan]:
    t, whole = sets.rows.shape[1], sets.pattern
    parts = zip(
        sets.rows,
        (whole.indices % t).split(t),
        whole.lengths.split(t),
        (whole.order % t).split(t),
        strict=True,
    )
    return [Plan(rows, Pattern(*arrays)) for rows, *arrays in parts]

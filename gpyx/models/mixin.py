"""Two improvements to prediction that only the model, and not its kernel, can make."""

from typing import Any

import torch
from gpytorch import Module
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from gpyx.core.deferred import DeferredLinearOperator
from gpyx.core.distributed import unsharded
from gpyx.means import find_basis_mean
from gpyx.mlls import profiled_log_prob


class PredictionMixin(Module):
    """Put it before `ExactGP` among the bases of a model that has a gpyx kernel.

    `beta` is then solved for at the final hyperparameters, not at those before the optimiser's last step,
    and a prediction sends only the test rows through `forward`, not the training rows as well.
    """

    def _get_train_prior_distribution(self, train_inputs: list[Tensor], **kwargs: Any) -> MultivariateNormal:
        profile_trend(self, train_inputs, **kwargs)
        return self.forward(*train_inputs, **kwargs)

    def _get_test_prior_mean_and_covariances(
        self, train_inputs: list[Tensor], test_inputs: list[Tensor], **kwargs: Any
    ) -> tuple[Any, ...]:
        for train, test in zip(train_inputs, test_inputs, strict=True):
            if train.shape[-1] != test.shape[-1]:
                raise ValueError(f"x has {test.shape[-1]} columns, but the model has {train.shape[-1]}.")
        prior = self.forward(*test_inputs, **kwargs)
        covariance = prior.lazy_covariance_matrix.evaluate_kernel()
        if not isinstance(covariance, DeferredLinearOperator):
            return super()._get_test_prior_mean_and_covariances(train_inputs, test_inputs, **kwargs)
        train_prior = self.prediction_strategy.train_prior_dist
        batch_shape = torch.broadcast_shapes(
            prior.batch_shape, train_prior.batch_shape, self.train_targets.shape[:-1]
        )
        return prior.mean, covariance, None, batch_shape, prior.event_shape, type(prior)


@torch.no_grad()
def profile_trend(model: Module, train_inputs: list[Tensor], **kwargs: Any) -> None:
    """Solve for the `beta` of an `ExactGP`, if it has one, at its current parameters."""
    if (mean := find_basis_mean(model)) is not None:
        with unsharded():
            marginal = model.likelihood(model.forward(*train_inputs, **kwargs), *train_inputs)
            profiled_log_prob(marginal, model.train_targets, mean)

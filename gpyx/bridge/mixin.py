"""Two improvements to prediction that only the model, and not its kernel, can make."""

from typing import Any

import torch
from gpytorch import Module
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator
from gpyx.bridge.means import find_basis_mean
from gpyx.bridge.mlls import profiled_log_prob
from gpyx.parallel.ranks import unsharded


class PredictionMixin(Module):
    """Put it before `ExactGP` among the bases of a model that has a gpyx kernel.

    `beta` is then solved for at the final hyperparameters, not at those before the optimiser's last step,
    and a prediction sends only the test rows through `forward`, not the training rows as well.
    """

    def _get_train_prior_distribution(self, train_inputs: list[Tensor], **kwargs: Any) -> MultivariateNormal:
        mean = find_basis_mean(self)
        if mean is not None:
            with torch.no_grad(), unsharded():
                marginal = self.likelihood(self.forward(*train_inputs, **kwargs), *train_inputs)
                profiled_log_prob(marginal, self.train_targets, mean)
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

"""What only the model, and not its kernel, can do for predictions and checkpoints."""

from contextlib import AbstractContextManager, nullcontext
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from gpytorch import Module, settings
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import SumLinearOperator
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator
from gpyx.bridge.means import BasisMean, find_basis_mean
from gpyx.bridge.mlls import profiled_log_prob
from gpyx.bridge.record import MODEL_KEY, OWN_KEY, encode, require_match
from gpyx.bridge.strategy import Trend
from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.parallel.ranks import unsharded

_LOCKS: WeakKeyDictionary[BasisMean, RLock] = WeakKeyDictionary()
"""Kept outside the modules, which must stay fit to copy and pickle."""


class PredictionMixin(Module):
    """Put it before `ExactGP` among the bases of a model.

    `beta` is then solved for at the final hyperparameters, not at those before the optimiser's last step,
    and predictions include its uncertainty. With a gpyx kernel, a prediction sends only the test rows
    through `forward`, not the training rows as well, and a checkpoint is checked whole before any of it
    is loaded.
    """

    adds_trend_uncertainty = True
    """If false, calling the model takes `beta` as known."""

    def _get_train_prior_distribution(self, train_inputs: list[Tensor], **kwargs: Any) -> MultivariateNormal:
        mean = find_basis_mean(self)
        if mean is None:
            return self.forward(*train_inputs, **kwargs)
        with self._reading_trend():
            with torch.no_grad(), unsharded():
                marginal = self.likelihood(self.forward(*train_inputs, **kwargs), *train_inputs)
                profiled_log_prob(marginal, self.train_targets, mean)
            prior = self.forward(*train_inputs, **kwargs)
            self._note_trend(prior)
        return prior

    def get_fantasy_model(self, *args: Any, **kwargs: Any) -> Any:
        """The new model keeps this one's estimate of `beta`, with its uncertainty."""
        with self._reading_trend():
            model = super().get_fantasy_model(*args, **kwargs)
            self._note_trend(model.prediction_strategy.train_prior_dist)
        return model

    def _reading_trend(self) -> AbstractContextManager[Any]:
        """Only a trend's latest call tells which inputs `forward` gave it, so threads must take turns."""
        mean = find_basis_mean(self)
        return nullcontext() if mean is None else _LOCKS.setdefault(mean, RLock())

    def _note_trend(self, prior: MultivariateNormal) -> None:
        """Keep the trend's columns with the prior of the training rows, which a strategy holds on to."""
        if self.adds_trend_uncertainty and (trend := self._latest_trend()) is not None:
            prior.trend_columns = (
                trend.columns.detach() if settings.detach_test_caches.on() else trend.columns
            )

    def _latest_trend(self) -> Trend | None:
        mean = find_basis_mean(self)
        if mean is None or mean._last_evaluation is None or not mean.coefficients.numel():
            return None
        return Trend(mean, mean.columns(mean._last_evaluation[0]))

    def _get_test_prior_mean_and_covariances(
        self, train_inputs: list[Tensor], test_inputs: list[Tensor], **kwargs: Any
    ) -> tuple[Any, ...]:
        for train, test in zip(train_inputs, test_inputs, strict=True):
            if train.shape[-1] != test.shape[-1]:
                raise ValueError(f"x has {test.shape[-1]} columns, but the model has {train.shape[-1]}.")
        train_prior = self.prediction_strategy.train_prior_dist
        has_trend = hasattr(train_prior, "trend_columns")
        with self._reading_trend():
            prior = self.forward(*test_inputs, **kwargs)
            trend = self._latest_trend() if has_trend else None
        covariance = prior.lazy_covariance_matrix.evaluate_kernel()
        if isinstance(covariance, DeferredLinearOperator):
            of_targets = self.train_targets.shape[: -len(prior.event_shape)]
            batch_shape = torch.broadcast_shapes(prior.batch_shape, train_prior.batch_shape, of_targets)
            return prior.loc, covariance, trend, batch_shape, prior.event_shape, type(prior)
        mean, covariance, cross, *rest = super()._get_test_prior_mean_and_covariances(
            train_inputs, test_inputs, **kwargs
        )
        if trend is not None:
            weights = self.prediction_strategy.lik_train_train_covar.solve(train_prior.trend_columns)
            covariance = SumLinearOperator(covariance, trend.covariance(cross @ weights))
        return mean, covariance, cross, *rest

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Filed under the kernel, which drops it on loading, so that a model without this mixin can load too.
        for path, module in self.named_modules():
            if isinstance(module, ApproximationKernel):
                destination[f"{prefix}{path}.{MODEL_KEY}"] = encode(self)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Torch calls this before it loads any submodule.
        for path, module in self.named_modules():
            require_match(state_dict.get(f"{prefix}{path}.{OWN_KEY}"), module, f"{prefix}{path}.")
            require_match(state_dict.get(f"{prefix}{path}.{MODEL_KEY}"), self, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

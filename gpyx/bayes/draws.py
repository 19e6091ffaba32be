"""Posterior draws of a model's parameters, and the predictions that average over them."""

import warnings
from copy import deepcopy
from threading import RLock
from typing import Any

import numpy as np
import torch
from gpytorch import settings
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import prediction_strategy
from torch import Tensor

from gpyx.bayes.posterior_density import PosteriorDensity
from gpyx.bridge.means import find_basis_mean
from gpyx.bridge.mlls import ProfiledMarginalLogLikelihood
from gpyx.data import new_inputs
from gpyx.fitting.optimizer import holding_plans
from gpyx.fitting.parameters import ParameterVector
from gpyx.guards.checks import checked_count
from gpyx.guards.notices import each_warning_once
from gpyx.linalg.low_rank import singular_root
from gpyx.models.base import ReadyModel
from gpyx.results.mixture import MixturePrediction, Reader
from gpyx.results.prediction import Prediction
from gpyx.results.response import as_prediction

MAX_R_HAT, MAX_DIVERGENT_SHARE = 1.2, 0.05
"""Beyond either, a run of `MIN_JUDGED_DRAWS` or more gives a warning."""

MIN_JUDGED_DRAWS = 100

_ROUNDING = 1e-12
"""A parameter whose draws vary by less than this share of its size is constant."""

_SETTING_PARAMETERS = RLock()
"""Predicting moves the one copy of the model from draw to draw, so threads take turns."""


class PosteriorDraws:
    """What `sample_posterior` returns. It holds its own copy of the model.

    Attributes:
        values: By parameter name, without `raw_`, in the data's units: `(draws, *shape)`, chain after chain.
        beta: `(draws, p)`: the coefficients of the model's `BasisMean`, or None if it has none.
        effective_size: For each of `values`, the number of independent draws that they are worth.
        r_hat: For each of `values`, the split Gelman-Rubin ratio, which is near 1 if the chains have mixed.
        num_divergences: The draws whose trajectories NUTS cut short.
    """

    def __init__(
        self,
        model: ExactGP,
        density: PosteriorDensity,
        chains: np.ndarray,
        num_divergences: int,
        dtype: torch.dtype,
    ) -> None:
        from pyro.ops.stats import effective_sample_size, split_gelman_rubin

        self._model, self._positions, self._dtype = model, np.concatenate(chains), dtype
        self._coefficients: list[Tensor] = []
        values, betas = [], []
        for position in self._positions:
            density.set(position)
            values.append(density.values())
            betas.append(self._draw_beta())
        by_chain = {
            name: torch.stack([draw[name] for draw in values]).unflatten(0, chains.shape[:2])
            for name in values[0]
        }
        self.values = {name: draws.flatten(0, 1).to(dtype) for name, draws in by_chain.items()}
        self.beta = None if betas[0] is None else torch.stack(betas).to(dtype)  # type: ignore[arg-type]
        # The diagnostics use ranks, which heavy tails cannot distort. Constant entries, such as the
        # diagonal of a correlation matrix, have no ranks and count as perfectly mixed.
        self.effective_size, self.r_hat = {}, {}
        for name, draws in by_chain.items():
            ranks = draws.flatten(0, 1).argsort(0).argsort(0).view_as(draws).double()
            varies = draws.std((0, 1)) > _ROUNDING * draws.abs().mean((0, 1))
            self.effective_size[name] = effective_sample_size(ranks).where(varies, len(self))
            self.r_hat[name] = split_gelman_rubin(ranks).where(varies, 1.0)
        self.num_divergences = num_divergences
        worst = max(ratio for ratios in self.r_hat.values() for ratio in ratios.flatten().tolist())
        if len(self) >= MIN_JUDGED_DRAWS and (
            worst > MAX_R_HAT or num_divergences > MAX_DIVERGENT_SHARE * len(self)
        ):
            warnings.warn(
                f"The chains may not have mixed: the largest r_hat is {worst:.2f}, and {num_divergences} of "
                f"{len(self)} draws diverged. Draw more, or give the parameters tighter priors.",
                stacklevel=3,
            )

    def __len__(self) -> int:
        return len(self._positions)

    def predict(self, x: Any, *, num_draws: int = 50, **options: Any) -> Prediction:
        """Average the model's predictions over evenly spaced draws. Cost: `num_draws` predictions.

        Args:
            x: `(t, d)`.
            num_draws: The most draws to use.
            **options: Those of a ready-made model's `predict`. Other models take `noise=False` for the
                latent function, and pass any other option to their likelihood.
        """
        checked_count(num_draws, "num_draws", 1)
        draws = np.linspace(0, len(self) - 1, min(num_draws, len(self))).round().astype(int)
        x = x.clone() if isinstance(x, Tensor) else deepcopy(x)

        def visit(numbers: list[int], read: Reader) -> list[Tensor]:
            with _SETTING_PARAMETERS, holding_plans(self._model), each_warning_once():
                self._set_middle()
                return [read(k, self._predict_at(draws[k], x, options)).to(self._dtype) for k in numbers]

        return MixturePrediction(visit, len(draws))

    @torch.no_grad()
    def _set_middle(self) -> None:
        """Have the kernel make its plan at the posterior mean, to be held for all draws."""
        ParameterVector(self._model.eval()).set(self._positions.mean(0))
        self._log_likelihood()

    def _log_likelihood(self) -> Tensor:
        model, inputs = self._model, self._model.train_inputs
        mll = ProfiledMarginalLogLikelihood(model.likelihood, model)
        return mll.log_likelihood(model.forward(*inputs), model.train_targets, *inputs)

    @torch.no_grad()
    def _draw_beta(self) -> Tensor | None:
        self._log_likelihood()
        if (mean := find_basis_mean(self._model)) is None:
            return None
        best = mean.coefficients
        mean.coefficients = best + singular_root(mean.coefficient_covariance) @ torch.randn_like(best)
        self._coefficients.append(mean.coefficients)
        return mean.beta

    def _predict_at(self, draw: int, x: Any, options: dict[str, Any]) -> Prediction:
        model, inputs = self._model, self._model.train_inputs
        ParameterVector(model).set(self._positions[draw])
        if isinstance(model, ReadyModel):
            # A ready-made model integrates over beta exactly, and needs no draw of it.
            return model.predict(x, **options)
        x = new_inputs(x, inputs[0], None)
        with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
            if (mean := find_basis_mean(model)) is not None:
                model.forward(*inputs)
                mean.latest_design(len(model.train_targets))
                mean.coefficients = self._coefficients[draw]
            prior = model.forward(*inputs)
            model.prediction_strategy = prediction_strategy(
                inputs, prior, model.train_targets, model.likelihood
            )
            with settings.debug(False):
                latent = model(x)
            if options.get("noise") is False:
                return as_prediction(latent)
            passed = {name: value for name, value in options.items() if value is not True}
            return as_prediction(model.likelihood(latent, x, **passed))

"""How `fit` trains a `ConjugateGP`: cross-validation chooses a pair, and the rest has a closed form."""

from copy import deepcopy
from itertools import product

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.fitting.optimizer import FitResult, Optimizer
from gpyx.results.prediction import normal_crps


def fit_ready_model(optimizer: Optimizer) -> FitResult:
    model, row, column = optimizer.model, 0, 0
    if len(model.lengthscales) * len(model.noise_ratios) > 1 and len(model.train_targets) > 1:
        model.scores = _cross_validate(optimizer)
        row, column = divmod(int(model.scores.argmin()), len(model.noise_ratios))
    _update(model, model.lengthscales[row], model.noise_ratios[column])
    model.train()
    return optimizer.result(True)


@torch.no_grad()
def _update(model: ExactGP, lengthscale: np.ndarray, noise_ratio: float) -> None:
    """Set the output scale, and with it the noise, to the posterior mean."""
    (x,), y, kernel = model.train_inputs, model.train_targets, model.covar_module.base_kernel
    kernel.base_kernel.lengthscale = x.new_tensor(lengthscale)
    kernel.outputscale, model.likelihood.noise = x.new_tensor(1.0), x.new_tensor([noise_ratio])
    marginal = model.likelihood(model.eval().forward(x))
    quadratic, _ = model.mean_module.profile(marginal.lazy_covariance_matrix, y - marginal.mean)
    mean = (model.prior_scale + quadratic / 2) / (model.posterior_shape - 1)
    kernel.outputscale, model.likelihood.noise = mean, noise_ratio * mean


def _cross_validate(optimizer: Optimizer) -> Tensor:
    """The mean score of each pair, `(lengthscales, noise_ratios)`."""
    model = deepcopy(optimizer.model)
    (x,), y, is_crps = model.train_inputs, model.train_targets, model.score == "crps"
    folds = torch.from_numpy(np.random.default_rng(0).permutation(len(y)) % model.num_folds).to(y.device)
    totals = y.new_zeros(len(model.lengthscales), len(model.noise_ratios))
    for fold in folds.unique():
        is_held = folds == fold
        model.set_train_data(x[~is_held], y[~is_held], strict=False)
        for row, column in product(*map(range, totals.shape)):
            _update(model, model.lengthscales[row], model.noise_ratios[column])
            prediction = model.predict(x[is_held])
            errors = y[is_held] - prediction.mean
            losses = normal_crps(errors, prediction.variance.sqrt()) if is_crps else errors.square()
            totals[row, column] += losses.sum()
            optimizer.count_step(-losses.mean().item())
    return totals / len(y) if is_crps else (totals / len(y)).sqrt()

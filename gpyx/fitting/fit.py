"""`fit`, and the standard errors of what it finds."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch
from gpytorch import settings
from gpytorch.kernels import InducingPointKernel, Kernel
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP, IndependentModelList
from torch import Tensor
from tqdm.auto import tqdm

from gpyx.fitting.criteria import information_criteria
from gpyx.fitting.optimizer import (
    FitResult,
    Optimizer,
    approximations,
    evaluate,
    hessian,
    holding_plans,
    is_selection,
)
from gpyx.fitting.parameters import ParameterVector, frozen
from gpyx.fitting.restarts import climb_from_best_start, climb_to_end
from gpyx.guards.checks import require_small
from gpyx.guards.notices import each_warning_once

MAX_STANDARD_ERRORS = 200
"""The most parameters whose Hessian `fit` computes: it takes two gradients for each."""

FLAT_CURVATURE, FLAT_SHARE = 1e-6, 1e-3
"""A parameter is not determined if more than this share of it lies in directions of less curvature."""


def fit(
    model: ExactGP | IndependentModelList,
    *,
    progress: bool | None = None,
    standard_errors: bool = False,
    restricted: bool = False,
    tolerance: float = 0.01,
    max_steps: int = 500,
) -> FitResult:
    """Maximise the marginal likelihood, with any priors, over the parameters that require gradients.

    The work is done in float64, and the model is left in eval mode in its own dtype. After Ctrl-C the
    model holds the best parameters so far, and `KeyboardInterrupt` is raised as usual. A fit that does not
    converge gives scikit-learn's `ConvergenceWarning`.

    Args:
        model: A ready-made model, or any `ExactGP`. Without a gpyx kernel it is factored densely.
            The members of an `IndependentModelList` are fitted one by one, and their results added up.
        progress: Whether to show a progress bar. By default it appears on a terminal after two seconds.
        standard_errors: Whether to compute them, which takes two more gradients for each parameter.
        restricted: Whether to maximise the restricted likelihood (REML), which allows for the variance that
            the trend takes up.
        tolerance: Stop when the optimiser expects to gain less than this many nats, in total. On a
            ridge, several times more may be left.
        max_steps: Give up after this many steps.
    """
    if isinstance(model, IndependentModelList):
        options = {"standard_errors": standard_errors, "restricted": restricted, "tolerance": tolerance}
        return _fit_each(model, progress=progress, max_steps=max_steps, **options)
    with each_warning_once():
        with progress_bar(progress, desc="fit", unit=" steps") as bar, _differentiating(model):
            optimizer = Optimizer(model, bar, tolerance=tolerance, max_steps=max_steps, restricted=restricted)
            if hasattr(model, "fit_with"):
                result = model.fit_with(optimizer)
            else:
                _centre_constant_mean(model)
                kernels = approximations(model)
                result = fit_stock_model(kernels[0] if len(kernels) == 1 else None, optimizer)
        result = replace(result, **information_criteria(model, result.log_likelihood, restricted))
        if standard_errors:
            result = replace(result, standard_errors=find_standard_errors(model, restricted=restricted))
    if not result.converged:
        from sklearn.exceptions import ConvergenceWarning

        advice = "Fit again, or raise max_steps." if result.num_steps >= max_steps else "Try another start."
        message = f"The fit stopped after {result.num_steps} steps without converging. {advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result


def _fit_each(model: IndependentModelList, **options: Any) -> FitResult:
    trainable = [part for member in model.models for part in member.parameters() if part.requires_grad]
    if len(set(trainable)) < len(trainable):
        raise ValueError(
            "The models of this list share parameters, so they cannot be fitted one by one. Give each its "
            "own modules, or train the list with GPyTorch's SumMarginalLogLikelihood."
        )
    results = [fit(member, **options) for member in model.models]
    model.eval()
    errors = {
        f"models.{number}.{name}": value
        for number, result in enumerate(results)
        for name, value in (result.standard_errors or {}).items()
    }
    totals = {
        name: sum(getattr(result, name) for result in results)
        for name in ("log_likelihood", "num_steps", "aic", "bic")
    }
    return FitResult(
        converged=all(result.converged for result in results), standard_errors=errors or None, **totals
    )


@singledispatch
def fit_stock_model(kernel: Kernel | None, optimizer: Optimizer) -> FitResult:
    """The recipe for a user's own `ExactGP`. A method may register a better one for its kernel."""
    climb_from_best_start(optimizer)
    return optimizer.result(climb_to_end(optimizer))


def progress_bar(progress: bool | None, **options: Any) -> tqdm:
    """With None, it appears on a terminal after two seconds."""
    return tqdm(delay=0 if progress else 2, disable=None if progress is None else not progress, **options)


@torch.no_grad()
def _centre_constant_mean(model: ExactGP) -> None:
    """From zero, the output scale would take up a large offset of the targets, and leave a plateau."""
    mean = getattr(model, "mean_module", None)
    # A likelihood with a family has a link, so the mean is not on the targets' scale.
    if isinstance(mean, ConstantMean) and not hasattr(model.likelihood, "family"):
        raw, centre = mean.raw_constant, model.train_targets.mean(-1)
        is_untouched = (
            raw.requires_grad
            and not raw.any()
            and not any(mean.named_priors())
            and not any(mean.constraints())
        )
        if is_untouched and centre.isfinite().all():
            raw.copy_(centre if centre.shape == raw.shape else centre.mean())


def find_standard_errors(model: ExactGP, *, restricted: bool = False) -> dict[str, Tensor]:
    """Those of the trainable parameters, from the observed information; infinite where it is flat."""
    with (
        _differentiating(model),
        frozen(*filter(is_selection, model.modules())),
        holding_plans(model) as kernels,
    ):
        vector = ParameterVector(model)
        centre, loss_at = (
            vector.get(),
            partial(evaluate, vector, Optimizer(model, restricted=restricted).log_posterior),
        )
        if len(centre) > MAX_STANDARD_ERRORS:
            raise ValueError(
                f"Standard errors are limited to {MAX_STANDARD_ERRORS} parameters; the model has "
                f"{len(centre)}. Freeze some of them, or ask for none. A fit is not lost."
            )
        for kernel in kernels:
            kernel.eval()
        try:
            information = model.train_targets.shape[-1] * hessian(loss_at, centre)
        finally:
            # This also solves for `beta` again.
            loss_at(centre)
        curvatures, directions = np.linalg.eigh(information)
        is_flat = curvatures < FLAT_CURVATURE
        variances = directions[:, ~is_flat] ** 2 @ (1 / curvatures[~is_flat])
        variances[(directions[:, is_flat] ** 2).sum(1) > FLAT_SHARE] = np.inf
        return vector.in_value_units(np.sqrt(variances))


@contextmanager
def _differentiating(model: ExactGP) -> Iterator[None]:
    """The conditions under which the likelihood and its gradient are exact enough for an optimiser."""
    dtype = next(
        part.dtype for part in (*model.train_inputs, *model.parameters()) if part.is_floating_point()
    )
    with _exact_log_determinants(model), torch.enable_grad():
        try:
            model.double().train()
            yield
        finally:
            model.to(dtype).eval()


def _exact_log_determinants(model: ExactGP) -> AbstractContextManager[Any]:
    """A line search cannot work with the random ones that GPyTorch uses for larger matrices."""
    if approximations(model):
        return nullcontext()
    n = model.train_targets.shape[-1]
    if not any(isinstance(part, InducingPointKernel) for part in model.modules()):
        require_small((n, n), "Fitting an exact GP", "Wrap its kernel in a VecchiaKernel or a FICKernel.")
    return settings.max_cholesky_size(model.train_targets.numel())

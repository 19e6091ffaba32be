"""The ready-made FIC model."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization

from gpyx.fic.active_set import select_active_set
from gpyx.fic.kernel import FICKernel
from gpyx.means import orthonormalizer
from gpyx.models.base import ReadyModel, default_kernel
from gpyx.models.data import TrainingData, new_inputs, training_data
from gpyx.models.fitting import FitResult, Optimizer
from gpyx.models.lbfgs import Curvature
from gpyx.models.starting_values import column_spreads

MAX_SELECTIONS = 3
"""The most times that `fit` chooses the active set anew after estimating on all rows."""
MIN_GAIN_PER_ROW = 2e-3
"""In nats. A new active set that gains less is not worth another estimation."""
MAX_LEARNING_STEPS = 100
"""For the inducing points, whose last thousands of steps gain little."""


class FICGP(ReadyModel):
    """Regression with the fully independent conditional, as `fitrgp` with `'fic'` for both methods.

    Args:
        x: `(n, d)`: a tensor, array, list or data frame.
        y: `(n,)`. Rows with NaN are left out.
        kernel: The base kernel. By default Matérn 5/2 with one lengthscale a column.
        basis: As for `BasisMean`.
        num_inducing: The most inducing points that a rule chooses.
        active_set: A rule of `select_active_set`, indices of rows of `x`, or points `(u, d)`.
        learn_inducing_points: Whether `fit` moves them. It does so under the variational bound, and then
            estimates the other parameters under `approximation`, so the noise does not collapse.
        approximation: As for `FICKernel`.
        noise: None to learn the variance; a number, or one for each row, to fix it.
        num_candidates: As for `select_active_set`.
        tolerance: As for `select_active_set`.
        seed: Of the selection.
    """

    covar_module: FICKernel

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel | None = None,
        *,
        basis: str | Callable[[Tensor], Tensor] = "constant",
        num_inducing: int = 500,
        active_set: Any = "kmeans",
        learn_inducing_points: bool = False,
        approximation: str = "fic",
        noise: Any = None,
        num_candidates: int = 59,
        tolerance: float = 1e-6,
        seed: int = 0,
    ) -> None:
        data = training_data(x, y)
        base_kernel = default_kernel(data.x.shape[-1], 2.5) if kernel is None else kernel
        super().__init__(
            data, FICKernel(base_kernel, data.x[:0], approximation=approximation), basis=basis, noise=noise
        )
        self.learn_inducing_points = learn_inducing_points
        self._selection: dict[str, Any] | None = None
        if isinstance(active_set, str):
            self._selection = {
                "method": active_set,
                "num_inducing": num_inducing,
                "num_candidates": num_candidates,
                "tolerance": tolerance,
                "seed": seed,
            }
            self.inducing_points = self._select()
        else:
            self.inducing_points = _given_points(x, data, active_set)

    @property
    def inducing_points(self) -> Tensor:
        """`(u, d)`, in the data's units."""
        return self.covar_module.inducing_points

    @inducing_points.setter
    def inducing_points(self, points: Tensor) -> None:
        self.covar_module.inducing_points = points.detach().to(self.train_inputs[0], copy=True)
        self._clear_cache()

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        """Estimate on subsets, then alternate between choosing the active set and estimating on all rows."""
        self.warm_start(optimizer)
        self._select_again(optimizer)
        if self.learn_inducing_points:
            self._learn_points(optimizer)
            return optimizer.result(optimizer.maximize()[1])
        converged = optimizer.maximize()[1]
        for _ in range(MAX_SELECTIONS):
            if not self._select_again(optimizer):
                break
            converged = optimizer.maximize()[1]
        return optimizer.result(converged)

    def _select(self) -> Tensor:
        assert self._selection is not None
        (x,), y = self.train_inputs, self.train_targets.double()
        mean = self.mean_module
        columns = mean.columns(x if callable(mean.basis) else x - x[0] + mean.origin).detach()
        orthonormal = columns.double() @ orthonormalizer(columns)
        residuals = y - orthonormal @ (orthonormal.mT @ y)
        return select_active_set(
            x, kernel=self.covar_module.base_kernel, y=residuals, noise=self.noise, **self._selection
        )

    @torch.no_grad()
    def _select_again(self, optimizer: Optimizer) -> bool:
        """Choose with the present parameters, and keep the new set if the objective gains by it."""
        if self._selection is None:
            return False
        old, new = self.inducing_points, self._select()
        if torch.equal(old, new):
            return False
        before, is_better = optimizer.objective(), False
        try:
            self.inducing_points = new
            is_better = bool(optimizer.objective() > before + MIN_GAIN_PER_ROW)
        finally:
            self.inducing_points = new if is_better else old
        return is_better

    def _learn_points(self, optimizer: Optimizer) -> None:
        fixed, curvature = self.covar_module, optimizer.curvature
        moving = FICKernel(
            fixed.base_kernel, fixed.inducing_points, learn_inducing_points=True, approximation="variational"
        )
        register_parametrization(moving, "inducing_points", _InSpreads(self.train_inputs[0]))
        try:
            self.covar_module, optimizer.curvature = moving, Curvature()
            optimizer.maximize(max_steps=MAX_LEARNING_STEPS)
        finally:
            self.covar_module, optimizer.curvature = fixed, curvature
            self.inducing_points = moving.inducing_points


class _InSpreads(torch.nn.Module):
    """Gives the optimiser coordinates that do not depend on the data's units."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.origin, self.unit = x.mean(0), column_spreads(x)

    def forward(self, coordinates: Tensor) -> Tensor:
        return self.origin + self.unit * coordinates

    def right_inverse(self, points: Tensor) -> Tensor:
        return (points - self.origin) / self.unit


def _given_points(x: Any, data: TrainingData, active_set: Any) -> Tensor:
    """Indices count the caller's rows, those without a target included."""
    if hasattr(active_set, "columns"):
        return new_inputs(active_set, data.x, data.feature_names)
    return select_active_set(new_inputs(x, data.x, data.feature_names), method=active_set)

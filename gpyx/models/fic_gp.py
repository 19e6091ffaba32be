"""The ready-made FIC model."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization

from gpyx.data import TrainingData, new_inputs, training_data
from gpyx.fic.active_set import GREEDY_RULES, RULES, select_active_set
from gpyx.fic.kernel import FICKernel
from gpyx.fitting.fit import FitResult, Optimizer
from gpyx.fitting.lbfgs import Curvature
from gpyx.fitting.parameters import ParameterVector
from gpyx.fitting.starting_values import column_spreads, least_squares_residuals
from gpyx.guards.checks import require_choice
from gpyx.models.base import WARM_START_TOLERANCE, ReadyModel, default_kernel

MAX_SELECTIONS = 3
"""The most times that `fit` chooses the active set anew."""
MIN_GAIN_PER_ROW = 2e-3
"""In nats. A new active set that gains less is not worth another estimation."""
MIN_GAIN_PER_POINT = 1 / 3
"""In nats. A rule that reads the targets can gain nearly this much from pure noise."""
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
        active_set: A rule of `select_active_set`, indices of rows of `x`, or points `(u, d)`. The model
            holds k-means points until `fit` applies a greedy rule. `"auto"` keeps those
            unless the `"likelihood"` rule does clearly better.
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
        active_set: Any = "auto",
        learn_inducing_points: bool = False,
        approximation: str = "fic",
        noise: Any = None,
        num_candidates: int = 59,
        tolerance: float = 1e-9,
        seed: int = 0,
    ) -> None:
        data = training_data(x, y)
        base_kernel = default_kernel(data.x.shape[-1], 2.5) if kernel is None else kernel
        super().__init__(
            data, FICKernel(base_kernel, data.x[:0], approximation=approximation), basis=basis, noise=noise
        )
        self.learn_inducing_points = learn_inducing_points
        self._rule = active_set if isinstance(active_set, str) else None
        self._selection: dict[str, Any] = {
            "num_inducing": num_inducing,
            "num_candidates": num_candidates,
            "tolerance": tolerance,
            "seed": seed,
        }
        if self._rule is None:
            self.inducing_points = _given_points(x, data, active_set)
        else:
            require_choice(self._rule, "active_set", ["auto", *RULES])
            self.inducing_points = self._select("random" if self._rule == "random" else "kmeans")

    @property
    def inducing_points(self) -> Tensor:
        """`(u, d)`, in the data's units."""
        return self.covar_module.inducing_points

    @inducing_points.setter
    def inducing_points(self, points: Tensor) -> None:
        self.covar_module.inducing_points = points.detach().to(self.train_inputs[0], copy=True)
        self._clear_cache()

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        """Alternate between choosing the active set and estimating on subsets, then estimate on all rows."""
        if self._rule in GREEDY_RULES:
            self.inducing_points = self._select(self._rule)
        start = ParameterVector(self).get()
        self.warm_start(optimizer)
        if self._rule == "auto":
            self._alternate("likelihood", optimizer, start)
        elif self._rule not in (None, "random"):
            self._alternate(self._rule, optimizer)
        if self.learn_inducing_points:
            self._learn_points(optimizer)
        return optimizer.result(optimizer.maximize()[1])

    def _select(self, rule: str) -> Tensor:
        (x,) = self.train_inputs
        residuals = least_squares_residuals(self._trend_columns(), self.train_targets)
        kernel = self.covar_module.base_kernel
        return select_active_set(
            x, method=rule, kernel=kernel, y=residuals, noise=self.noise, **self._selection
        )

    @torch.no_grad()
    def _has_room(self) -> bool:
        """Whether the variance that the points leave unexplained costs enough for others to do better."""
        (x,) = self.train_inputs
        unexplained = self.covar_module.unexplained_variance(x[:: 1 + len(x) // 5000]).mean()
        return bool(unexplained > 2 * MIN_GAIN_PER_ROW * self.noise.min())

    def _estimate_roughly(self, optimizer: Optimizer) -> float:
        """Take a few steps on the largest subset of the warm start, and return the objective on all rows."""
        with self._on_subset(max(self.warm_start_sizes(), default=None)):
            optimizer.maximize(tolerance=WARM_START_TOLERANCE, max_steps=10)
        with torch.no_grad():
            return optimizer.objective().item()

    def _alternate(self, rule: str, optimizer: Optimizer, start: np.ndarray | None = None) -> None:
        """Choose new points and estimate with them, for as long as the objective clearly gains.

        The first round begins again from the parameters `start`, if given: estimates made with poor points
        tend to switch off inputs that better points could use.
        """
        vector, value = ParameterVector(self), self._estimate_roughly(optimizer)
        chance_gain = MIN_GAIN_PER_POINT * len(self.inducing_points) if rule == "likelihood" else 0
        margin = max(MIN_GAIN_PER_ROW, chance_gain / len(self.train_targets))
        for _ in range(MAX_SELECTIONS):
            if not self._has_room():
                return
            points, position, curvature = self.inducing_points, vector.get(), deepcopy(optimizer.curvature)
            is_better = False
            try:
                if start is not None:
                    vector.set(start)
                self.inducing_points = self._select(rule)
                if start is not None:
                    self.warm_start(optimizer)
                    start = None
                value, before = self._estimate_roughly(optimizer), value
                is_better = value > before + margin
            finally:
                if not is_better:
                    self.inducing_points, optimizer.curvature = points, curvature
                    vector.set(position)
            if not is_better:
                return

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

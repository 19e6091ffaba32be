"""The ready-made FIC model."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.bridge.means import BasisMean
from gpyx.bridge.strategy import noise_variances
from gpyx.data import Table, new_inputs, read_inputs
from gpyx.fic.active_set import GREEDY_RULES, RULES, select_active_set
from gpyx.fic.kernel import FICKernel
from gpyx.fic.recipe import fit_ready_model
from gpyx.fitting.fit import FitResult, Optimizer
from gpyx.fitting.kernel_choice import with_scale
from gpyx.fitting.starting_values import least_squares_residuals
from gpyx.fitting.warm_start import subset_sizes
from gpyx.guards.checks import require_choice
from gpyx.kernels.tree import select_active_dims
from gpyx.models.base import default_kernel
from gpyx.models.own_kernel import OwnKernelModel
from gpyx.models.varying_noise import with_varying_noise
from gpyx.observations.linked import read_observations
from gpyx.observations.weighted import weighted


class FICGP(OwnKernelModel):
    """A GP with the fully independent conditional, as `fitrgp` with `'fic'` for both methods.

    Args:
        x: `(n, d)`: a tensor, array, list or data frame.
        y: `(n,)`. Rows with NaN are left out.
        kernel: As for `VecchiaGP`, but the default is Matérn 5/2 until `fit` chooses.
        basis: As for `BasisMean`.
        covariates: As for `VecchiaGP`.
        groups: Likewise.
        sample_weight: Likewise.
        num_inducing: The most inducing points that a rule chooses.
        active_set: A rule of `select_active_set`, indices of rows of `x`, or points `(u, d)`. The model
            holds k-means points until `fit` applies a greedy rule. `"auto"` keeps those
            unless the `"likelihood"` rule does clearly better.
        learn_inducing_points: Whether `fit` moves them. It does so under the variational bound, and then
            estimates the other parameters under `approximation`, so the noise does not collapse.
        approximation: As for `FICKernel`.
        variance: `"calibrated"` widens the intervals of `predict` in gaps, if blocks of the training rows
            show that the model is too sure there; `"textbook"` is FIC's own.
        likelihood: As for `VecchiaGP`, and so are `noise`, `exposure`, `trials` and `inference`.
        num_candidates: As for `select_active_set`.
        tolerance: As for `select_active_set`.
        seed: Of the selection.
    """

    covar_module: FICKernel
    # FIC's likelihood favours whatever few points can represent, which under RBF is overconfident in gaps.
    max_smoothness = 2.5

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel | None = None,
        *,
        basis: str | Callable[[Tensor], Tensor] = "constant",
        covariates: Any = None,
        groups: Any = None,
        num_inducing: int = 500,
        active_set: Any = "auto",
        learn_inducing_points: bool = False,
        approximation: str = "fic",
        variance: str = "calibrated",
        likelihood: str = "gaussian",
        noise: Any = None,
        sample_weight: Any = None,
        exposure: Any = None,
        trials: Any = None,
        inference: str = "variational",
        num_candidates: int = 59,
        tolerance: float = 1e-9,
        seed: int = 0,
    ) -> None:
        require_choice(variance, "variance", ["calibrated", "textbook"])
        x = read_inputs(x, covariates, groups)
        data, observations = read_observations(
            x, y, likelihood, noise=noise, exposure=exposure, trials=trials, inference=inference
        )
        observations = weighted(observations, data, sample_weight)
        d, dims = data.x.shape[-1], data.schema.active_dims()
        base_kernel = default_kernel(d, 2.5, dims) if kernel is None else with_scale(kernel)
        covar_module = FICKernel(base_kernel, data.x[:0], approximation=approximation, active_dims=dims)
        mean = BasisMean(basis, d, schema=data.schema)
        super().__init__(data, observations, mean, covar_module)
        if data.schema.groups and observations.is_gaussian and approximation == "variational":
            raise ValueError('The variational bound takes no groups. Pass approximation="fic".')
        self._note_given(kernel)
        # Few points among many rows resolve little of a second scale, which triples the time of the fit.
        self.may_add_term = not subset_sizes(self)
        self.learn_inducing_points, self._variance = learn_inducing_points, variance
        self._rule = active_set if isinstance(active_set, str) else None
        self._selection: dict[str, Any] = {
            "num_inducing": num_inducing,
            "num_candidates": num_candidates,
            "tolerance": tolerance,
            "seed": seed,
        }
        if self._rule is None:
            self.inducing_points = _given_points(x, active_set)
        else:
            require_choice(self._rule, "active_set", ["auto", *RULES])
            self.select_points("random" if self._rule == "random" else "kmeans")

    @property
    def inducing_points(self) -> Tensor:
        """`(u, d)`, in the data's units, without any covariates."""
        return self.covar_module.inducing_points

    @inducing_points.setter
    def inducing_points(self, points: Tensor) -> None:
        self.covar_module.inducing_points = points.detach().to(self.train_inputs[0], copy=True)
        self._clear_cache()

    def fit_with(self, optimizer: Optimizer) -> FitResult:
        return with_varying_noise(optimizer, fit_ready_model(optimizer, self._rule))

    def _conditioning(self) -> dict[str, Any]:
        is_plain = self.observations.is_gaussian and self.covar_module.approximation == "fic"
        return {"measures_gaps": is_plain and self._variance == "calibrated"}

    def select_points(self, rule: str) -> None:
        """Choose the inducing points by a rule of `select_active_set`, at the current parameters."""
        x, kernel = select_active_dims(self.covar_module, *self.train_inputs), self.covar_module.base_kernel
        residuals, noise = self.working_data() if rule in GREEDY_RULES else (None, None)
        self.inducing_points = select_active_set(
            x, method=rule, kernel=kernel, y=residuals, noise=noise, **self._selection
        )

    @torch.no_grad()
    def working_data(self) -> tuple[Tensor, Tensor]:
        """The targets less a trend, and their noise; for non-Gaussian data, those of the present sites."""
        (x,), y = self.train_inputs, self.train_targets
        if self.observations.is_gaussian:
            noise = noise_variances(self.likelihood, y, [x])
            return least_squares_residuals(self.trend_columns(), y), noise
        prior = self._get_train_prior_distribution([x])
        sites = self.likelihood(prior).solve(y, prior.mean)
        residuals, weights = torch.atleast_2d(sites["targets"] - prior.mean, sites["weights"])
        # Of several classes, the one about which the data say the most.
        leading = weights.sum(-1).argmax()
        return residuals[leading], 1 / weights[leading]


def _given_points(x: Table, active_set: Any) -> Tensor:
    """Indices count the caller's rows, those without a target included."""
    inputs = x.values[:, x.schema.inputs]
    if hasattr(active_set, "columns"):
        return new_inputs(active_set, inputs.double(), x.schema.of_inputs())
    return select_active_set(inputs.double(), method=active_set)

"""`sample_posterior`: Pyro's NUTS on a model's hyperparameters."""

import warnings
from copy import deepcopy

import numpy as np
import torch
from gpytorch.models import ExactGP
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from gpyx.bayes.draws import PosteriorDraws
from gpyx.bayes.posterior_density import PosteriorDensity
from gpyx.fitting.fit import progress_bar
from gpyx.fitting.lbfgs import Point
from gpyx.fitting.optimizer import Optimizer, hessian, holding_plans, is_selection, try_step
from gpyx.guards.checks import checked_count
from gpyx.guards.notices import each_warning_once

MAX_SAMPLED = 200
"""The most hyperparameters that are sampled: their curvature takes two gradients for each."""

_MAX_TREE_DEPTH = 7

_MIN_CURVATURE = 1e-5
"""Of the Hessian with a unit diagonal. It bounds the stretch along a ridge."""


def sample_posterior(
    model: ExactGP,
    num_draws: int = 400,
    *,
    num_warmup: int = 50,
    num_chains: int = 1,
    progress: bool | None = None,
) -> PosteriorDraws:
    """Draw the parameters that require gradients, and `beta`, from their posterior. The model is not changed.

    Chains start near the posterior's mode, in coordinates that its curvature makes standard normal, so the
    warm-up has only a step size to find. Randomness comes from torch's global generator. Cost: about five
    gradients of the likelihood a draw.

    Args:
        model: A ready-made model, or an `ExactGP` with a gpyx kernel. Fit it first: the search for the mode
            starts from its parameters. Those without a GPyTorch prior get a weak one in the data's units.
        num_draws: To keep from each chain; at least 4.
        num_warmup: To discard from each chain.
        num_chains: They run one after another.
        progress: Whether to show a progress bar. By default it appears on a terminal after two seconds.
    """
    try:
        from pyro.infer import MCMC, NUTS
    except ImportError as error:
        raise ImportError(
            "sample_posterior needs Pyro. Install it with: pip install 'gpyx[bayes]'"
        ) from error
    length = checked_count(num_draws, "num_draws") + checked_count(num_warmup, "num_warmup")
    if num_draws < 4 or checked_count(num_chains, "num_chains") < 1:
        raise ValueError(f"It takes at least 4 draws and 1 chain; got {num_draws} and {num_chains}.")
    copy = deepcopy(model).double().train()
    for module in filter(is_selection, copy.modules()):
        module.requires_grad_(False)
    size = sum(parameter.numel() for parameter in copy.parameters() if parameter.requires_grad)
    if not 0 < size <= MAX_SAMPLED:
        raise ValueError(
            f"Sampling needs 1 to {MAX_SAMPLED} parameters that require gradients; the model has {size}."
        )
    bar = progress_bar(progress, desc="sample", total=num_chains * length)
    with bar, torch.enable_grad(), each_warning_once():
        density = PosteriorDensity(copy)
        Optimizer(copy).maximize_with_refreshes(lambda: density() / len(copy.train_targets))
        with holding_plans(copy):
            potential, chains, num_divergences = _Potential(density), [], 0
            for _ in range(num_chains):
                chain = MCMC(
                    NUTS(potential_fn=potential, adapt_mass_matrix=False, max_tree_depth=_MAX_TREE_DEPTH),
                    num_draws,
                    num_warmup,
                    initial_params={"z": potential.start()},
                    hook_fn=lambda *_: bar.update(),
                    disable_progbar=True,
                )
                chain.run()
                chains.append(potential.position(chain.get_samples()["z"]))
                num_divergences += len(chain.diagnostics()["divergences"]["chain 0"])
            return PosteriorDraws(copy, density, np.stack(chains), num_divergences, model.train_targets.dtype)


class _Potential:
    """The negative log density of z, for the vector `mode + root @ z`, which undoes the curvature."""

    def __init__(self, density: PosteriorDensity) -> None:
        self._density, self._mode = density, density.get()
        curvature = hessian(self._evaluate, self._mode)
        # The coordinates of a mean module are in the data's units.
        scales = np.abs(curvature.diagonal()).clip(np.finfo(float).tiny) ** -0.5
        eigenvalues, directions = np.linalg.eigh(scales[:, None] * curvature * scales)
        self._root = scales[:, None] * directions / np.sqrt(np.abs(eigenvalues).clip(_MIN_CURVATURE))

    def __call__(self, sites: dict[str, Tensor]) -> Tensor:
        z = sites["z"]
        point = self._evaluate(self.position(z))
        return point.value + (z - z.detach()) @ torch.from_numpy(point.gradient @ self._root)

    def position(self, z: Tensor) -> np.ndarray:
        return self._mode + z.detach().numpy() @ self._root.T

    def start(self) -> Tensor:
        """A random z, no less probable than is typical."""
        z = torch.randn(len(self._mode), dtype=torch.float64, device="cpu")
        highest = self._evaluate(self._mode).value + len(z) + 1
        while self._evaluate(self.position(z)).value > highest:
            z = z / 2
        return z

    def _evaluate(self, position: np.ndarray) -> Point:
        # Trial steps go far astray. The draws that are kept are evaluated again, and do warn.
        with warnings.catch_warnings(action="ignore", category=NumericalWarning):
            return try_step(self._density, self._density, position)

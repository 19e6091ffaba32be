"""`sample_posterior`: Pyro's NUTS on a model's hyperparameters."""

import warnings
from copy import deepcopy
from typing import Any

import numpy as np
import scipy
import torch
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor
from tqdm.auto import tqdm

from gpyx.bayes.draws import PosteriorDraws
from gpyx.bayes.posterior_density import PosteriorDensity
from gpyx.fitting.fit import Optimizer, holding_plans
from gpyx.guards.checks import checked_count
from gpyx.guards.notices import each_warning_once
from gpyx.rvm.prior import ARDPrior

MAX_SAMPLED = 200
"""The most hyperparameters that are sampled: their curvature takes a gradient for each."""

_MAX_TREE_DEPTH = 7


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
    for module in copy.modules():
        if isinstance(module, ARDPrior):
            # The precisions are a choice of basis functions, and most of them are infinite.
            module.requires_grad_(False)
    size = sum(parameter.numel() for parameter in copy.parameters() if parameter.requires_grad)
    if not 0 < size <= MAX_SAMPLED:
        raise ValueError(
            f"Sampling needs 1 to {MAX_SAMPLED} parameters that require gradients; the model has {size}."
        )
    bar = tqdm(
        desc="sample",
        total=num_chains * length,
        delay=0 if progress else 2,
        disable=None if progress is None else not progress,
    )
    with bar, torch.enable_grad(), each_warning_once():
        density = PosteriorDensity(copy)
        optimizer = Optimizer(copy, tqdm(disable=True), tolerance=0.01, max_steps=500)
        optimizer.objective = lambda: density() / len(copy.train_targets)
        optimizer.maximize_with_refreshes()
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
        hessian = scipy.optimize.approx_fprime(self._mode, lambda position: self._evaluate(position)[1], 1e-3)
        hessian = hessian.reshape(len(self._mode), -1)
        # The coordinates of a mean module are in the data's units.
        scales = np.abs(hessian.diagonal()).clip(1e-300) ** -0.5
        eigenvalues, directions = np.linalg.eigh(scales[:, None] * (hessian + hessian.T) / 2 * scales)
        self._root = scales[:, None] * directions / np.sqrt(np.abs(eigenvalues).clip(1e-5))

    def __call__(self, sites: dict[str, Tensor]) -> Tensor:
        z = sites["z"]
        value, gradient = self._evaluate(self.position(z))
        return value + (z - z.detach()) @ torch.from_numpy(gradient @ self._root)

    def position(self, z: Tensor) -> np.ndarray:
        return self._mode + z.detach().numpy() @ self._root.T

    def start(self) -> Tensor:
        """A random z, no less probable than is typical."""
        z, lowest = (
            torch.randn(len(self._mode), dtype=torch.float64, device="cpu"),
            self._evaluate(self._mode)[0],
        )
        while self._evaluate(self.position(z))[0] > lowest + len(z) + 1:
            z = z / 2
        return z

    def _evaluate(self, position: np.ndarray) -> tuple[float, Any]:
        self._density.set(position)
        try:
            # Trial steps go far astray. The draws that are kept are evaluated again, and do warn.
            with warnings.catch_warnings(action="ignore", category=NumericalWarning):
                loss = -self._density()
            value, gradient = loss.item(), self._density.gradient(loss)
        except NanError, NotPSDError, ValueError, torch.linalg.LinAlgError:
            # The mode was fine, so the step is at fault: too far for the factorisation or a prior.
            return np.inf, np.zeros_like(position)
        return (
            (value, gradient) if np.isfinite([value, *gradient]).all() else (np.inf, np.zeros_like(position))
        )

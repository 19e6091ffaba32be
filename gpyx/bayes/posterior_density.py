"""The posterior density of a model's hyperparameters, in coordinates that have no bounds."""

from collections.abc import Callable
from functools import partial

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator
from gpyx.bridge.means import find_basis_mean, orthonormalizer, trend_sums
from gpyx.bridge.mlls import ProfiledMarginalLogLikelihood
from gpyx.fitting.parameters import ParameterVector, constrained_value
from gpyx.fitting.starting_values import start_model

LOG_SPREAD = 3.0
"""The standard deviation of the default prior of a positive parameter's logarithm."""

RAW_SPREAD = 1.5
"""That of any other raw parameter. Between two bounds it is close to uniform."""


class PosteriorDensity(ParameterVector):
    """The density of the vector, up to a constant, with the `beta` of a `BasisMean` integrated out.

    A GPyTorch prior is a density of its closure's value, so it gets the Jacobian from the vector to that
    value. A parameter that no prior determines gets a normal one in the vector, centred on the value that a
    fit would start from; those of a mean module get a flat one.
    """

    def __init__(self, model: ExactGP) -> None:
        super().__init__(model)
        with torch.no_grad():
            if model(*model.train_inputs).batch_shape or model.train_targets.dim() > 1:
                raise ValueError("A batch of models cannot be sampled at once. Build a model for each.")
        self._model, self._mll = model, ProfiledMarginalLogLikelihood(model.likelihood, model)
        self._changes_of_variable: list[tuple[Callable[[], Tensor], list[str]]] = []
        self._to_orthonormal: Tensor | None = None
        free = set(self.parameters)
        for _, module, _, closure, _ in model.named_priors():
            names = self._determined_by(closure(module))
            if names and free.issuperset(names):
                self._changes_of_variable.append((partial(closure, module), names))
                free.difference_update(names)
        given = self.get()
        _set_starting_values(model)
        self._centres = {
            name: centre
            for name, centre in self._split(self.get()).items()
            if name in free and not isinstance(model.get_submodule(name.rpartition(".")[0]), Mean)
        }
        self.set(given)

    def __call__(self) -> Tensor:
        """The log density at the model's current parameters, differentiable by them."""
        model, inputs = self._model, self._model.train_inputs
        total = self._log_marginal_likelihood() + sum(term.loss(*inputs) for term in model.added_loss_terms())
        for _, module, prior, closure, _ in model.named_priors():
            total = total + prior.log_prob(closure(module)).sum()
        for closure, names in self._changes_of_variable:
            by_raw = self._jacobian(closure(), names)
            slopes = [self._jacobian(self._coordinate(name, self.parameters[name]), [name]) for name in names]
            by_vector = by_raw / torch.cat([slope.diagonal() for slope in slopes])
            total = total + torch.linalg.slogdet(by_vector.mT @ by_vector).logabsdet / 2
        for name, centre in self._centres.items():
            spread = RAW_SPREAD if self._lower_bounded(name) is None else LOG_SPREAD
            total = (
                total - ((self._coordinate(name, self.parameters[name]) - centre) / spread).square().sum() / 2
            )
        return total

    def values(self) -> dict[str, Tensor]:
        """Copies of the constrained values, named without `raw_`."""
        return dict(constrained_value(self._model, name) for name in self.parameters)

    def _log_marginal_likelihood(self) -> Tensor:
        model, inputs, mean = self._model, self._model.train_inputs, find_basis_mean(self._model)
        prior = model(*inputs)
        y = model.train_targets
        if mean is None:
            return self._mll.log_likelihood(prior, y, *inputs)
        marginal, (columns, trend) = model.likelihood(prior, *inputs), mean.latest_design(len(y))
        if self._to_orthonormal is None:
            # It is kept, so that its determinant is a constant even if the columns are learned.
            change = orthonormalizer(columns.detach())
            self._to_orthonormal = change[:, change.any(0)]
        columns, offset = columns @ self._to_orthonormal, prior.mean - trend
        if not isinstance(marginal, MultivariateNormal):
            # The second term's gradient omits the mode's movement. NUTS stays exact, as it weighs by values.
            mode = marginal.solve(y, offset, columns)
            return mode["log_likelihood"] + mode["beta_covariance"].logdet() / 2
        _, sums = trend_sums(marginal.lazy_covariance_matrix, columns, y - offset)
        quadratic, logdet = sums.inv_gram_logdet(sums.weights(prior=0.0))
        return -(quadratic[0, 0] + logdet) / 2

    def _determined_by(self, value: Tensor) -> list[str]:
        """The parameters that `value` depends on, if it tells all of their entries."""
        if not value.requires_grad:
            return []
        raws = list(self.parameters.values())
        slopes = torch.autograd.grad(value.sum(), raws, allow_unused=True, retain_graph=True)
        names = [name for name, slope in zip(self.parameters, slopes, strict=True) if slope is not None]
        jacobian = self._jacobian(value, names).detach()
        rank = torch.linalg.matrix_rank(torch.nn.functional.normalize(jacobian, dim=0, eps=1e-300))
        return names if rank == jacobian.shape[1] else []

    def _jacobian(self, value: Tensor, names: list[str]) -> Tensor:
        raws = [self.parameters[name] for name in names]
        rows = [torch.autograd.grad(entry, raws, create_graph=True) for entry in value.flatten()]
        return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


@torch.no_grad()
def _set_starting_values(model: ExactGP) -> None:
    covariance = model(*model.train_inputs).lazy_covariance_matrix.evaluate_kernel()
    if not isinstance(covariance, DeferredLinearOperator):
        raise TypeError("The model must be an ExactGP whose outermost kernel is one of gpyx.")
    start_model(model)

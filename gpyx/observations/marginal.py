"""What a non-Gaussian likelihood makes of a model's output: its marginal likelihood, and its predictions."""

from typing import Any, NoReturn

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator
from gpyx.bridge.means import BasisMean
from gpyx.bridge.strategy import Posterior, PredictionStrategy
from gpyx.guards.checks import require_finite
from gpyx.guards.inference_mode import lasting_tensors
from gpyx.linalg.members import Members
from gpyx.observations import working
from gpyx.observations.families import Observable
from gpyx.observations.smoothers import AtLocations, Locations, Prior

_NARROW = 1e-6


class LatentMarginal:
    """The observations, given a normal distribution of the latent function."""

    def __init__(self, likelihood: Any, latent: MultivariateNormal, exposure: Any, trials: Any) -> None:
        self._likelihood, self.latent, self._exposure, self._trials = likelihood, latent, exposure, trials

    @property
    def family(self) -> Any:
        return self._likelihood.family_of_new_rows(self._trials, self.latent.mean)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean, with the exposure, and the variance on the scale of the link."""
        mean = self.latent.mean
        return mean + self._likelihood.offset_of_new_counts(self._exposure, mean), self.latent.variance

    @property
    def mean(self) -> Tensor:
        return self.family.predictive_mean(*self.moments())

    @property
    def variance(self) -> Tensor:
        return self.family.predictive_variance(*self.moments())

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        latent = self.latent.sample(torch.Size(sample_shape))
        return self._likelihood(latent, exposure=self._exposure, trials=self._trials).sample()

    def log_prob(self, target: Tensor) -> Tensor:
        """The bound or Laplace's value, for a prior at the training inputs. Cost: a few Gaussian ones."""
        return self.solve(target, self.latent.mean)["log_likelihood"]

    def profiled_log_prob(self, target: Tensor, mean: BasisMean) -> Tensor:
        columns, old_mean = mean.latest_design(target.shape[-1])
        result = self.solve(target, self.latent.mean - old_mean, columns)
        mean.coefficients, mean.coefficient_covariance = (
            result["beta"].detach(),
            result["beta_covariance"].detach(),
        )
        return result["log_likelihood"]

    @lasting_tensors()
    def solve(self, y: Tensor, mean: Tensor, columns: Tensor | None = None) -> dict[str, Tensor]:
        """Find each member's sites. Returns fields of `working.Working`, with the members' batch shape."""
        likelihood, prior = self._likelihood, self.latent.lazy_covariance_matrix.evaluate_kernel()
        if not isinstance(prior, DeferredLinearOperator) or not hasattr(prior.kernel, "latent_priors"):
            raise ValueError(
                "log_prob needs an ExactGP in train mode, whose outermost kernel is a VecchiaKernel or a "
                "FICKernel."
            )
        y = y.to(mean.dtype)
        likelihood.require_possible(y)
        require_finite(prior.x1, "the inputs")
        offset = likelihood.offset(likelihood.exposure if self._exposure is None else self._exposure, mean)
        columns = mean.new_empty(mean.shape[-1], 0) if columns is None else columns
        x, scale, mean, size = prior.x1, prior.scale[..., 0, 0], mean + offset, likelihood.num_classes or 1
        if likelihood.num_classes:
            if y.dim() > 1 or prior.kernel.batch_shape or mean.shape[:-1] not in ((), (size,)):
                raise ValueError(
                    f"The {size} classes share a kernel, and only the mean may have their batch axis."
                )
            y = (y == torch.arange(size, device=y.device).unsqueeze(-1)).to(y)
        # The weights differ wherever the targets do, so every entry of the batch is a member.
        members = Members(prior.kernel.batch_shape, x.shape[:-2], (mean + y).shape[:-1], scale.shape)
        noise = _rough_noise(likelihood.family, y.double()).expand(*members.shape, -1).contiguous()
        priors = priors_of_rows(prior.kernel, x, noise, scale)
        data = [
            torch.stack(list(members.unbind(part.double(), dims))).split(size)
            for part, dims in ((y, 1), (mean, 1), (columns, 2))
        ]
        results, counts = [], getattr(likelihood, "sample_weight", 1.0)
        for number, (own_y, own_mean, own_columns) in enumerate(zip(*data, strict=True)):
            own_priors, family = priors[number * size : (number + 1) * size], likelihood.family
            problem = working.Problem(
                own_priors, family, own_y, own_mean, own_columns, likelihood.is_variational, counts
            )
            results.append(self._solve_member(number, problem, prior.kernel.training))
        fields = {
            name: members.stack([row for result in results for row in getattr(result, name)]).to(mean)
            for name in ("beta", "beta_covariance", "targets", "weights")
        }
        values = torch.stack([result.log_likelihood for result in results])
        values = values.view(() if likelihood.num_classes else members.shape).to(mean)
        return fields | {"targets": fields["targets"] - offset, "log_likelihood": values}

    def _solve_member(self, number: int, problem: working.Problem, is_training: bool) -> working.Working:
        """From where the last evaluation of these targets ended, if there was one."""
        last_y, start = self._likelihood.last_moments.get(number, (problem.y[:0], None))
        start = start.to(problem.y) if torch.equal(last_y.to(problem.y), problem.y) else None
        try:
            result = working.solve(problem, start, is_training=is_training)
        except NotPSDError:
            # A line search may have left the start at absurd parameters.
            if start is None:
                raise
            result = working.solve(problem, None, is_training=is_training)
        self._likelihood.last_moments[number] = (problem.y, result.moments.detach())
        return result


@torch.no_grad()
def _rough_noise(family: Observable, y: Tensor) -> Tensor:
    """That of the sites where each row fits well. Unlike theirs, it does not depend on earlier calls."""
    unit = family.unit(y)
    weights = family.expected(y, family.rough_latent(y), torch.full_like(y, _NARROW * unit)).weight
    return 1 / weights.clamp_min(working.MIN_WEIGHT / unit**2)


def locations_of(kernel: Any, x: Tensor) -> Locations:
    """An order or a table of neighbours that the user has given is one of rows, so those stay apart."""
    if hasattr(kernel, "plans") and kernel.plans.rule.is_tied_to_rows:
        return Locations(torch.arange(x.shape[-2], device=x.device), x.shape[-2])
    return Locations.of(x)


def priors_of_rows(kernel: Any, x: Tensor, noise: Tensor, scale: Tensor) -> list[Prior]:
    """One for each entry of the batch of `noise`, `(*batch, n)`, which is roughly that of the sites."""
    locations = locations_of(kernel, x)
    priors = kernel.latent_priors(locations.inputs(x), locations.pool(noise, x[..., :0])[0], scale)
    return priors if locations.size == x.shape[-2] else [AtLocations(prior, locations) for prior in priors]


class SiteStrategy(PredictionStrategy):
    """Predicts from the Gaussian working model, with one site a location."""

    def __init__(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Any,
    ) -> None:
        with torch.no_grad():
            result = likelihood(train_prior_dist).solve(train_labels, train_prior_dist.mean)
        sites = FixedNoiseGaussianLikelihood(torch.ones_like(result["weights"]))
        sites.noise = 1 / result["weights"]
        super().__init__(train_inputs, train_prior_dist, result["targets"], sites)

    def _condition(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> Posterior:
        locations = locations_of(self._kernel, x)
        noise, columns = locations.pool(noise, columns)
        return self._kernel.condition(locations.inputs(x), noise, scale, columns, is_gaussian=False)

    def get_fantasy_strategy(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("New rows move the mode of a non-Gaussian model. Add them with set_train_data.")

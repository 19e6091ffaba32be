"""Non-Gaussian observations in a stock `ExactGP` with a `VecchiaKernel`."""

from typing import Any, NoReturn

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, _GaussianLikelihoodBase
from gpytorch.priors import Prior
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import Parameter

from gpyx.bridge.deferred import DeferredLinearOperator
from gpyx.bridge.means import BasisMean
from gpyx.bridge.record import Recorded
from gpyx.bridge.strategy import Posterior, PredictionStrategy
from gpyx.guards.checks import require_choice, require_finite
from gpyx.guards.inference_mode import lasting_tensors
from gpyx.linalg.members import Members
from gpyx.observations import laplace
from gpyx.observations.families import PLAIN_FAMILIES, SHAPED_FAMILIES, Family

FAMILIES = [*PLAIN_FAMILIES, *SHAPED_FAMILIES]


class LaplaceLikelihood(Recorded, _GaussianLikelihoodBase):
    """Observations from a non-Gaussian family, with the latent values integrated out by Laplace's method.

    It takes the place of the Gaussian likelihood in an `ExactGP` with a `VecchiaKernel`, under the stock or
    the profiled MLL. `likelihood(model(x))` has `mean`, `variance` and `sample` on the response scale.
    The kernel's default variant, which is not defined for such data, then stands for the latent one up to
    800 rows, and for SGV above.

    Args:
        family: `"bernoulli"`, `"poisson"`, `"gamma"`, `"negative_binomial"` or `"beta"`.
        exposure: For counts, `(n,)`: the factor on each training row's rate. Predictions of counts
            then need `exposure=` in the call too.
        shape_prior: For the last three families, a prior on `shape`, which is larger for less scatter.
        shape_constraint: Its constraint; by default it is positive.
    """

    exposure: Tensor | None

    def __init__(
        self,
        family: str,
        *,
        exposure: Tensor | None = None,
        shape_prior: Prior | None = None,
        shape_constraint: Interval | None = None,
    ) -> None:
        require_choice(family, "family", FAMILIES)
        super().__init__(noise_covar=None)
        self.family_name = family
        self.register_buffer("exposure", None if exposure is None else self._checked(exposure))
        if family in SHAPED_FAMILIES:
            self.register_parameter("raw_shape", Parameter(torch.zeros(())))
            self.register_constraint("raw_shape", shape_constraint or Positive(torch.exp, torch.log))
            if shape_prior is not None:
                self.register_prior("shape_prior", shape_prior, _get_shape, _set_shape)
        self.last_modes: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def shape(self) -> Tensor:
        return _get_shape(self)

    @shape.setter
    def shape(self, value: Tensor | float) -> None:
        _set_shape(self, value)

    @property
    def family(self) -> Family:
        if self.family_name in PLAIN_FAMILIES:
            return PLAIN_FAMILIES[self.family_name]()
        return SHAPED_FAMILIES[self.family_name](self.shape)

    def offset(self, exposure: Any, like: Tensor) -> Tensor:
        """The logarithm of `exposure`, in the shape of `like`."""
        if exposure is None:
            return torch.zeros_like(like)
        exposure = self._checked(torch.as_tensor(exposure, dtype=like.dtype, device=like.device))
        if exposure.shape[-1:] not in ((), like.shape[-1:]):
            raise ValueError(f"There are {exposure.shape[-1]} exposures for {like.shape[-1]} rows.")
        return exposure.log().expand_as(like)

    def offset_of_new_counts(self, exposure: Any, like: Tensor) -> Tensor:
        """`offset`, but an exposure is required if the training rows have them."""
        if exposure is None and self.exposure is not None:
            raise ValueError(
                "The training rows have exposures, so new counts need theirs. Pass exposure=, or exposure=1 "
                "for the rate."
            )
        return self.offset(exposure, like)

    def require_possible(self, y: Tensor) -> None:
        """Refuse observations that the family cannot give."""
        if len(bad := (~self.family.is_possible(y)).nonzero()):
            raise ValueError(
                f"Row {int(bad[0, -1])} of y is {y[tuple(bad[0])].item()}, but {self.family_name} "
                f"observations are {self.family.values}."
            )

    def forward(self, function_samples: Tensor, *params: Any, exposure: Any = None) -> Distribution:
        offset = self.offset_of_new_counts(exposure, function_samples)
        return self.family.distribution(function_samples + offset)

    def marginal(
        self, function_dist: MultivariateNormal, *params: Any, exposure: Any = None
    ) -> LaplaceMarginal:
        return LaplaceMarginal(self, function_dist, exposure)

    def expected_log_prob(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "LaplaceLikelihood is for an ExactGP with a VecchiaKernel, not for variational models."
        )

    def _checked(self, exposure: Tensor) -> Tensor:
        if self.family_name not in ("poisson", "negative_binomial"):
            raise ValueError(f"Only counts have an exposure; {self.family_name} observations have none.")
        require_finite(exposure.log().reshape(-1, 1), "log(exposure)", "An exposure must be above 0.")
        return exposure

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "last_modes": {}}


def _get_shape(likelihood: LaplaceLikelihood) -> Tensor:
    return likelihood.raw_shape_constraint.transform(likelihood.raw_shape)


def _set_shape(likelihood: LaplaceLikelihood, value: Tensor | float) -> None:
    value = torch.as_tensor(value, dtype=likelihood.raw_shape.dtype, device=likelihood.raw_shape.device)
    likelihood.initialize(raw_shape=likelihood.raw_shape_constraint.inverse_transform(value))


class LaplaceMarginal:
    """The observations, given a normal distribution of the latent function."""

    def __init__(self, likelihood: LaplaceLikelihood, latent: MultivariateNormal, exposure: Any) -> None:
        self._likelihood, self.latent, self._exposure = likelihood, latent, exposure

    @property
    def family(self) -> Family:
        return self._likelihood.family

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
        return self._likelihood(
            self.latent.sample(torch.Size(sample_shape)), exposure=self._exposure
        ).sample()

    def log_prob(self, target: Tensor) -> Tensor:
        """Laplace's approximation, for a prior at the training inputs. Cost: a few Gaussian likelihoods."""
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
        """Find each member's mode. Returns fields of `laplace.Working`, batched, in the caller's order."""
        likelihood, prior = self._likelihood, self.latent.lazy_covariance_matrix.evaluate_kernel()
        if not isinstance(prior, DeferredLinearOperator) or not hasattr(prior.kernel, "latent_priors"):
            raise ValueError(
                "log_prob needs an ExactGP in train mode, whose outermost kernel is a VecchiaKernel."
            )
        y = y.to(mean.dtype)
        likelihood.require_possible(y)
        require_finite(prior.x1, "the inputs")
        offset = likelihood.offset(likelihood.exposure if self._exposure is None else self._exposure, mean)
        mean = mean + offset
        # The weights differ wherever the targets do, so every entry of the batch is a member.
        x, scale = prior.x1, prior.scale[..., 0, 0]
        members = Members(prior.kernel.batch_shape, x.shape[:-2], (mean + y).shape[:-1], scale.shape)
        columns = mean.new_empty(mean.shape[-1], 0) if columns is None else columns
        priors, results = prior.kernel.latent_priors(x, scale, members.shape), []
        data = zip(
            members.unbind(y, 1),
            members.unbind(mean, 1),
            members.unbind(columns, 2),
            members.unbind(offset, 1),
            strict=True,
        )
        for number, (member, (*parts, member_offset)) in enumerate(zip(priors, data, strict=True)):
            rows, slots = member.plan.rows, member.plan.slots
            problem = laplace.Problem(member, likelihood.family, *(part.double()[rows] for part in parts))
            last_y, start = likelihood.last_modes.get(number, (parts[0][:0], None))
            if start is None or not torch.equal(last_y.to(y), parts[0]):
                start = likelihood.family.rough_latent(parts[0].double())
            working = laplace.solve(problem, start.to(problem.y)[rows])
            likelihood.last_modes[number] = (parts[0].clone(), working.predictor.detach()[slots])
            results.append(
                {
                    "log_likelihood": working.log_likelihood,
                    "beta": working.beta,
                    "beta_covariance": working.beta_covariance,
                    "targets": working.targets[slots] - member_offset,
                    "weights": working.weights[slots],
                }
            )
        return {key: members.stack([result[key] for result in results]).to(mean) for key in results[0]}


class LaplaceStrategy(PredictionStrategy):
    """Predicts from the Gaussian working model at the mode."""

    def __init__(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: LaplaceLikelihood,
    ) -> None:
        with torch.no_grad():
            result = likelihood(train_prior_dist).solve(train_labels, train_prior_dist.mean)
        working = FixedNoiseGaussianLikelihood(torch.ones_like(result["weights"]))
        working.noise = 1 / result["weights"]
        super().__init__(train_inputs, train_prior_dist, result["targets"], working)

    def _condition(self, x: Tensor, noise: Tensor, scale: Tensor, columns: Tensor) -> Posterior:
        return self._kernel.condition(x, noise, scale, columns, is_gaussian=False)

    def get_fantasy_strategy(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("New rows move the mode of a non-Gaussian model. Add them with set_train_data.")

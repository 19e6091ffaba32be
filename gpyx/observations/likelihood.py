"""Non-Gaussian observations in a stock `ExactGP` with a `VecchiaKernel` or a `FICKernel`."""

from functools import partial
from typing import Any, NoReturn

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import _GaussianLikelihoodBase
from gpytorch.priors import Prior
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import Parameter

from gpyx.bridge.record import OWN_KEY, Recorded, decode
from gpyx.guards.checks import checked_count, require_choice, require_finite
from gpyx.observations import families
from gpyx.observations.marginal import LatentMarginal

FAMILIES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "bernoulli": (families.Bernoulli, ()),
    "binomial": (families.Binomial, ()),
    "categorical": (families.Categorical, ()),
    "poisson": (families.Poisson, ()),
    "negative_binomial": (families.NegativeBinomial, ("shape",)),
    "gamma": (families.Gamma, ("shape",)),
    "beta": (families.Beta, ("shape",)),
    "student_t": (families.StudentT, ("scale", "degrees_of_freedom")),
}
"""Each family's class, and the parameters that are learned for it."""

VARIATIONAL_ONLY = ("categorical", "student_t")
"""Laplace's method would need weights that couple the classes, or are negative."""

DEGREES_OF_FREEDOM = (2.0, 500.0)
"""Above 2 the errors have a variance, and by 500 they are as good as normal."""
FIRST_DEGREES_OF_FREEDOM = 4.0


def _get(name: str, likelihood: LatentLikelihood) -> Tensor:
    return getattr(likelihood, f"raw_{name}_constraint").transform(getattr(likelihood, f"raw_{name}"))


def _set(name: str, likelihood: LatentLikelihood, value: Tensor | float) -> None:
    raw, constraint = getattr(likelihood, f"raw_{name}"), getattr(likelihood, f"raw_{name}_constraint")
    value = torch.as_tensor(value, dtype=raw.dtype, device=raw.device)
    likelihood.initialize(**{f"raw_{name}": constraint.inverse_transform(value)})


def _constrained(name: str) -> Any:
    return property(partial(_get, name), partial(_set, name))


class LatentLikelihood(Recorded, _GaussianLikelihoodBase):
    """Observations from a non-Gaussian family, with the latent values integrated out as a subclass says.

    It takes the place of the Gaussian likelihood in an `ExactGP` with a `VecchiaKernel` or a `FICKernel`,
    under the stock or the profiled MLL. `likelihood(model(x))` has `mean`, `variance` and `sample` on the
    response scale. Rows with the same inputs share one latent value.

    Args:
        family: `"bernoulli"`, `"binomial"`, `"categorical"`, `"poisson"`, `"negative_binomial"`, `"gamma"`,
            `"beta"`, or `"student_t"`, which learns `scale` and `degrees_of_freedom`.
        exposure: For counts, `(n,)`: the factor on each training row's rate. Predictions of counts
            then need `exposure=` in the call too.
        trials: For `"binomial"`, `(n,)`. Predictions need `trials=` in the call too.
        num_classes: For `"categorical"`, whose targets are class numbers. The classes share the kernel,
            and the model's output gets a batch axis for them, which a mean may have too.
        shape_prior: For `"negative_binomial"`, `"gamma"` and `"beta"`, a prior on `shape`, which is larger
            for less scatter.
        shape_constraint: Its constraint; by default it is positive.
    """

    is_variational: bool
    exposure: Tensor | None
    trials: Tensor | None
    shape, scale, degrees_of_freedom = map(_constrained, ("shape", "scale", "degrees_of_freedom"))

    def __init__(
        self,
        family: str,
        *,
        exposure: Tensor | None = None,
        trials: Tensor | None = None,
        num_classes: int | None = None,
        shape_prior: Prior | None = None,
        shape_constraint: Interval | None = None,
    ) -> None:
        require_choice(family, "family", list(FAMILIES))
        if family in VARIATIONAL_ONLY and not self.is_variational:
            raise ValueError(f"Laplace's method does not cover {family} observations; variational sites do.")
        if (family == "categorical") != (num_classes is not None):
            raise ValueError("Pass num_classes= for categorical observations, and for no others.")
        super().__init__(noise_covar=None)
        self.family_name = family
        self.num_classes = None if num_classes is None else checked_count(num_classes, "num_classes")
        self.register_buffer("exposure", None if exposure is None else self._checked(exposure))
        self.register_buffer("trials", self._checked_trials(trials))
        for name in FAMILIES[family][1]:
            self.register_parameter(f"raw_{name}", Parameter(torch.zeros(())))
            self.register_constraint(f"raw_{name}", shape_constraint or Positive(torch.exp, torch.log))
        if family == "student_t":
            self.register_constraint("raw_degrees_of_freedom", Interval(*DEGREES_OF_FREEDOM))
            self.degrees_of_freedom = FIRST_DEGREES_OF_FREEDOM
        if shape_prior is not None and hasattr(self, "raw_shape"):
            self.register_prior("shape_prior", shape_prior, partial(_get, "shape"), partial(_set, "shape"))
        # By member of the batch: the targets, and the moments from which the next evaluation starts.
        self.last_moments: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def defining_options(self) -> tuple[str, ...]:  # type: ignore[override]
        # A setting that one side lacks is not compared, so either method can start from the other's fit.
        return ("is_variational",) if self.is_variational else ()

    @property
    def family(self) -> Any:
        """That of the training rows."""
        return self._family_with(self.trials)

    def family_of_new_rows(self, trials: Any, like: Tensor) -> Any:
        """For binomial observations `trials` is a number, or one for each entry of `like`."""
        trials = self._checked_trials(trials)
        return self._family_with(None if trials is None else _one_a_row(trials, "trials", like))

    def _family_with(self, trials: Tensor | None) -> Any:
        kind, names = FAMILIES[self.family_name]
        return kind(*(getattr(self, name) for name in names)) if trials is None else kind(trials)

    def offset(self, exposure: Any, like: Tensor) -> Tensor:
        """The logarithm of `exposure`, in the shape of `like`."""
        if exposure is None:
            return torch.zeros_like(like)
        return self._checked(_one_a_row(exposure, "exposures", like)).log().expand_as(like)

    def offset_of_new_counts(self, exposure: Any, like: Tensor) -> Tensor:
        """`offset`, but an exposure is required if the training rows have them."""
        if exposure is None and self.exposure is not None:
            raise ValueError(
                "The training rows have exposures, so new counts need theirs. Pass exposure=, or exposure=1 "
                "for the rate."
            )
        return self.offset(exposure, like)

    def require_possible(self, y: Tensor, numbers: Tensor | None = None) -> None:
        """Refuse observations that the family cannot give. `numbers` are the rows' in the caller's data."""
        if self.trials is not None:
            _one_a_row(self.trials, "trials", y)
        is_possible = self.family.is_possible(y) & (y < (self.num_classes or torch.inf))
        if len(bad := (~is_possible).nonzero()):
            row = bad[0, -1] if numbers is None else numbers[bad[0, -1]]
            raise ValueError(
                f"Row {int(row)} of y is {y[tuple(bad[0])].item()}, but {self.family_name} "
                f"observations are {self.family.values}."
            )

    def forward(
        self, function_samples: Tensor, *params: Any, exposure: Any = None, trials: Any = None
    ) -> Distribution:
        offset = self.offset_of_new_counts(exposure, function_samples)
        return self.family_of_new_rows(trials, function_samples).distribution(function_samples + offset)

    def marginal(
        self, function_dist: MultivariateNormal, *params: Any, exposure: Any = None, trials: Any = None
    ) -> LatentMarginal:
        return LatentMarginal(self, function_dist, exposure, trials)

    def expected_log_prob(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} is for an ExactGP with a VecchiaKernel or a FICKernel, and not for "
            "GPyTorch's variational models."
        )

    def _checked(self, exposure: Tensor) -> Tensor:
        if self.family_name not in ("poisson", "negative_binomial"):
            raise ValueError(f"Only counts have an exposure; {self.family_name} observations have none.")
        require_finite(exposure.log().reshape(-1, 1), "log(exposure)", "An exposure must be above 0.")
        return exposure

    def _checked_trials(self, trials: Any) -> Tensor | None:
        if self.family_name != "binomial":
            if trials is not None:
                raise ValueError(
                    f"Only binomial observations have trials; {self.family_name} ones have none."
                )
            return None
        if trials is None:
            raise ValueError(
                "Binomial observations need their trials=. With trials=1 the mean is a probability."
            )
        trials = torch.as_tensor(trials)
        if len(bad := (~((trials >= 0) & (trials % 1 == 0))).flatten().nonzero()):
            raise ValueError(f"trials holds whole numbers from 0 up, but entry {int(bad[0])} is not one.")
        return trials if trials.is_floating_point() else trials.double()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "last_moments": {}}


class LaplaceLikelihood(LatentLikelihood):
    """Integrates by Laplace's method, as GPBoost and GPvecchia do. It overestimates sparse counts."""

    is_variational = False


class VariationalLikelihood(LatentLikelihood):
    """Integrates by variational sites: the marginal likelihood is the evidence lower bound."""

    is_variational = True


class RestorableLikelihood(LatentLikelihood):
    """That of a ready-made model: it takes on the method with which a checkpoint was fitted."""

    def __init__(self, family: str, is_variational: bool, **options: Any) -> None:
        self.is_variational = is_variational
        super().__init__(family, **options)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        record = state_dict.get(prefix + OWN_KEY)
        super()._load_from_state_dict(state_dict, prefix, *args)
        was_variational = record is not None and "is_variational" in decode(record)[""]
        self.is_variational, self.last_moments = was_variational or self.family_name in VARIATIONAL_ONLY, {}


def _one_a_row(values: Any, name: str, like: Tensor) -> Tensor:
    values = torch.as_tensor(values, dtype=like.dtype, device=like.device)
    if values.shape[-1:] not in ((), like.shape[-1:]):
        raise ValueError(f"There are {values.shape[-1]} {name} for {like.shape[-1]} rows.")
    return values

"""The prediction of a GP whose output scale is integrated out."""

import numpy as np
import scipy
import torch
from torch import Tensor

from gpyx.observations.families import StudentT
from gpyx.results.prediction import NonNormalPrediction, Prediction


class StudentPrediction(NonNormalPrediction):
    """A joint Student-t prediction with the mean and the covariance of `normal`."""

    def __init__(self, normal: Prediction, degrees_of_freedom: float) -> None:
        super().__init__(normal.mean, normal._covariances)
        self.degrees_of_freedom, self._normal = degrees_of_freedom, normal

    @property
    def _scale(self) -> Tensor:
        return (self.variance * (1 - 2 / self.degrees_of_freedom)).sqrt()

    def _interval(self, tail: float) -> tuple[Tensor, Tensor]:
        half_width = -float(scipy.special.stdtrit(self.degrees_of_freedom, tail)) * self._scale
        return self.mean - half_width, self.mean + half_width

    def _cdf(self, value: Tensor) -> Tensor:
        return StudentT(self._scale, self.mean.new_tensor(self.degrees_of_freedom)).cdf(value, self.mean)

    def _log_density(self, y: Tensor) -> Tensor:
        return torch.distributions.StudentT(self.degrees_of_freedom, self.mean, self._scale, False).log_prob(
            y
        )

    def _sample(self, n: int) -> Tensor:
        nu = self.mean.new_tensor(self.degrees_of_freedom)
        factors = ((nu - 2) / torch.distributions.Chi2(nu).sample((n, 1))).sqrt()
        return self.mean + factors * (self._normal.sample(n) - self.mean)

    def _marginal_draws(self, n: int, generator: np.random.Generator) -> Tensor:
        errors = generator.standard_t(self.degrees_of_freedom, (n, len(self.mean)))
        return self.mean + self._scale * self.mean.new_tensor(errors)

"""Labels whose probabilities the model works out itself, as a relevance vector machine does."""

from typing import NoReturn

from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import _GaussianLikelihoodBase
from torch import Tensor, nn, zeros

from gpyx.observations.model import ObservationModel


class NoLikelihood(_GaussianLikelihoodBase):
    """`ExactGP` insists on a likelihood of this base. It has no parameters, only a checkpoint's keys."""

    def __init__(self, family_name: str) -> None:
        super().__init__(noise_covar=nn.Module())
        self.family_name = family_name
        self.noise_covar.register_buffer("raw_noise", zeros(1))
        self.noise_covar.raw_noise_constraint = GreaterThan(0.0)


class Labels(ObservationModel):
    """Two or more classes."""

    @property
    def noise(self) -> NoReturn:
        raise ValueError("A classifier has no noise variance.")

    def start(self, x: Tensor, y: Tensor, columns: Tensor, *, overwrite: bool) -> Tensor:
        return y.new_ones(())

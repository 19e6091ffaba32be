"""Non-Gaussian observation models, as functions of the latent value f."""

from gpyx.observations.families.base import Family, Observable
from gpyx.observations.families.categorical import Categorical
from gpyx.observations.families.log_link import Gamma, NegativeBinomial, Poisson
from gpyx.observations.families.logit_link import Bernoulli, Beta, Binomial
from gpyx.observations.families.student import StudentT

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Family",
    "Gamma",
    "NegativeBinomial",
    "Observable",
    "Poisson",
    "StudentT",
]

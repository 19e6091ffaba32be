"""Scalable Gaussian processes for GPyTorch: Vecchia, FIC and the relevance vector machine."""

from gpyx.core.distributed import sharded
from gpyx.core.low_rank_operator import FICLinearOperator
from gpyx.fic.active_set import select_active_set
from gpyx.fic.kernel import FICKernel
from gpyx.kernels.anisotropic import AnisotropicKernel
from gpyx.kernels.coregionalization import CoregionalizationKernel
from gpyx.kernels.general_matern import GeneralMaternKernel
from gpyx.kernels.lonlat import LonLatKernel
from gpyx.means import BasisMean
from gpyx.mlls import ProfiledMarginalLogLikelihood
from gpyx.models.conjugate_gp import ConjugateGP
from gpyx.models.draws import PosteriorDraws
from gpyx.models.fic_gp import FICGP
from gpyx.models.fitting import FitResult, fit
from gpyx.models.mixin import PredictionMixin
from gpyx.models.multi_output_gp import MultiOutputGP
from gpyx.models.output_mean import MultiOutputMean
from gpyx.models.prediction import Prediction
from gpyx.models.rvm import RVM
from gpyx.models.sampling import sample_posterior
from gpyx.models.scores import scores
from gpyx.models.vecchia_gp import VecchiaGP
from gpyx.rvm.kernel import DesignKernel, RVMKernel
from gpyx.rvm.likelihood import RVMLikelihood
from gpyx.rvm.prior import ARDPrior
from gpyx.rvm.solvers import ReestimationSolver, SequentialSolver
from gpyx.vecchia.kernel import VecchiaKernel
from gpyx.vecchia.latent.likelihood import LaplaceLikelihood
from gpyx.vecchia.minibatch import MinibatchMarginalLogLikelihood
from gpyx.vecchia.operator import VecchiaLinearOperator
from gpyx.vecchia.search import maximin_order, ordered_neighbors

__all__ = [
    "ARDPrior",
    "AnisotropicKernel",
    "BasisMean",
    "ConjugateGP",
    "CoregionalizationKernel",
    "DesignKernel",
    "FICGP",
    "FICKernel",
    "FICLinearOperator",
    "FitResult",
    "GeneralMaternKernel",
    "LaplaceLikelihood",
    "LonLatKernel",
    "MinibatchMarginalLogLikelihood",
    "MultiOutputGP",
    "MultiOutputMean",
    "PosteriorDraws",
    "Prediction",
    "PredictionMixin",
    "ProfiledMarginalLogLikelihood",
    "RVM",
    "RVMKernel",
    "RVMLikelihood",
    "ReestimationSolver",
    "SequentialSolver",
    "VecchiaGP",
    "VecchiaKernel",
    "VecchiaLinearOperator",
    "fit",
    "maximin_order",
    "ordered_neighbors",
    "sample_posterior",
    "scores",
    "select_active_set",
    "sharded",
]

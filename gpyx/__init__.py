"""Scalable Gaussian processes for GPyTorch: Vecchia, FIC and the relevance vector machine."""

from gpyx.bayes.conjugate_gp import ConjugateGP
from gpyx.bayes.draws import PosteriorDraws
from gpyx.bayes.sampling import sample_posterior
from gpyx.bridge import patches as _patches
from gpyx.bridge.means import BasisMean
from gpyx.bridge.mixin import PredictionMixin
from gpyx.bridge.mlls import ProfiledMarginalLogLikelihood
from gpyx.bridge.output_mean import MultiOutputMean
from gpyx.fic.active_set import select_active_set
from gpyx.fic.kernel import FICKernel
from gpyx.fitting.approximation import approximation_error
from gpyx.fitting.fit import FitResult, fit
from gpyx.kernels.anisotropic import AnisotropicKernel
from gpyx.kernels.coregionalization import CoregionalizationKernel
from gpyx.kernels.general_matern import GeneralMaternKernel
from gpyx.kernels.lonlat import LonLatKernel
from gpyx.kernels.nonstationary import NonstationaryKernel
from gpyx.linalg.low_rank_operator import FICLinearOperator
from gpyx.models.fic_gp import FICGP
from gpyx.models.leave_one_out import leave_one_out
from gpyx.models.multi_output_gp import MultiOutputGP
from gpyx.models.rvm import RVM
from gpyx.models.vecchia_gp import VecchiaGP
from gpyx.observations.likelihood import LaplaceLikelihood, VariationalLikelihood
from gpyx.parallel.ranks import sharded
from gpyx.results.prediction import Prediction
from gpyx.results.scores import scores
from gpyx.rvm.kernel import DesignKernel, RVMKernel
from gpyx.rvm.likelihood import RVMLikelihood
from gpyx.rvm.prior import ARDPrior
from gpyx.rvm.solvers import ReestimationSolver, SequentialSolver
from gpyx.saving.files import load, save
from gpyx.vecchia.factor.operator import VecchiaLinearOperator
from gpyx.vecchia.graph.points import maximin_order, ordered_neighbors
from gpyx.vecchia.kernel import VecchiaKernel
from gpyx.vecchia.minibatch import MinibatchMarginalLogLikelihood

_patches.install()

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
    "NonstationaryKernel",
    "PosteriorDraws",
    "Prediction",
    "PredictionMixin",
    "ProfiledMarginalLogLikelihood",
    "RVM",
    "RVMKernel",
    "RVMLikelihood",
    "ReestimationSolver",
    "SequentialSolver",
    "VariationalLikelihood",
    "VecchiaGP",
    "VecchiaKernel",
    "VecchiaLinearOperator",
    "approximation_error",
    "fit",
    "leave_one_out",
    "load",
    "maximin_order",
    "ordered_neighbors",
    "sample_posterior",
    "save",
    "scores",
    "select_active_set",
    "sharded",
]

"""Compiled loops for large problems on the CPU."""

from gpyx.vecchia.backends.interface import Backend
from gpyx.vecchia.backends.numba import dense, pairs, selection, sparse, terms

BACKEND = Backend("numba", pairs, sparse, terms, selection.select, dense.times_covariance, terms.deviance)

"""Compiled loops for large problems on the CPU."""

from gpyx.vecchia.backends.interface import Backend
from gpyx.vecchia.backends.numba import pairs, sparse, terms

BACKEND = Backend("numba", pairs, sparse, terms)

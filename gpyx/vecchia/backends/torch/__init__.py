"""Batched torch for any device, and for problems too small to wait for a compiler."""

from gpyx.vecchia.backends.interface import Backend
from gpyx.vecchia.backends.torch import pairs, sparse, terms

BACKEND = Backend("torch", pairs, sparse, terms)

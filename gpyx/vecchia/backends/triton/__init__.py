"""Fused kernels for large problems on NVIDIA GPUs. `launch.py` lists the rules that they follow."""

from gpyx.vecchia.backends.interface import Backend
from gpyx.vecchia.backends.triton import pairs, sparse, terms

BACKEND = Backend("triton", pairs, sparse, terms)

"""The rule of sparse general Vecchia for a small graph, which should not wait for the compiler."""

import numpy as np


def choose_latent(indices: np.ndarray, lengths: np.ndarray, sequence: np.ndarray) -> np.ndarray:
    """As in `numba/latent.py`, with a table of n^2 booleans."""
    n, width = indices.shape
    has_latent = np.eye(n, dtype=bool)
    for row in sequence[lengths[sequence] > 1]:
        neighbors = indices[row, 1 : lengths[row]]
        shared = has_latent[neighbors][:, neighbors]
        has_latent[row, neighbors] = shared[shared.sum(1).argmax()]
    return np.take_along_axis(has_latent, indices, 1) & (np.arange(width) < lengths[:, None])

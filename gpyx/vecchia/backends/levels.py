"""The levels of a square pattern: sets of rows that refer only to rows of earlier levels."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpyx.parallel.compiler import compiled
from gpyx.vecchia.backends.numba.pieces import in_turn
from gpyx.vecchia.backends.pattern import Pattern


class Levels(NamedTuple):
    """Level i is the rows `sequence[bounds[i]:bounds[i + 1]]`."""

    sequence: Tensor
    bounds: list[int]


def levels(pattern: Pattern) -> Levels:
    """Found once for a pattern, on the host, since the recursion is sequential. Cost: O(rows width)."""
    if Levels not in pattern.cache:
        rows = (part.cpu().numpy() for part in (pattern.indices, pattern.lengths, pattern.order))
        depths = np.zeros(len(pattern.lengths), np.int32)
        in_turn(_find_depths, len(depths), pattern.width, *rows, depths)
        sequence = torch.from_numpy(depths).to(pattern.indices.device).argsort(stable=True).int()
        pattern.cache[Levels] = Levels(sequence, [0, *np.bincount(depths).cumsum().tolist()])
    return pattern.cache[Levels]


@compiled
def _find_depths(
    start: int, stop: int, indices: ndarray, lengths: ndarray, sequence: ndarray, depths: ndarray
) -> None:
    for row in sequence[start:stop]:
        for k in range(1, lengths[row]):
            depths[row] = max(depths[row], depths[indices[row, k]] + 1)

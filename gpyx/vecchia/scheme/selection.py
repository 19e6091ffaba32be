"""Informative neighbours (Huan and others 2023): the candidates that most lower a row's variance, in turn."""

import torch
from torch import Tensor

from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.interface import Blocks
from gpyx.vecchia.backends.pattern import MIN_CANDIDATE_VARIANCE, SELECTION_TIE, Pattern, compacted
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.conditionals import joined_terms
from gpyx.vecchia.factor.covariance import PairFunction
from gpyx.vecchia.graph.neighborhoods import Neighborhoods
from gpyx.vecchia.scheme.knots import Knots, features_at

NEAREST_CANDIDATES, OTHER_CANDIDATES = 4, 3
"""For each neighbour to select: from the nearest rows, and from the other scales and metrics."""

MAX_FEATURE_ENTRIES = 2**25
_ENTRIES_PER_BATCH = {"cpu": 2**22, "cuda": 2**27}


@torch.no_grad()
def informative_neighbors(
    problem: Problem, knots: Knots | None, search: Neighborhoods, rows: Tensor, m: int
) -> Tensor:
    """For each of `rows`, m earlier rows, padded with -1. It is quickest if near rows are listed together.

    Cost: O(m^2 (m + d + u)) a row, for u knots.
    """
    result, size = [], MAX_FEATURE_ENTRIES // (1024 if knots is None else max(1024, 2 * len(knots.whitener)))
    for part in rows.split(size):
        candidates = search.around(part, search.positions[part], NEAREST_CANDIDATES * m, OTHER_CANDIDATES * m)
        used, pattern = compacted(torch.cat([part.unsqueeze(-1), candidates], -1), len(problem.x))
        kernel, x, noise, scale = problem.take(used)
        blocks = Blocks(pattern, (noise / scale).double(), noise[:0], features_at(knots, x))
        select = choice.for_blocks(pattern, len(problem.x)).select
        if select is not None and (terms := joined_terms(kernel, x)):
            chosen = select(blocks, terms, m)
        else:
            chosen = _select_in_batches(kernel.on_pairs(x), blocks, m)
        result.append(used[chosen].where(chosen >= 0, -1))
    return torch.cat(result)


def _select_in_batches(on_pairs: PairFunction, blocks: Blocks, m: int) -> Tensor:
    pattern, depth = blocks.pattern, m + (0 if blocks.features is None else blocks.features.shape[1])
    size = max(1, _ENTRIES_PER_BATCH.get(pattern.indices.device.type, 2**24) // (pattern.width * depth))
    variables = torch.arange(len(blocks.diagonal), device=pattern.indices.device)
    variances = on_pairs(variables, variables) + blocks.diagonal
    parts = zip(pattern.indices.split(size), pattern.lengths.split(size), strict=True)
    return torch.cat([_select(on_pairs, variances, blocks.features, Pattern(*part), m) for part in parts])


def _select(
    on_pairs: PairFunction, variances: Tensor, features: Tensor | None, pattern: Pattern, m: int
) -> Tensor:
    """A Cholesky factorisation of each row's block. The features are the first columns of its factor."""
    members, whole = pattern.indices.long(), variances[pattern.indices]
    known = whole.new_empty(len(members), 0, pattern.width) if features is None else features[members].mT
    factor, rank = torch.nn.functional.pad(known, (0, 0, 0, m)).contiguous(), known.shape[1]

    def covariances(place: Tensor, depth: int) -> Tensor:
        values = on_pairs(members.gather(1, place).expand_as(members).flatten(), members.flatten())
        pivot = factor[:, :depth].take_along_dim(place.unsqueeze(1), 2)
        return values.view_as(whole) - (pivot.mT @ factor[:, :depth]).squeeze(1)

    left, with_own = whole - known.square().sum(1), covariances(torch.zeros_like(members[:, :1]), rank)
    left[:, 0], chosen = 0.0, []
    for depth in range(rank, rank + m):
        is_open = pattern.is_entry & (left > MIN_CANDIDATE_VARIANCE * whole)
        gains = (with_own.square() / left).where(is_open, -1.0)
        best = (gains * (1 + SELECTION_TIE) >= gains.amax(1, keepdim=True)).byte().argmax(1, keepdim=True)
        is_found = is_open.gather(1, best)
        chosen.append(members.gather(1, best).where(is_found, -1))
        scale = left.gather(1, best).rsqrt().where(is_found, 0.0)
        factor[:, depth] = new = covariances(best, depth) * scale
        with_own = with_own - new * with_own.gather(1, best) * scale
        left = (left - new.square()).scatter_(1, best, 0.0)
    return torch.cat(chosen, 1)

"""The rows of the factor in plain torch, for second derivatives. Cost: O(width^2) memory a row."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpyx.guards.checks import require_small
from gpyx.kernels.profiles import plain_profile
from gpyx.vecchia.backends.interface import Blocks, Terms
from gpyx.vecchia.backends.pattern import PairTable


def from_terms(blocks: Blocks, terms: Terms) -> Tensor:
    """The weights for a sum of stationary terms."""
    profiles, widths, variances, coordinates = terms

    def between(left: Tensor, right: Tensor) -> Tensor:
        parts = zip(profiles, variances, coordinates.split(list(widths), -1), strict=True)
        return torch.stack([scale * plain_profile(kind, z[left], z[right]) for kind, scale, z in parts]).sum(
            0
        )

    return _weights(blocks, between)


def from_pairs(blocks: Blocks, tables: Sequence[PairTable], values: Sequence[Tensor]) -> Tensor:
    """The weights for the kernel's `values` on the pairs of each table."""
    size = int(blocks.pattern.indices.max()) + 1

    def key(left: Tensor, right: Tensor) -> Tensor:
        return left.minimum(right).long() * size + left.maximum(right)

    keys, order = torch.cat([key(table.left, table.right) for table in tables]).sort()
    ordered = torch.cat(list(values)).double()[order]
    return _weights(blocks, lambda left, right: ordered[torch.searchsorted(keys, key(left, right))])


def _weights(blocks: Blocks, between: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    pattern, diagonal, jitter, features, _ = blocks
    is_entry, width = pattern.is_entry, pattern.width
    require_small((len(is_entry), width, width), "A second derivative", "Take it at fewer rows at a time.")
    rows = pattern.indices.where(is_entry, pattern.indices[:, :1]).long()
    identity = torch.eye(width, dtype=diagonal.dtype, device=diagonal.device)
    matrices = between(rows.unsqueeze(-1), rows.unsqueeze(-2))
    matrices = matrices + (diagonal[rows] if diagonal.dim() == 1 else diagonal).diag_embed()
    matrices = matrices * (1 + jitter.max() * identity)
    if features is not None:
        matrices = matrices - features[rows] @ features[rows].mT
    matrices = matrices.where(is_entry.unsqueeze(-1) & is_entry.unsqueeze(-2), identity)
    # A row is the first column of its block's precision, over the root of the first entry.
    # No LU factorisation: on several threads, MKL's fails for batches of wide matrices.
    column = torch.cholesky_solve(identity[:, :1], torch.linalg.cholesky(matrices))[..., 0]
    return column / column[:, :1].sqrt()

"""Products and triangular solves with a sparse factor W. Each costs O(rows width k) for k columns."""

import numpy as np
import scipy
import torch
from torch import Tensor

from gpyx.vecchia.backends.pattern import HOST, Pattern

MAX_GATHERED_ENTRIES = 2**24


def multiply(pattern: Pattern, weights: Tensor, columns: Tensor) -> Tensor:
    masked = _masked(pattern, weights)
    parts = [(masked * _gathered(pattern, part)).sum(-1) for part in _split(pattern, columns)]
    return torch.cat(parts).T.to(columns).contiguous()


def multiply_transposed(pattern: Pattern, weights: Tensor, columns: Tensor, size: int) -> Tensor:
    masked, indices, parts = _masked(pattern, weights), pattern.indices.flatten().long(), []
    for part in _split(pattern, columns):
        products = (masked * part.T.unsqueeze(-1)).flatten(1)
        total = masked.new_zeros(len(products), size)
        parts.append(total.scatter_add_(1, indices.expand_as(products), products))
    return torch.cat(parts).T.to(columns).contiguous()


def sampled_outer(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(pattern.indices.shape, dtype=torch.float64)
    for left_part, right_part in zip(_split(pattern, left), _split(pattern, right), strict=True):
        total += (_gathered(pattern, right_part) * left_part.T.unsqueeze(-1)).sum(0)
    return _masked(pattern, total)


def solve(pattern: Pattern, weights: Tensor, columns: Tensor, transposed: bool) -> Tensor:
    """For small factors. A GPU makes the triangle dense, which spares it a trip to the host."""
    if not weights.is_cpu:
        order, masked = pattern.order.long(), _masked(pattern, weights)
        dense = masked.new_zeros(len(order), len(order)).scatter_add_(1, pattern.indices.long(), masked)
        lower = dense[order][:, order]
        solved = torch.linalg.solve_triangular(
            lower.mT if transposed else lower, columns[order].double(), upper=transposed
        )
        return torch.empty_like(columns).index_copy_(0, order, solved.to(columns))
    sequence = pattern.order.numpy()
    matrix = to_scipy(pattern, weights, len(weights))[sequence][:, sequence]
    ordered = columns.detach().double().numpy()[sequence]
    result = np.empty_like(ordered)
    result[sequence] = scipy.sparse.linalg.spsolve_triangular(
        matrix.T if transposed else matrix, ordered, lower=not transposed
    )
    return torch.from_numpy(result).to(columns)


def inverse_diagonal(lower: scipy.sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """Some of the diagonal of inv(lower.T @ lower). Cost: O(entries) each, so for small factors only."""
    units = np.equal.outer(np.arange(lower.shape[0]), targets).astype(float)
    return np.square(scipy.sparse.linalg.spsolve_triangular(lower.T, units, lower=False)).sum(0)


def to_scipy(pattern: Pattern, weights: Tensor, num_variables: int) -> scipy.sparse.csr_array:
    """W in float64."""
    pattern = pattern.on(HOST)
    is_entry = pattern.is_entry.numpy()
    starts = np.concatenate([[0], pattern.lengths.numpy().cumsum()]).astype(np.int32)
    entries = weights.detach().cpu().double().numpy()[is_entry]
    return scipy.sparse.csr_array(
        (entries, pattern.indices.numpy()[is_entry], starts), shape=(len(weights), num_variables)
    )


def _gathered(pattern: Pattern, columns: Tensor) -> Tensor:
    """The values at each entry's variable, `(k, rows, width)`."""
    indices = pattern.indices.flatten().long().expand(columns.shape[1], -1)
    return columns.T.double().contiguous().gather(1, indices).unflatten(1, pattern.indices.shape)


def _masked(pattern: Pattern, weights: Tensor) -> Tensor:
    return weights.double().where(pattern.is_entry, 0.0)


def _split(pattern: Pattern, columns: Tensor) -> tuple[Tensor, ...]:
    return columns.split(max(1, MAX_GATHERED_ENTRIES // max(1, pattern.indices.numel())), -1)

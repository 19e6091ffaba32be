"""Parts of a matrix, for inner loops."""

from torch import Tensor


def take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    """`matrix[:, columns]`. On the CPU, `gather` is two to six times faster at it than `index_select`."""
    return matrix.gather(1, columns.expand(matrix.shape[0], -1))


def principal_block(matrix: Tensor, index: Tensor) -> Tensor:
    """`matrix[index][:, index]`."""
    return take_columns(matrix.index_select(0, index), index)

"""A trend for each of several outputs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from gpyx.bridge.means import BasisMean
from gpyx.data import Schema
from gpyx.kernels.tree import split_outputs


class MultiOutputMean(BasisMean):
    """A `BasisMean` for rows whose last column is the index of an output, with coefficients for each.

    `beta` has shape `(*batch, q p)`, and lists those of output 0 first.

    Args:
        basis: As for `BasisMean`. It sees the locations, without the index.
        num_outputs: q.
        input_size: The number of columns of a location. Optional, as for `BasisMean`.
        schema: Of the locations, as for `BasisMean`.
    """

    def __init__(
        self,
        basis: str | Callable[[Tensor], Tensor],
        num_outputs: int,
        input_size: int | None = None,
        *,
        schema: Schema | None = None,
    ) -> None:
        super().__init__(basis, input_size, schema=schema)
        self.num_outputs = num_outputs
        self.beta = torch.zeros(num_outputs * self._size)

    def columns(self, x: Tensor) -> Tensor:
        locations, outputs = split_outputs(x, self.num_outputs)
        columns = self._of_one_output().columns(locations)
        return (one_hot(outputs, self.num_outputs).unsqueeze(-1) * columns.unsqueeze(-2)).flatten(-2)

    def labels(self, schema: Schema) -> list[str]:
        own = self._of_one_output().labels(schema)
        return [f"{output}, {label}" for output in range(self.num_outputs) for label in own]

    def _to_plain_columns(self) -> Tensor:
        block = self._of_one_output()._to_plain_columns()
        return torch.kron(torch.eye(self.num_outputs, dtype=block.dtype, device=block.device), block)

    def _of_one_output(self) -> BasisMean:
        single = BasisMean(self.basis, schema=self.schema)
        single.coefficients = self.coefficients[..., : self._size // self.num_outputs]
        # The origin is a single zero until it has been taken from the inputs, index included.
        single.origin = self.origin if self.origin.shape[-1] == 1 else self.origin[..., :-1]
        return single

"""The columns that covariates add to a trend."""

import torch
from torch import Tensor

from gpyx.data import Schema


class Covariates:
    """A number enters as it is, and text as an indicator for each level but the first.

    Args:
        has_constant: Whether the trend has one. If not, the first column of text keeps all of its levels.

    Attributes:
        sources: For each of the trend's columns, the position in `x` that it comes from.
        labels: And its name.
    """

    def __init__(self, schema: Schema, has_constant: bool) -> None:
        self.schema, self.sources, self.labels, self._codes = schema, list[int](), list[str](), list[int]()
        for position in schema.covariates:
            name, levels = schema.labels[position], schema.levels.get(position)
            codes = [-1] if levels is None else range(has_constant, len(levels))
            has_constant |= levels is not None
            self.sources += [position] * len(codes)
            self.labels += [f"{name}={levels[code]}" if levels else str(name) for code in codes]
            self._codes += codes

    def columns(self, x: Tensor, origin: Tensor) -> Tensor:
        """For `(*batch, n, d)`, with numbers taken about `origin`, `(*batch, d)`."""
        for position in set(self.sources) & set(self.schema.levels):
            count = len(self.schema.levels[position])
            if not torch.isin(x[..., position], torch.arange(count, device=x.device).to(x)).all():
                raise ValueError(
                    f"In a tensor, column {position} must hold positions among its {count} levels. Pass the "
                    "labels in a data frame or an array."
                )
        values, codes = x[..., self.sources], x.new_tensor(self._codes)
        return torch.where(codes < 0, values - self.shifts(origin).unsqueeze(-2), values == codes)

    def shifts(self, origin: Tensor) -> Tensor:
        """What `columns` subtracts from each."""
        return origin[..., self.sources] * (origin.new_tensor(self._codes) < 0)

"""The rows that a model learns from."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpyx.data.inputs import read_inputs, without_unused_levels
from gpyx.data.reading import as_vector
from gpyx.data.schema import Schema, Table
from gpyx.guards.checks import require_finite


@dataclass(frozen=True)
class TrainingData:
    """The rows that have a target."""

    x: Tensor  # (n, d)
    y: Tensor  # (n,), in the dtype and on the device of x
    is_kept: Tensor  # one boolean for each row that the caller passed
    schema: Schema

    def per_row(self, values: Any, name: str) -> Tensor:
        """Convert one number for each of the caller's rows, and keep those of the kept rows."""
        values = as_vector(values, name, len(self.is_kept)).to(self.x)
        require_finite(values.where(self.is_kept, 0.0).unsqueeze(-1), name)
        return values[self.is_kept]


def training_data(x: Any, y: Any) -> TrainingData:
    """Check and copy the data. Rows whose target is NaN are left out, with a warning that counts them.

    The result is float32 if `x` is and `y` loses nothing by it; otherwise float64.
    """
    inputs, schema = read_inputs(x)
    targets = as_vector(y, "y", len(inputs)).detach().to(inputs.device)
    is_single = inputs.dtype == torch.float32 and torch.equal(
        targets.float().nan_to_num(), targets.nan_to_num()
    )
    inputs = inputs if is_single else inputs.double()
    is_kept = ~targets.isnan()
    require_finite(targets.where(is_kept, 0.0).unsqueeze(-1), "y", "Set it to NaN to leave the row out.")
    if not is_kept.any():
        raise ValueError("There is no row with a target to learn from.")
    if not is_kept.all():
        message = f"Left out {int((~is_kept).sum())} of {len(is_kept)} rows, whose target is NaN."
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]),))
    inputs, schema = without_unused_levels(Table(inputs.detach()[is_kept], schema))
    return TrainingData(inputs, targets[is_kept].to(inputs), is_kept, schema)

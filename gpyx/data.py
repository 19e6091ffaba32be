"""Turns tensors, arrays, lists and data frames into the tensors that the models hold."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpyx.guards.checks import require_finite


@dataclass(frozen=True)
class TrainingData:
    """The rows that have a target."""

    x: Tensor  # (n, d)
    y: Tensor  # (n,), in the dtype and on the device of x
    is_kept: Tensor  # one boolean for each row that the caller passed
    feature_names: list[Any] | None

    def per_row(self, values: Any, name: str) -> Tensor:
        """Convert one number for each of the caller's rows, and keep those of the kept rows."""
        values = as_vector(values, name, len(self.is_kept)).to(self.x)
        require_finite(values.where(self.is_kept, 0.0).unsqueeze(-1), name)
        return values[self.is_kept]


def training_data(x: Any, y: Any) -> TrainingData:
    """Check and copy the data. Rows whose target is NaN are left out, with a warning that counts them.

    The result is float32 if `x` is and `y` loses nothing by it; otherwise float64.
    """
    inputs = as_inputs(x).detach()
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
        warnings.warn(message, stacklevel=3)
    feature_names = list(x.columns) if hasattr(x, "columns") else None
    return TrainingData(inputs[is_kept], targets[is_kept].to(inputs), is_kept, feature_names)


def new_inputs(x: Any, train_x: Tensor, feature_names: list[Any] | None) -> Tensor:
    """Convert inputs to predict at, `(t, d)`. The columns of a data frame are matched by name."""
    if feature_names is not None and hasattr(x, "columns") and list(x.columns) != feature_names:
        if missing := [name for name in feature_names if name not in x.columns]:
            raise ValueError(f"x lacks the columns {missing}, which the model was built with.")
        x = x[feature_names]
    inputs, d = as_inputs(x), train_x.shape[-1]
    if len(inputs) and inputs.shape[-1] != d:
        raise ValueError(f"x has {inputs.shape[-1]} columns, but the model has {d}. Pass shape (rows, {d}).")
    return inputs.to(train_x).reshape(len(inputs), d)


def as_inputs(x: Any) -> Tensor:
    """Convert to a finite `(n, d)` tensor. A flat sequence is one column."""
    inputs = as_floats(x, "x")
    if inputs.dim() > 2:
        raise ValueError(
            f"x must have shape (rows, columns); got {tuple(inputs.shape)}. Build a model for each."
        )
    inputs = inputs if inputs.dim() == 2 else inputs.reshape(-1, 1)
    require_finite(inputs, "x")
    return inputs


def as_vector(values: Any, name: str, length: int) -> Tensor:
    """Convert `(length,)` or `(length, 1)` numbers to a flat tensor."""
    vector = as_floats(values, name)
    if vector.shape not in ((length,), (length, 1)):
        raise ValueError(
            f"{name} has shape {tuple(vector.shape)}; it needs one value for each of {length} rows."
        )
    return vector.reshape(length)


def encode_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and each row's class number as a float: NaN where the label is missing."""
    labels = y.detach().cpu().numpy() if isinstance(y, Tensor) else np.asarray(y, dtype=object)
    flat = labels.reshape(-1).tolist()
    # None, NaN and pandas' NA are the values that do not plainly equal themselves.
    is_known = np.array(
        [
            label is not None and isinstance(label == label, bool | np.bool_) and label == label
            for label in flat
        ],
        dtype=bool,
    )
    classes, known_codes = np.unique(
        np.array([label for label, known in zip(flat, is_known, strict=True) if known]), return_inverse=True
    )
    if len(classes) < 2:
        raise ValueError(f"Classification needs at least two classes; y holds only {classes.tolist()}.")
    codes = np.full(len(flat), np.nan)
    codes[is_known] = known_codes
    return classes, codes.reshape(labels.shape)


def as_floats(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values if values.dtype == torch.float32 else values.double()
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
    if np.asarray(values).dtype.kind in "mM":
        raise TypeError(f"{name} holds dates or durations. Convert them to numbers in a unit of your choice.")
    # scikit-learn takes as long to import as GPyTorch does.
    from sklearn.utils import check_array

    array = check_array(
        values,
        dtype=[np.float64, np.float32],
        order="C",
        ensure_all_finite=False,
        ensure_2d=False,
        allow_nd=True,
        ensure_min_samples=0,
        input_name=name,
    )
    return torch.tensor(array, device="cpu")

"""Turns tensors, arrays, lists and data frames into the tensors that the models hold."""

import warnings
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from gpyx.guards.checks import require_finite

EPOCH = datetime(1970, 1, 1)
"""Dates become days from here, in UTC if they have a time zone. Durations become days too."""


class Kind(StrEnum):
    """What a column of inputs held before it became numbers."""

    NUMBERS = "numbers"
    DATES = "dates without a time zone"
    ZONED_DATES = "dates with a time zone"
    DURATIONS = "durations"


@dataclass(frozen=True)
class Schema:
    """The columns of `x` as the user gave them. Only a data frame has `names`."""

    names: list[Any] | None
    kinds: list[Kind]

    @property
    def has_times(self) -> bool:
        return any(kind != Kind.NUMBERS for kind in self.kinds)


class Table(NamedTuple):
    """Values that have been read already. It can stand wherever `x` does."""

    values: Tensor
    schema: Schema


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
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))
    return TrainingData(inputs.detach()[is_kept], targets[is_kept].to(inputs), is_kept, schema)


def new_inputs(x: Any, train_x: Tensor, schema: Schema | None) -> Tensor:
    """Convert inputs to predict at, `(t, d)`. The columns of a data frame are matched by name.

    Each column must be of the kind that it was in `schema`. A tensor cannot hold dates, so it gives days.
    """
    if schema and schema.names and hasattr(x, "columns") and list(x.columns) != schema.names:
        if missing := [name for name in schema.names if name not in x.columns]:
            raise ValueError(f"x lacks the columns {missing}, which the model was built with.")
        x = x[schema.names]
    (inputs, given), d = read_inputs(x), train_x.shape[-1]
    if len(inputs) and inputs.shape[-1] != d:
        raise ValueError(f"x has {inputs.shape[-1]} columns, but the model has {d}. Pass shape (rows, {d}).")
    if len(inputs) and not isinstance(x, Tensor):
        kinds = schema.kinds if schema else [Kind.NUMBERS] * d
        for label, kind, expected in zip(given.names or range(d), given.kinds, kinds, strict=True):
            if kind != expected:
                raise TypeError(
                    f"Column {label!r} of x holds {kind}. Pass {expected}, which the model was built with."
                )
    return inputs.to(train_x).reshape(len(inputs), d)


def read_inputs(x: Any) -> Table:
    """Convert to a finite `(n, d)` tensor. A flat sequence is one column."""
    inputs, schema = read_table(x, "x")
    if inputs.dim() > 2:
        raise ValueError(
            f"x must have shape (rows, columns); got {tuple(inputs.shape)}. Build a model for each."
        )
    inputs = inputs if inputs.dim() == 2 else inputs.reshape(-1, 1)
    require_finite(inputs, "x", columns=schema.names)
    return Table(inputs, schema)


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
    labels = y.detach().cpu().numpy() if isinstance(y, Tensor) else np.asarray(unmasked(y), dtype=object)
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
    """Convert numbers of any shape to float64, or keep them in float32."""
    floats, schema = read_table(values, name)
    if schema.has_times:
        raise TypeError(f"{name} holds dates or durations. Convert them to numbers in a unit of your choice.")
    return floats


def unmasked(values: Any) -> Any:
    """With NaN, or NaT, in place of whatever lies under the mask of a masked array."""
    if not np.ma.is_masked(values):
        return values
    if values.dtype.kind in "fmM":
        return values.filled(np.array("nan" if values.dtype.kind == "f" else "NaT", values.dtype))
    return values.astype(object).filled(np.nan)


def read_table(values: Any, name: str) -> Table:
    """Convert to floats of the same shape, with days for dates and durations, and NaN for what is missing."""
    if isinstance(values, Table):
        return values
    if isinstance(values, Tensor):
        return _of_numbers(values if values.dtype == torch.float32 else values.double())
    import narwhals

    values = unmasked(values)
    table: Any = narwhals.from_native(values, eager_only=True, allow_series=True, pass_through=True)
    names: list[Any] | None = None
    columns: list[Any]
    if isinstance(table, narwhals.DataFrame):
        names, columns = table.columns, list(table.iter_columns())
    elif isinstance(table, narwhals.Series):
        columns = [table]
    elif not scipy.sparse.issparse(values) and (table := np.asarray(values)).dtype.kind not in "biufc":
        columns = list(table.reshape(-1, table.shape[-1] if table.ndim > 1 else 1).T)
    else:
        return _of_numbers(torch.tensor(_numbers(values), device="cpu"))
    parts, kinds = [], []
    for label, column in zip(names or range(len(columns)), columns, strict=True):
        try:
            part, kind = _read_column(column)
        except (TypeError, ValueError) as error:
            refusal = TypeError if isinstance(error, TypeError) else ValueError
            raise refusal(f"Column {label!r} of {name} must be converted to numbers: {error}") from error
        parts.append(part)
        kinds.append(kind)
    return Table(torch.from_numpy(np.array(parts).T.reshape(table.shape).copy()), Schema(names, kinds))


def _of_numbers(floats: Tensor) -> Table:
    return Table(floats, Schema(None, [Kind.NUMBERS] * (floats.shape[-1] if floats.dim() > 1 else 1)))


def _read_column(column: Any) -> tuple[np.ndarray, Kind]:
    """Of a flat array or a Narwhals series, whose `to_numpy` gives dates in UTC."""
    array, native = (
        (column, column) if isinstance(column, np.ndarray) else (column.to_numpy(), column.to_native())
    )
    if array.dtype.kind in "mM":
        days, kind = _in_days(array)
        return days, Kind.ZONED_DATES if getattr(column.dtype, "time_zone", None) else kind
    times = (date, timedelta, np.datetime64, np.timedelta64)
    if array.dtype.kind == "O" and any(issubclass(each, times) for each in set(map(type, array))):
        entries = [_in_days(entry) for entry in array]
        kinds = {kind for days, kind in entries if not np.isnan(days)} or {Kind.DATES}
        if len(kinds) > 1:
            raise TypeError(f"it mixes {' and '.join(sorted(kinds))}.")
        return np.array([days for days, _ in entries]), kinds.pop()
    return _numbers(native), Kind.NUMBERS


def _in_days(value: Any) -> tuple[Any, Kind]:
    """Of one entry of a column, or of a whole array of NumPy's dates or durations."""
    if (code := getattr(value, "dtype", np.dtype(object)).kind) == "m":
        return value / np.timedelta64(1, "D"), Kind.DURATIONS
    if code == "M":
        return (value - np.datetime64(EPOCH, "D")) / np.timedelta64(1, "D"), Kind.DATES
    match value:
        case datetime(tzinfo=None):
            return (value - EPOCH) / timedelta(days=1), Kind.DATES
        case datetime():
            return (value - EPOCH.replace(tzinfo=UTC)) / timedelta(days=1), Kind.ZONED_DATES
        case date():
            return (value - EPOCH.date()) / timedelta(days=1), Kind.DATES
        case timedelta():
            return value / timedelta(days=1), Kind.DURATIONS
    return np.float64(value), Kind.NUMBERS


def _numbers(values: Any) -> np.ndarray:
    # scikit-learn takes as long to import as GPyTorch does.
    from sklearn.utils import check_array

    return check_array(
        values,
        dtype=[np.float64, np.float32],
        order="C",
        ensure_all_finite=False,
        ensure_2d=False,
        allow_nd=True,
        ensure_min_samples=0,
        ensure_min_features=0,
    )

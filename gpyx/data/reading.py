"""Reads whatever holds numbers, dates or labels, one column at a time."""

from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta
from numbers import Integral
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from gpyx.data.schema import Kind, Schema, Table
from gpyx.guards.checks import require_float64

EPOCH = datetime(1970, 1, 1)
"""Dates become days from here, in UTC if they have a time zone. Durations become days too."""

_MAX_EXACT_INTEGER = 2**53
"""Larger identifiers could round to the same float."""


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
    is_known = _are_known(flat)
    classes, known_codes = np.unique(
        np.array([label for label, known in zip(flat, is_known, strict=True) if known]), return_inverse=True
    )
    if len(classes) < 2:
        raise ValueError(f"Classification needs at least two classes; y holds only {classes.tolist()}.")
    codes = np.full(len(flat), np.nan)
    codes[is_known] = known_codes
    return classes, codes.reshape(labels.shape)


def _are_known(labels: list[Any]) -> np.ndarray:
    """None, NaN and pandas' NA are the values that do not plainly equal themselves."""
    return np.array(
        [each is not None and isinstance(each == each, bool | np.bool_) and each == each for each in labels],
        dtype=bool,
    )


def plain_labels(labels: list[Any]) -> list[Any]:
    """With None for each one that is missing."""
    return [label if is_known else None for label, is_known in zip(labels, _are_known(labels), strict=True)]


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


def read_table(values: Any, name: str, labelled: Collection[int] = (), advice: str = "") -> Table:
    """Convert to floats of the same shape, with days for dates and durations, and NaN for what is missing.

    Args:
        labelled: The positions of the columns that may hold text or categories. Those become level numbers.
        advice: What to do about any other column that is not numbers.
    """
    if isinstance(values, Table):
        return values
    if isinstance(values, Tensor):
        require_float64(values)
        return _of_numbers(values if values.dtype == torch.float32 else values.double())
    import narwhals

    values = unmasked(values)
    if labelled and isinstance(values, list | tuple):
        # Beside text, NumPy would turn the numbers into text too.
        values = np.array(values, dtype=object)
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
    parts, kinds, levels = [], [], {}
    for position, column in enumerate(columns):
        try:
            if position in labelled and (found := _read_levels(column)):
                (part, levels[position]), kind = found, Kind.LEVELS
            else:
                part, kind = _read_column(column)
        except (TypeError, ValueError) as error:
            refusal, label = (
                TypeError if isinstance(error, TypeError) else ValueError,
                names or range(len(columns)),
            )
            message = f"Column {label[position]!r} of {name} must be converted to numbers{advice}: {error}"
            raise refusal(message) from error
        parts.append(part)
        kinds.append(kind)
    floats = torch.from_numpy(np.array(parts).T.reshape(table.shape).copy())
    return Table(floats, Schema(names, kinds, levels=levels))


def _read_levels(column: Any) -> tuple[np.ndarray, list[Any]] | None:
    """Each entry's position among the levels, and those; or None if the column holds no labels.

    Levels are sorted, unless the column is categorical and so has an order of its own.
    """
    import narwhals
    from sklearn.preprocessing import OrdinalEncoder

    is_series = isinstance(column, narwhals.Series)
    is_categorical = is_series and column.dtype in (narwhals.Categorical, narwhals.Enum)
    entries = column.to_list() if is_series else column.tolist()
    is_known = _are_known(entries)
    known = np.array(entries, dtype=object)[is_known].reshape(-1, 1)
    if not len(known) or not (is_categorical or any(map(_is_label, set(known[:, 0])))):
        return None
    order = [column.drop_nulls().unique().sort().to_list()] if is_categorical else "auto"
    encoder = OrdinalEncoder(categories=order)
    codes = np.full(len(entries), np.nan)
    codes[is_known] = encoder.fit_transform(known)[:, 0]
    return codes, [_plain(level) for level in encoder.categories_[0]]


def _is_label(entry: Any) -> bool:
    return isinstance(entry, str | bytes) or (
        isinstance(entry, Integral) and abs(int(entry)) > _MAX_EXACT_INTEGER
    )


def _plain(label: Any) -> Any:
    """A label that a file can hold. Others, such as the intervals from `pandas.cut`, go by their text."""
    label = label.item() if isinstance(label, np.generic) else label
    return label if type(label) in (str, bytes, int, float, bool) else str(label)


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

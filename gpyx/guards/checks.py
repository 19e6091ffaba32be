"""Refusals that every method shares: bad values, and requests too large to allocate."""

from collections.abc import Sequence
from math import prod
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

MAX_DENSE_ENTRIES = 2**28
"""The most entries of any dense matrix or neighbour table: 2 GiB in float64, or 16,384 rows squared."""


class NumericalError(ValueError):
    """Values that are not finite, or a matrix that cannot be factored. An optimiser backs away from them."""


def require_finite(
    values: Tensor,
    name: str,
    advice: str = "Drop or impute that row.",
    columns: Sequence[object] | None = None,
) -> None:
    """Refuse NaN or infinity in `values` of shape `(*batch, n, k)`, naming the first such entry."""
    # One reduction settles the usual case; an overflow of the sum falls through to the full test.
    if values.detach().sum().isfinite():
        return
    if len(bad := (~values.isfinite()).nonzero()):
        row, column = bad[bad[:, -2].argmin(), -2:].tolist()
        place = (
            f" in column {columns[column] if columns else column!r}"
            if columns or values.shape[-1] > 1
            else ""
        )
        raise ValueError(f"Row {row} of {name} holds NaN or infinity{place}. {advice}")


def require_float64(values: Tensor) -> None:
    """Refuse a device that has no float64. Torch's own error would advise float32, which does not help."""
    if values.is_mps:
        raise TypeError(
            "gpyx needs float64, which Apple's mps device lacks. Keep the GP and its inputs on the CPU. "
            "A network can stay on mps if its features reach the kernel through .cpu()."
        )


def require_small(shape: Sequence[int], what: str, advice: str) -> None:
    """Refuse a tensor of this shape before it is allocated, if it exceeds `MAX_DENSE_ENTRIES`."""
    if prod(shape) > MAX_DENSE_ENTRIES:
        size = " x ".join(f"{length:,}" for length in shape)
        raise ValueError(f"{what} needs {size} entries, above the limit of {MAX_DENSE_ENTRIES:,}. {advice}")


def require_choice(value: object, name: str, choices: Sequence[str]) -> None:
    """Refuse an option that is not one of `choices`."""
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def checked_count(value: object, name: str, least: int = 0) -> int:
    """Refuse anything but an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if int(value) < least:
        raise ValueError(
            f"{name} must {f'be at least {least}' if least else 'not be negative'}; got {value}."
        )
    return int(value)


def as_index(values: object, name: str) -> Tensor:
    """Copy integers into an int64 CPU tensor, refusing floats and booleans."""
    index = values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers; got {index.dtype}.")
    return index.to(torch.int64, copy=True)

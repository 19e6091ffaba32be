"""Warnings that an optimiser's loop would otherwise repeat."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from linear_operator.utils.warnings import NumericalWarning


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Hold back the warnings of a block, and then give each distinct one once."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", NumericalWarning)
            yield
    finally:
        for notice in {(notice.category, str(notice.message)): notice for notice in caught}.values():
            warnings.warn_explicit(notice.message, notice.category, notice.filename, notice.lineno)

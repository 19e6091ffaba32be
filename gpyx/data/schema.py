"""What each column of `x` held, and the part that it plays in a model.

A model's tensor keeps the user's columns in their order, one number for each entry.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from torch import Tensor


class Kind(StrEnum):
    """What a column of inputs held before it became numbers."""

    NUMBERS = "numbers"
    DATES = "dates without a time zone"
    ZONED_DATES = "dates with a time zone"
    DURATIONS = "durations"
    LEVELS = "text or categories"


@dataclass(frozen=True)
class Schema:
    """The columns of `x` as the user gave them. Only a data frame has `names`.

    Attributes:
        covariates: The positions of the columns that enter the trend only.
        groups: The positions of the columns whose values each get a random intercept.
        levels: For the position of each column of text or categories, the labels that its numbers index.
    """

    names: list[Any] | None
    kinds: list[Kind]
    covariates: tuple[int, ...] = ()
    groups: tuple[int, ...] = ()
    levels: dict[int, list[Any]] = field(default_factory=dict)

    @property
    def has_times(self) -> bool:
        return any(kind not in (Kind.NUMBERS, Kind.LEVELS) for kind in self.kinds)

    @property
    def inputs(self) -> list[int]:
        """The positions of the columns that the kernel and the `basis` see."""
        return [column for column in range(len(self.kinds)) if column not in (*self.covariates, *self.groups)]

    @property
    def labels(self) -> list[Any]:
        """What to call each column in a table."""
        return self.names or [f"x{column}" for column in range(len(self.kinds))]

    def of_inputs(self) -> Schema:
        """That of the `inputs` alone."""
        names = self.names and [self.names[column] for column in self.inputs]
        return Schema(names, [self.kinds[column] for column in self.inputs])

    def active_dims(self, among_inputs: Any = None) -> Any:
        """The `active_dims` of a gpyx kernel, from the user's, which count only the `inputs`."""
        if not (self.covariates or self.groups):
            return among_inputs
        return self.inputs if among_inputs is None else [self.inputs[column] for column in among_inputs]


class Table(NamedTuple):
    """Values that have been read already. It can stand wherever `x` does."""

    values: Tensor
    schema: Schema

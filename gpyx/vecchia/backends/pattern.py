"""Where the entries of a sparse inverse Cholesky factor lie."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

HOST = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Pattern:
    """Sparse rows of one width. Row i lists its own variable, and then those that it is conditioned on.

    Attributes:
        indices: `(rows, width)`, int32. Entries past a row's length are zero and are ignored.
        lengths: `(rows,)`, int32.
        sequence: For a square factor, whose row i has variable i first: the rows in an order in which each
            refers only to earlier ones. `(rows,)`, int32.
        groups: `(blocks, members)`, int32, padded with -1: rows that are tails of the first member's row, and
            so share its factorisation. By default each row is its own block.
    """

    indices: Tensor
    lengths: Tensor
    sequence: Tensor | None = None
    groups: Tensor | None = None
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_padded(
        cls, indices: Tensor, sequence: Tensor | None = None, groups: Tensor | None = None
    ) -> Pattern:
        """From rows that are padded at the end with -1."""
        sequence, groups = (None if part is None else part.int().contiguous() for part in (sequence, groups))
        return cls(
            indices.int().clamp_min(0).contiguous(),
            (indices >= 0).sum(-1, dtype=torch.int32),
            sequence,
            groups,
        )

    @property
    def width(self) -> int:
        return self.indices.shape[-1]

    @property
    def is_entry(self) -> Tensor:
        """`(rows, width)`: false at the padding."""
        return torch.arange(self.width, device=self.lengths.device) < self.lengths.unsqueeze(-1)

    @property
    def blocks(self) -> Tensor:
        """`groups`, with its default filled in."""
        return self._row_numbers().unsqueeze(-1) if self.groups is None else self.groups

    @property
    def order(self) -> Tensor:
        """`sequence`, which by default is the order in which the rows are stored."""
        return self._row_numbers() if self.sequence is None else self.sequence

    def _row_numbers(self) -> Tensor:
        return torch.arange(len(self.lengths), dtype=torch.int32, device=self.lengths.device)

    def on(self, device: torch.device) -> Pattern:
        """This pattern on a device. Each device's copy is made once."""
        if device == self.indices.device:
            return self
        if device not in self.cache:
            parts = (self.sequence, self.groups)
            sequence, groups = (None if part is None else part.to(device) for part in parts)
            self.cache[device] = Pattern(self.indices.to(device), self.lengths.to(device), sequence, groups)
        return self.cache[device]


class PairTable(NamedTuple):
    """The distinct pairs of variables in some blocks, so that the kernel is evaluated once for each.

    A block lists its first member's row backwards. Entry e of its packed lower triangle is pair number
    `offsets[block] + slots[block, e]`.
    """

    blocks: Tensor  # (blocks, members): a slice of `Pattern.blocks`
    left: Tensor  # (pairs,)
    right: Tensor  # (pairs,)
    offsets: Tensor  # (blocks,)
    slots: Tensor  # (blocks, width (width + 1) / 2)


MIN_PIVOT = 1e-13
"""A Cholesky pivot below this share of its diagonal entry is rounding error, and fails the block."""

MIN_CANDIDATE_VARIANCE = 1e-10
"""A candidate that those already selected explain to this share of its variance has nothing to add."""

SELECTION_TIE = 1e-7
"""Gains that differ by a smaller share tie, and the earlier candidate wins, so rounding does not decide."""


def distinct(keys: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """The distinct values of `keys`, all below `bound`, and the int32 place of each key among them."""
    if bound > 4 * keys.numel():
        values, places = keys.unique(return_inverse=True)
        return values, places.int()
    is_present = keys.new_zeros(bound, dtype=torch.bool).index_fill_(0, keys.flatten(), True)
    return is_present.nonzero()[:, 0], is_present.cumsum(0, dtype=torch.int32).take(keys) - 1


def compacted(table: Tensor, size: int) -> tuple[Tensor, Pattern]:
    """The variables below `size` that a padded table mentions, and its pattern over those alone."""
    is_entry = table >= 0
    used, places = distinct(table.where(is_entry, table[:, :1]).long(), size)
    return used, Pattern.from_padded(places.where(is_entry, -1))


def round_distance(squared_distance: Any) -> Any:
    """Round to 32 bits, so that distances that differ by rounding alone tie, and the lower index wins.

    Without it the plan of a regular grid would depend on the units of the inputs.
    """
    scaled = squared_distance * (2.0**21 + 1)
    return scaled - (scaled - squared_distance)

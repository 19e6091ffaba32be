"""Rows that share a block: each is conditioned on all of the block's earlier positions (Guinness 2018)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_PROPOSING_NEIGHBORS = 8
_MATCHING_ROUNDS = 3
_ENTRIES_PER_CHUNK = 2**17


def rows_of_blocks(group: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `neighbors` and `groups` of a `Graph`. Cost: O(n width).

    Args:
        group: `(n,)`: the block of each position.
        blocks: `(blocks, width)`: distinct positions, the block's members among them, in any order and
            padded with -1.
    """
    descending = np.sort(blocks.astype(np.int32))[:, ::-1]
    block, place = np.nonzero((group[descending] == np.arange(len(blocks))[:, None]) & (descending >= 0))
    members = descending[block, place]
    starts = np.empty(len(group), np.int64)
    starts[members] = place + 1
    width = ((descending >= 0).sum(-1)[group] - starts).max()
    padded = np.pad(descending, ((0, 0), (0, width)), constant_values=-1)
    groups = as_table(block, members)
    return sliding_window_view(padded, width, -1)[group, starts], groups[groups[:, 0] >= 0]


def as_table(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Row l lists the values whose label is l, padded with -1. The labels must be sorted."""
    places, counts = places_in_runs(labels)
    table = np.full((len(counts), counts.max()), -1, np.int32)
    table[labels, places] = values
    return table


def places_in_runs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sorted labels: how many equal ones precede each, and the count of each label."""
    counts = np.bincount(labels)
    return np.arange(len(labels)) - (counts.cumsum() - counts)[labels], counts


def merge_neighborhoods(neighbors: np.ndarray, max_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Group the rows of a table of nearest neighbours, `(n, m)`. Returns the arguments of `rows_of_blocks`.

    In round k, each row proposes to merge its block with that of its k-th neighbour. Guinness's test accepts
    if the merged covariance matrix has no more entries than the two together. He merges one pair at a time;
    here a round merges many disjoint pairs at once. Cost: O(n max_size log max_size).
    """
    n, m = neighbors.shape
    group = np.arange(n)
    blocks = np.concatenate([group[:, None], neighbors], -1, dtype=np.int32)
    for column in [*range(min(m, _PROPOSING_NEIGHBORS))] * 2:
        rows = np.flatnonzero(neighbors[:, column] >= 0)
        own, other = group[rows], group[neighbors[rows, column]]
        keys = np.sort((np.minimum(own, other) * n + np.maximum(own, other))[own != other])
        pairs = np.stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], n), -1)
        sizes, merged_sizes = (blocks >= 0).sum(-1), _union_sizes(blocks, pairs)
        growth = merged_sizes**2 / (sizes[pairs] ** 2).sum(-1)
        accepted = np.flatnonzero((growth <= 1) & (merged_sizes <= max_size))
        ranked = accepted[growth[accepted].argsort(kind="stable")]
        if len(chosen := ranked[_disjoint(pairs[ranked], len(blocks))]):
            group, blocks = _merge(group, blocks, pairs[chosen], merged_sizes[chosen].max())
    return group, blocks


def _side_by_side(blocks: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's entries in ascending order, and from the second on, whether they equal the one before."""
    both = blocks.take(pairs, 0).reshape(len(pairs), -1)
    both.sort()
    return both, both[:, 1:] == both[:, :-1]


def _union_sizes(blocks: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    sizes, step = np.empty(len(pairs), np.int64), max(1, _ENTRIES_PER_CHUNK // blocks.shape[1])
    for start in range(0, len(pairs), step):
        both, is_repeat = _side_by_side(blocks, pairs[start : start + step])
        sizes[start : start + step] = both.shape[1] - is_repeat.sum(-1, dtype=np.int32) - (both[:, 0] < 0)
    return sizes


def _disjoint(pairs: np.ndarray, num_blocks: int) -> np.ndarray:
    """A mask of pairs that share no block, with preference for the earlier ones."""
    is_chosen, is_taken = np.zeros(len(pairs), bool), np.zeros(num_blocks, bool)
    for _ in range(_MATCHING_ROUNDS):
        free = np.flatnonzero(~is_taken[pairs].any(-1))
        best = np.full(num_blocks, len(pairs))
        np.minimum.at(best, pairs[free].ravel(), free.repeat(2))
        is_chosen[free] = (best[pairs[free]] == free[:, None]).all(-1)
        is_taken[pairs[is_chosen]] = True
    return is_chosen


def _merge(
    group: np.ndarray, blocks: np.ndarray, pairs: np.ndarray, largest: int
) -> tuple[np.ndarray, np.ndarray]:
    both, is_repeat = _side_by_side(blocks, pairs)
    both[:, 1:][is_repeat] = -1
    both.sort()
    is_kept = np.ones(len(blocks), bool)
    is_kept[pairs[:, 1]] = False
    numbers = is_kept.cumsum() - 1
    numbers[pairs[:, 1]] = numbers[pairs[:, 0]]
    blocks = blocks[is_kept]
    if largest > blocks.shape[1]:
        blocks = np.pad(blocks, ((0, 0), (0, largest - blocks.shape[1])), constant_values=-1)
    blocks[numbers[pairs[:, 0]]] = both[:, -blocks.shape[1] :]
    return numbers[group], blocks

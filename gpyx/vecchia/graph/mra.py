"""The multi-resolution approximation (Katzfuss 2017), with its knots among the data."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpyx.guards.checks import require_small
from gpyx.vecchia.backends.pattern import round_distance
from gpyx.vecchia.graph.grouping import as_table, places_in_runs
from gpyx.vecchia.graph.partition import Regions, column_ranks


def multiresolution_blocks(
    points: np.ndarray,
    m: int,
    num_levels: int | None = None,
    num_splits: int | None = None,
    num_knots: int | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each region some knots, and split its other rows into the regions of the next level.

    A knot is conditioned on the knots of the enclosing regions and the earlier ones of its own. Rows that are
    left after the last level are conditioned on knots only. Cost: O(n d log n) a level.

    Args:
        points: `(n, d)`. Among the candidates for a region's knots, the first rows win.

    Returns:
        The row at each position, and the arguments of `rows_of_blocks`.
    """
    n = len(points)
    knots_by_level, num_splits = _shape(n, m, num_levels, num_splits, num_knots)
    require_small((n, min(n, sum(knots_by_level) + 1)), "The factor", "Use fewer levels or knots.")
    sort = partial(_along_widest_side, points, column_ranks(points))
    regions, factors = Regions.whole(n), list(_prime_factors(num_splits))
    enclosing = np.zeros(n, np.int64)
    # For each level: its knots by region, and the region of the level above that encloses each region.
    levels: list[tuple[Regions, np.ndarray]] = []
    for level, count in enumerate([*knots_by_level, 1]):
        is_last = level >= len(knots_by_level) - 1
        if not is_last:
            regions = sort(regions)
        is_near = np.ones(n, bool) if is_last else _near_cuts(regions, factors, sort, n)
        is_knot = _choose_knots(regions, count, is_near)
        knots = Regions(regions.rows[is_knot], regions.labels[is_knot])
        levels.append((knots.sorted_by(knots.rows), enclosing[knots.rows[knots.starts]]))
        if is_knot.all():
            break
        rows, labels = regions.rows[~is_knot], regions.labels[~is_knot]
        enclosing[rows] = labels
        regions = Regions(rows, (np.diff(labels, prepend=-1) > 0).cumsum() - 1)
        for number, parts in enumerate([n] if is_last else factors):
            regions = (sort(regions) if number else regions).cut(parts)
    return np.concatenate([knots.rows for knots, _ in levels]), *_blocks(levels)


def _shape(
    n: int, m: int, num_levels: int | None, num_splits: int | None, num_knots: int | None
) -> tuple[list[int], int]:
    """The knots a region at each level, and the splits: the fewest splits, then levels, that suffice."""

    def knots(levels: int) -> list[int]:
        share, extra = divmod(m, levels)
        return [num_knots or max(1, share + (level >= levels - extra)) for level in range(levels)]

    def is_enough(levels: int, splits: int) -> bool:
        # One row left in a region is as good as a knot.
        return (
            sum(count * splits**level for level, count in enumerate(knots(levels))) + splits ** (levels - 1)
            >= n
        )

    most = min(num_levels or (n if num_knots else max(m, 1)), n.bit_length())
    splits = num_splits or next(splits for splits in range(2, n + 3) if most == 1 or is_enough(most, splits))
    levels = most if num_levels else next((k for k in range(1, most) if is_enough(k, splits)), most)
    return knots(levels), min(splits, n)


def _near_cuts(
    regions: Regions, factors: list[int], sort: Callable[[Regions], Regions], n: int
) -> np.ndarray:
    """Which of the n rows lie next to the coming cuts, where knots best screen the parts from each other."""
    is_near = np.zeros(n, bool)
    for number, parts in enumerate(factors):
        if number:
            regions = sort(regions.cut(factors[number - 1]))
        places, counts = places_in_runs(regions.labels)
        part_sizes = (counts / parts)[regions.labels]
        along = (places + 0.5) / part_sizes
        to_cut = np.abs(along - along.round().clip(1, parts - 1)) * part_sizes
        # In a square, these are about one line of rows.
        is_near[regions.rows[to_cut <= (np.sqrt(counts) / 2)[regions.labels]]] = True
    return is_near


def _choose_knots(regions: Regions, count: int, is_near: np.ndarray) -> np.ndarray:
    """A mask over `regions.rows`: each region's first `count` rows, with the near ones before the others."""
    n, near = len(is_near), is_near[regions.rows]
    is_short = np.add.reduceat(near, regions.starts) < count
    entries = np.flatnonzero(near | is_short[regions.labels])
    ranked = Regions(entries, regions.labels[entries]).sorted_by(regions.rows[entries] + n * ~near[entries])
    is_knot = np.zeros(len(near), bool)
    is_knot[ranked.rows] = places_in_runs(ranked.labels)[0] < count
    return is_knot


def _along_widest_side(points: np.ndarray, ranks: np.ndarray, regions: Regions) -> Regions:
    inside, starts = points.take(regions.rows, 0), regions.starts
    sides = round_distance(np.maximum.reduceat(inside, starts) - np.minimum.reduceat(inside, starts))
    return regions.sorted_by(ranks[regions.rows, sides.argmax(-1)[regions.labels]])


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        while number % factor == 0:
            number //= factor
            yield factor


def _blocks(levels: list[tuple[Regions, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """One block for each region that is not split. Every other region joins a different one of these."""
    stop = sum(len(knots.rows) for knots, _ in levels)
    group = np.empty(stop, np.int64)
    columns: list[np.ndarray] = []
    # Going up: the current level's region for each block, and the first block inside each region.
    around = first_below = parents_below = np.empty(0, np.int64)
    for knots, parents in reversed(levels):
        counts = np.bincount(parents_below, minlength=len(parents))
        is_split, ends = counts > 0, counts.cumsum()
        first = len(around) + (~is_split).cumsum() - 1
        host = first.copy()
        first[is_split], host[is_split] = (
            first_below[(ends - counts)[is_split]],
            first_below[ends[is_split] - 1],
        )
        positions = np.arange(stop - len(knots.rows), stop)
        group[positions] = host[knots.labels]
        around = np.concatenate([around, np.flatnonzero(~is_split)])
        columns.append(as_table(knots.labels, positions)[around])
        around, first_below, parents_below, stop = parents[around], first, parents, positions[0]
    padded = [np.pad(part, ((0, len(around) - len(part)), (0, 0)), constant_values=-1) for part in columns]
    return group, np.concatenate(padded, -1)

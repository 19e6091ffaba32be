"""The exact covariance of a sum of stationary terms times a few columns, with no block of it stored."""

from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad

from gpyx.parallel.compiler import compiled, floats, inlined
from gpyx.vecchia.backends.interface import Terms
from gpyx.vecchia.backends.numba.lanes import LANES, broadcast, load, scratch, store, total
from gpyx.vecchia.backends.numba.pieces import in_threads
from gpyx.vecchia.backends.numba.terms import TermArrays, add_term

_VECTORS = 32
_TILE = _VECTORS * LANES
"""The rows of a tile, whose coordinates stay in the first-level cache."""


def times_covariance(terms: Terms, columns: Tensor) -> Tensor:
    """For float64 `columns`, `(n, k)`. Cost: O(n^2 (d + k)), with each pair evaluated once."""
    n, tiles = len(columns), _as_tiles(columns)
    arrays = TermArrays.of(terms)._replace(coordinates=floats(_as_tiles(terms.coordinates)))
    cost = n * _TILE * (arrays.coordinates.shape[1] + columns.shape[1]) // LANES
    (sums,) = in_threads(_add_products, len(tiles), cost, arrays, floats(tiles), sums=[tiles.shape])
    return sums.mT.flatten(0, 1)[:n]


def _as_tiles(matrix: Tensor) -> Tensor:
    """`(tiles, columns, _TILE)`. The rows that fill the last are zero, and so add nothing."""
    return pad(matrix, (0, 0, 0, -len(matrix) % _TILE)).unflatten(0, (-1, _TILE)).mT


@inlined
def _covariances(
    terms: TermArrays, own: int, row: int, other: int, squares: ndarray, values: ndarray
) -> None:
    """Between one row of the tile `own` and all rows of the tile `other`."""
    points = terms.coordinates
    for term in range(len(terms.profiles)):
        # Four sums at a time stay in the registers.
        for k in range(0, _VECTORS, 4):
            a = b = c = d = broadcast(0.0)
            for column in range(terms.bounds[term], terms.bounds[term + 1]):
                first, centre = (other * points.shape[1] + column) * _VECTORS + k, points[own, column, row]
                p, q = load(points, first) - centre, load(points, first + 1) - centre
                r, s = load(points, first + 2) - centre, load(points, first + 3) - centre
                a, b, c, d = a + p * p, b + q * q, c + r * r, d + s * s
            store(squares, k, a)
            store(squares, k + 1, b)
            store(squares, k + 2, c)
            store(squares, k + 3, d)
        add_term(terms, term, (_VECTORS, 0, False), values, squares, squares)


@compiled
def _add_products(start: int, stop: int, terms: TermArrays, columns: ndarray, sums: ndarray) -> None:
    count, squares, values = columns.shape[1], scratch(_VECTORS), scratch(_VECTORS)
    for own in range(start, stop):
        for other in range(own + 1):
            mirrored = scratch(count * _VECTORS)
            for row in range(_TILE):
                _covariances(terms, own, row, other, squares, values)
                for column in range(count):
                    first, entry, lanes = column * _VECTORS, columns[own, column, row], broadcast(0.0)
                    for k in range(_VECTORS):
                        value = load(values, k)
                        lanes += value * load(columns, other * count * _VECTORS + first + k)
                        store(mirrored, first + k, load(mirrored, first + k) + value * entry)
                    sums[own, column, row] += total(lanes)
            if other < own:
                sums[other] += mirrored.reshape(count, _TILE)

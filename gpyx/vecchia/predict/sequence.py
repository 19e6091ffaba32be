"""Test points in the caller's order, as BoTorch needs them.

It factors the covariance of a baseline once, appends candidates, and climbs by gradients. In the caller's
order, a point's conditional does not depend on later points, and inv(W) is the Cholesky factor. Neighbours
fade out before they are replaced, so that the posterior is continuous in the test inputs.
"""

import torch
from torch import Tensor

from gpyx.guards.checks import require_small
from gpyx.kernels.tree import metric_coordinates
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch import search as brute_force
from gpyx.vecchia.factor.conditionals import conditional_weights, latent_nugget
from gpyx.vecchia.graph.outputs import OutputPointSet
from gpyx.vecchia.graph.points import PointSet
from gpyx.vecchia.predict.regression import MAX_SMALL_SET, Link, Regression, Regressor, TestSets

_SLOTS_PER_CHUNK = 2**13


class SequentialRegressor(Regressor):
    """Conditions each point on its nearest observations and on the nearest points before it in its set."""

    def regress(self, sets: Tensor, *, on_latent: bool = False) -> Regression:
        (copies, t), device = sets.shape[:2], sets.device
        count = min(self._num_earlier, t - 1)
        require_small((copies * t, self._m + count), "This prediction", "Predict at fewer rows at a time.")
        coordinates = self._coordinates(sets)
        slots = torch.arange(copies * t, device=device).view(copies, t)
        earlier = _nearest_earlier(coordinates, count + 1)
        earlier = (earlier + slots[:, :1, None]).where(earlier >= 0, -1).flatten(0, 1)

        # Sets that begin alike, with a baseline, share those conditionals, unless each needs its gradient.
        is_shared = (sets == sets[:1]).all(0).all(-1).cumprod(0).bool() & (not sets.requires_grad)
        distinct, sources = slots.where(~is_shared, slots[0]).flatten().unique(return_inverse=True)
        nearest = self._points.nearest(coordinates.flatten(0, 1)[distinct], self._m + 1).long()
        chunks = (part.split(_SLOTS_PER_CHUNK) for part in (distinct, nearest, earlier[distinct]))
        weights = torch.cat([self._weights(sets.flatten(0, 1), *part) for part in zip(*chunks, strict=True)])
        own, on_rows, on_earlier = weights[sources].split([1, self._m, count], -1)

        pattern = Pattern.from_padded(torch.cat([slots.view(-1, 1), earlier[:, :-1]], -1))
        link = Link(slots.flatten(), nearest[sources, :-1], on_rows)
        return Regression(TestSets(slots % t, pattern), torch.cat([own, on_earlier], -1), [link])

    def _weights(self, new_x: Tensor, slots: Tensor, nearest: Tensor, earlier: Tensor) -> Tensor:
        """`nearest` and `earlier` each end with the first point that is left out, or with padding."""
        kernel, m = self._kernel, self._m
        # Each block gets its own copy of its points, since their noise depends on the block.
        blocks = torch.cat([new_x[slots, None], self._x[nearest], new_x[earlier]], 1)
        coordinates = metric_coordinates(kernel.kernel, blocks.flatten(0, 1))
        coordinates = coordinates.expand(*kernel.batch_shape, -1, -1)[kernel.index].unflatten(
            0, blocks.shape[:2]
        )
        if isinstance(self._points, OutputPointSet):
            # Each output is sure of its share of the neighbours, however far they are, so none may fade.
            coordinates = torch.zeros_like(coordinates)
        to_rows, to_earlier = (
            (coordinates[:, 1:] - coordinates[:, :1]).square().sum(-1).tensor_split([m + 1], 1)
        )
        nuggets = latent_nugget(kernel, blocks.flatten(0, 1)).view(blocks.shape[:2])
        noise = self._noise[nearest[:, :-1]].double() / self._scale
        # Latent values have no noise to inflate, so theirs starts from about their posterior variance.
        unit = self._noise.mean().double() / (m * self._scale) + 100 * nuggets[:, :1]
        diagonal = [
            nuggets[:, :1],
            noise + (noise + unit) * _fading(to_rows, nearest, 2 * m // 3),
            nuggets[:, m + 2 : -1] + unit * _fading(to_earlier, earlier, 2 * self._num_earlier // 3),
        ]
        x = torch.cat([blocks[:, : m + 1], blocks[:, m + 2 : -1]], 1)
        indices = torch.arange(x.shape[:2].numel(), dtype=torch.int32, device=x.device).view(x.shape[:2])
        pattern = Pattern(indices, 1 + m + (earlier[:, :-1] >= 0).sum(-1, dtype=torch.int32))
        weights = conditional_weights(
            kernel, x.flatten(0, 1), torch.cat(diagonal, 1).flatten(), pattern, num_rows_in_all=len(self._x)
        )
        return weights * self._scale.double().rsqrt()


def _nearest_earlier(coordinates: Tensor, count: int) -> Tensor:
    """For each point of `(c, t, d)`, the nearest earlier rows of its set, `(c, t, count)`, padded with -1."""
    rows = torch.arange(coordinates.shape[1], device=coordinates.device)
    if len(rows) <= MAX_SMALL_SET:
        return brute_force.nearest(coordinates, coordinates, rows, count)
    return torch.stack([PointSet(points).nearest_earlier(rows, count) for points in coordinates])


def _fading(distances: Tensor, found: Tensor, num_whole: int) -> Tensor:
    """Factors on added noise, `(rows, k)`, for the first k of k + 1 ascending distances.

    They are zero up to number `num_whole`, and grow without bound towards the last distance. If nothing was
    left out, or the distances are all equal, they are zero.
    """
    start = distances[:, min(num_whole, distances.shape[1] - 1), None]
    span = distances[:, -1:] - start
    is_fading = (found[:, -1:] >= 0) & (span > 1e-9 * start)
    share = ((distances[:, :-1] - start) / span.where(is_fading, torch.inf)).clamp(0, 1)
    return (share / (1 + 1e-4 - share)).square()

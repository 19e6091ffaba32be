"""Chooses the columns to add or drop, many at a time, by Tipping and Faul's sparsity and quality.

With C the covariance of the targets t under the active columns, a candidate phi has the sparsity
s = phi' inv(C) phi and the quality q = phi' inv(C) t. It raises the evidence if its pull q^2 / s exceeds 1.
"""

from math import sqrt

import numpy as np
import torch
from torch import Tensor

from gpyx.linalg.indexing import principal_block, take_columns
from gpyx.linalg.low_rank import TINY
from gpyx.linalg.triangular import lower_product
from gpyx.rvm.search.design import Sums
from gpyx.rvm.search.evidence import MAX_SIGNAL, ActiveSet

HOPEFUL = 0.7  # a column below this share of the needed pull rarely reaches it after others have entered
FLAT = 1e4  # the prior variance of a forced column, over the variance that the data leave its weight
MIN_SPARSITY = 10 / MAX_SIGNAL  # below this share of a column's square, its sparsity is rounding error
MIN_TRIANGULAR = 160  # up to so many active columns, a plain product is faster than a triangular one


class Shortlist:
    """The active columns and the most promising others, with their Gram matrix.

    Making one scores every candidate, at O(c r^2), and is the only step that does. Columns can then enter
    and leave many times without a look at the rows.

    Attributes:
        best_pull: The largest pull of any inactive candidate.
        others: The inactive candidates that are listed.

    Args:
        size: The number of inactive candidates to list.
        barred: Candidates to leave out.
    """

    def __init__(self, sums: Sums, active: ActiveSet, size: int, barred: Tensor | None = None) -> None:
        cross = sums.cross(active.index)
        _, sparsity, quality = _factors(active, cross, sums.squares, sums.projections)
        pull = (quality.square_() / sparsity).masked_fill_(sparsity <= MIN_SPARSITY * sums.squares, 0.0)
        pull.index_fill_(0, active.index if barred is None else torch.cat([active.index, barred]), 0.0)
        pull, others = pull.topk(min(size, len(pull)))
        self.best_pull = pull[0].item()
        self._sums, self._start, self.others = sums, (active, cross), others[pull > 0]
        self._position: Tensor | None = None

    def _assemble(self) -> Tensor:
        (active, cross), others = self._start, self.others
        self._index = torch.cat([active.index, others])
        top = take_columns(cross, self._index)
        self._gram = torch.cat([top, torch.cat([top[:, len(active) :].mT, self._sums.gram(others)], 1)])
        self._projections = self._sums.projections[self._index]
        position = torch.empty_like(self._sums.squares, dtype=torch.int64)
        position[self._index] = torch.arange(len(self._index), device=position.device)
        return position

    def grow(self, active: ActiveSet, count: int, threshold: float) -> ActiveSet | None:
        """Add up to `count` columns whose pull exceeds `threshold`, or return None if there is none.

        The choice is greedy, so that a column is judged given those added before it. With a threshold of
        zero, the best are added whether they gain or not, with nearly flat priors.
        """
        if self._position is None:
            self._position = self._assemble()
        listed, squares = self._position[active.index], self._gram.diagonal()
        others = torch.ones_like(squares).index_fill_(0, listed, 0).nonzero()[:, 0]
        if not len(others):
            return None
        cross, squares = take_columns(self._gram.index_select(0, listed), others), squares[others]
        explained, sparsity, quality = _factors(active, cross, squares, self._projections[others])
        hopeful = (quality.square() > HOPEFUL * threshold * sparsity).nonzero()[:, 0]
        if not len(hopeful):
            return None
        others, explained = others[hopeful], take_columns(explained, hopeful)
        conditional = principal_block(self._gram, others).addmm_(explained.mT, explained, alpha=-1)
        picks, ratios = _choose(conditional, quality[hopeful], squares[hopeful], count, threshold)
        if not picks:
            return None
        listed = torch.cat([listed, others[picks]])
        ratio = torch.cat([active.ratio, squares.new_tensor(ratios)])
        gram = principal_block(self._gram, listed)
        return ActiveSet(self._index[listed], ratio, gram, self._projections[listed], active.targets)


def shrink(active: ActiveSet, size: int) -> ActiveSet:
    """Delete the columns whose loss costs least, one after another, until `size` are left."""
    count = len(active) - size
    if count <= 0:
        return active
    covariance = active.covariance.cpu().numpy()
    mean = active.standardised.cpu().numpy() / sqrt(active.noise)
    variance, updates = covariance.diagonal().copy(), np.empty((count, len(active)))
    is_kept = np.ones(len(active), dtype=bool)
    for step in range(count):
        variance = variance.clip(TINY)
        worst = np.where(is_kept, mean**2 / variance + np.log(variance), np.inf).argmin()
        deviation = sqrt(variance[worst])
        updates[step] = (covariance[worst] - updates[:step, worst] @ updates[:step]) / deviation
        mean -= mean[worst] / deviation * updates[step]
        variance -= updates[step] ** 2
        is_kept[worst], mean[worst] = False, 0.0
    return active.with_ratio(active.ratio * active.ratio.new_tensor(is_kept))


def pull_for(gain: float) -> float:
    """The pull p at which a new column gains (p - 1 - log p) / 2 = `gain`, to within 2%."""
    return 1 + 2 * sqrt(gain) + 1.45 * gain


def _factors(active: ActiveSet, cross: Tensor, squares: Tensor, projections: Tensor) -> tuple[Tensor, ...]:
    """For each candidate: inv(L) sqrt(ratio) Phi' W phi, its sparsity s, and its quality q."""
    root = active.inverse_factor * active.spread
    explained = lower_product(root, cross) if len(root) > MIN_TRIANGULAR else root @ cross
    quality = (projections - active.whitened @ explained).div_(sqrt(active.noise))
    return explained, squares - explained.square().sum(0), quality


def _choose(
    gram: Tensor, qualities: Tensor, squares: Tensor, count: int, threshold: float
) -> tuple[list[int], list[float]]:
    """Add one column at a time, given their Gram matrix conditional on the active set.

    The steps are tiny and sequential, so they run in NumPy whatever the device.
    """
    conditional, quality, floor = (part.cpu().numpy() for part in (gram, qualities, MIN_SPARSITY * squares))
    sparsity, updates = conditional.diagonal().copy(), np.empty((count, len(quality)))
    picks, ratios = [], []
    for step in range(count):
        sparsity[sparsity <= floor] = np.inf
        pulls = quality * quality / sparsity
        best = pulls.argmax().item()
        pull, own = pulls.item(best), sparsity.item(best)
        if pull <= threshold:
            break
        ratio = (pull - 1 if threshold else FLAT) / own
        scale = 1 / sqrt(1 / ratio + own)
        update = np.multiply(
            conditional[best] - updates[:step, best].dot(updates[:step]), scale, updates[step]
        )
        quality -= scale * quality.item(best) * update
        sparsity -= update * update
        sparsity[best] = np.inf
        picks.append(best)
        ratios.append(ratio)
    return picks, ratios

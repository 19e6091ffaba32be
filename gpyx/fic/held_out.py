"""How well a set of inducing points predicts across gaps, judged on the training rows alone.

A rule that reads the targets leaves the calm regions bare. The likelihood then concludes that little is lost
far from a point, which is false in a gap.
"""

from functools import reduce

import torch
from torch import Tensor

from gpyx.fic.process import Prior
from gpyx.kernels.tree import metric_coordinates
from gpyx.linalg.jackknife import compact_blocks
from gpyx.linalg.low_rank import Diagonal, LowRankPlus, Sums


@torch.no_grad()
def held_out_score(prior: Prior, x: Tensor, noise: Tensor, targets: Tensor) -> float:
    """The mean log density of each block of rows, given the other blocks and their inducing points alone.

    It omits a constant. `x` is `(n, d)`, and the others `(n,)`. Cost: O(n u^2 + blocks u^3).
    """
    # It is slow to import.
    from scipy.spatial import KDTree

    places, rows = metric_coordinates(prior.kernel, torch.cat([prior.inducing_points, x])).split(
        [prior.rank, len(x)]
    )
    nearest, score = torch.from_numpy(KDTree(rows.cpu()).query(places.cpu())[1]).to(x.device), 0.0
    noise, targets = noise.double().maximum(prior.least_noise), targets.double().unsqueeze(-1)

    def on_block(block: Tensor) -> tuple[Tensor, Tensor, Sums]:
        features, variances = prior.parts(x[block], training=True)
        variances = variances + noise[block]
        return features, variances, LowRankPlus(features, Diagonal(variances)).sums(targets[block])

    # The same products make the whole and its parts, so that little is lost in their differences.
    blocks = compact_blocks(rows, prior.rank)
    whole = reduce(Sums.plus, (on_block(block)[-1] for block in blocks))
    for block in blocks:
        features, variances, own = on_block(block)
        rest = Sums(*(total - part for total, part in zip(whole, own, strict=True)))
        # Without the block's points, the weights have no part in these directions.
        lost = torch.linalg.qr(prior.whitener[:, torch.isin(nearest, block)]).Q
        weights = rest.weights()
        roots = torch.linalg.solve_triangular(weights.factor, torch.cat([lost, features.mT], 1), upper=False)
        fixed, root = torch.linalg.qr(roots[:, : lost.shape[1]]).Q, roots[:, lost.shape[1] :]
        root = root - fixed @ (fixed.mT @ root)
        variances = variances + root.square().sum(0) + (features @ lost).square().sum(1)
        errors = (targets[block] - root.mT @ weights.explained)[:, 0]
        score -= float((errors.square() / variances + variances.log()).sum()) / 2
    return score / len(x)

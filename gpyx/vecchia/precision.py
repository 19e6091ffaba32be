"""The explicit inverse of a Vecchia covariance, for leave-one-out and random intercepts."""

import torch
from torch import Tensor

from gpyx.bridge.precision import precision_of
from gpyx.linalg.entries import Entries
from gpyx.linalg.precision import Precision
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.kernel import VecchiaKernel


@precision_of.register
def _precision(kernel: VecchiaKernel, x: Tensor, noise: Tensor) -> Precision:
    """Under the response variant, which alone has a sparse one."""
    batch = Batch(kernel.base_kernel, x, noise, x.new_ones(()))
    (problem,), (plan,) = batch, kernel._plans_of(batch)
    pattern, weights = problem.take(plan.rows).factor(plan.pattern)
    factor = Entries.by_row(pattern.indices, weights, len(weights))
    return Precision(
        factor, weights[:, :0], -2 * weights[:, 0].log().sum(), plan.slots, torch.ones_like(noise.double())
    )

"""The explicit inverse of a Vecchia covariance, for leave-one-out and random intercepts."""

from torch import Tensor

from gpyx.bridge.precision import precision_of
from gpyx.linalg.entries import Entries
from gpyx.linalg.precision import Precision
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.kernel import VecchiaKernel
from gpyx.vecchia.scheme.operator import packed


@precision_of.register
def _precision(kernel: VecchiaKernel, x: Tensor, noise: Tensor) -> Precision:
    """Under the response variant, which alone has a sparse one."""
    batch = Batch(kernel.base_kernel, x, noise, x.new_ones(()))
    (problem,), (scheme,) = batch, kernel._schemes(batch)
    packing, array = packed(problem, scheme)
    plan = packing.plan
    weights, whitened = array[: len(plan.rows), 2:].split([plan.width, packing.rank], 1)
    factor = Entries.by_row(plan.pattern.indices, weights, len(weights))
    return Precision(factor, whitened, -2 * weights[:, 0].log().sum(), packing.slot_of_row, array[:, 0])

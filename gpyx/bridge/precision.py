"""The explicit inverse of a gpyx kernel's covariance. Each method registers how to get its own."""

from functools import singledispatch

import torch
from torch import Tensor

from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.linalg.low_rank import plus_diagonal
from gpyx.linalg.precision import Precision, WithEffects
from gpyx.parallel.ranks import unsharded


@singledispatch
def precision_of(
    kernel: ApproximationKernel, x: Tensor, noise: Tensor, widening: float = 1
) -> Precision | WithEffects:
    """Of one model, at `(n, d)` with noise `(n,)`. This case is low rank plus diagonal: FIC and the RVM.

    A method that chooses its own neighbours may take `widening` times as many, for a result that is needed
    only once and is more sensitive to them than the likelihood is.
    """
    with unsharded():
        operator = kernel.add_noise(x, noise.double(), x.new_ones(()))
        covariance = plus_diagonal(*operator.parts)
        scales, logdet = covariance.structure.whiten(torch.ones_like(noise.double()).unsqueeze(-1))
    return Precision.of_low_rank(covariance.whitened, scales[:, 0], logdet)

"""The ready-made Vecchia model."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.core.checks import require_choice
from gpyx.models.base import ReadyModel, default_kernel
from gpyx.models.data import TrainingData, training_data
from gpyx.vecchia.kernel import VecchiaKernel


class VecchiaGP(ReadyModel):
    """A Vecchia GP with a trend, ready for `fit` and `predict`.

    Args:
        x: `(n, d)` or `(n,)`: a tensor, an array, a list or a data frame.
        y: `(n,)`. Rows where it is NaN are left out.
        kernel: The base kernel; by default Matérn 3/2 with a lengthscale for each column.
        basis: The trend, as for `BasisMean`.
        likelihood: `"gaussian"`.
        noise: None to learn the noise variance; a number, or one for each row, to fix it.
        **options: Those of `VecchiaKernel`, such as `num_neighbors`.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel | None = None,
        *,
        basis: str | Callable[[Tensor], Tensor] = "constant",
        likelihood: str = "gaussian",
        noise: Any = None,
        **options: Any,
    ) -> None:
        require_choice(likelihood, "likelihood", ["gaussian"])
        data = training_data(x, y)
        super().__init__(data, vecchia_kernel(data, kernel, options), basis=basis, noise=noise)

    def warm_start_sizes(self) -> list[int]:
        return [] if self.covar_module.plans.rule.is_tied_to_rows else super().warm_start_sizes()


def vecchia_kernel(data: TrainingData, kernel: Kernel | None, options: dict[str, Any]) -> VecchiaKernel:
    """The kernel for these data, with any indices that the user gave renumbered for the rows that are kept."""
    result = VecchiaKernel(default_kernel(data.x.shape[-1], 1.5) if kernel is None else kernel, **options)
    rule = result.plans.rule
    if rule.is_tied_to_rows and not data.is_kept.all():
        rule.keep_rows(data.is_kept.to(torch.device("cpu")))
    rule.check_size(len(data.x))
    return result

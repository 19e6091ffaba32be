"""Geometric anisotropy: correlation that reaches further in some directions than in others."""

from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from gpyx.kernels.tree import MappedKernel


class AnisotropicKernel(MappedKernel):
    """A base kernel on `x @ matrix`, where the matrix is learned.

    The matrix is diag(1, stretch) times a unit lower triangle. With the base kernel's one lengthscale, that
    spans every stretch and rotation without a redundant parameter. It starts as the identity.

    Args:
        base_kernel: Usually isotropic. Its lengthscale is in the units of the first column.
        num_dims: The number of input columns.
    """

    def __init__(self, base_kernel: Kernel, num_dims: int, **kwargs: Any) -> None:
        super().__init__(base_kernel, **kwargs)
        self.num_dims = num_dims
        self.register_parameter("raw_stretch", Parameter(torch.zeros(*self.batch_shape, num_dims - 1)))
        self.register_constraint("raw_stretch", Positive(torch.exp, torch.log))
        self.shear = Parameter(torch.zeros(*self.batch_shape, num_dims * (num_dims - 1) // 2))

    @property
    def stretch(self) -> Tensor:
        """The factors on the second and later columns, `(*batch, num_dims - 1)`."""
        return self.raw_stretch_constraint.transform(self.raw_stretch)

    @stretch.setter
    def stretch(self, value: Tensor) -> None:
        value = torch.as_tensor(value, dtype=self.shear.dtype, device=self.shear.device)
        self.initialize(raw_stretch=self.raw_stretch_constraint.inverse_transform(value))

    @property
    def matrix(self) -> Tensor:
        """The linear map, `(*batch, num_dims, num_dims)`."""
        diagonal = torch.nn.functional.pad(self.stretch, (1, 0), value=1.0)
        triangle = torch.ones_like(diagonal).diag_embed()
        rows, columns = torch.tril_indices(self.num_dims, self.num_dims, -1, device=diagonal.device)
        triangle[..., rows, columns] = self.shear
        return diagonal.unsqueeze(-1) * triangle

    def transform(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.num_dims:
            raise ValueError(
                f"AnisotropicKernel has num_dims={self.num_dims}, but gets {x.shape[-1]} columns."
            )
        return x @ self.matrix.to(x.dtype)

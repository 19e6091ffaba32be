"""Kernels on the sphere."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from gpyx.guards.checks import checked_count
from gpyx.kernels.tree import MappedKernel


class LonLatKernel(MappedKernel):
    """A base kernel on points of the unit sphere, given as degrees of longitude and latitude.

    The first two columns become three Cartesian ones, and further columns, such as time, follow.
    Distances are chords, which keeps every base kernel positive definite, and lengthscales are in radii:
    multiply by 6,371 for kilometres on the Earth.

    Args:
        base_kernel: Gets d + 1 columns.
        num_dims: d. If it is given, each further column gets its own `range`, in its own units, and the base
            kernel's one lengthscale is the range on the sphere. In a sum they are those of the first term,
            and the other terms keep their proportions.
    """

    num_dims: int | None = None

    def __init__(self, base_kernel: Kernel, num_dims: int | None = None, **kwargs: Any) -> None:
        super().__init__(base_kernel, **kwargs)
        if num_dims is not None:
            self.num_dims = checked_count(num_dims, "num_dims", 2)
            if self.on_sphere.lengthscale.shape[-1] != 1:
                raise ValueError(
                    "With num_dims, the base kernel has one lengthscale. Leave ard_num_dims out."
                )
            self.register_parameter("raw_range", Parameter(torch.zeros(*self.batch_shape, num_dims - 2)))
            self.register_constraint("raw_range", Positive(torch.exp, torch.log))

    @property
    def on_sphere(self) -> Kernel:
        """The part of the base kernel whose lengthscale is the range on the sphere."""
        for part in self.base_kernel.modules():
            if isinstance(part, Kernel) and part.has_lengthscale:
                return part
        raise ValueError("With num_dims, the base kernel needs a lengthscale.")

    @property
    def range(self) -> Tensor:
        """The lengthscales of the further columns, `(*batch, num_dims - 2)`."""
        return self.raw_range_constraint.transform(self.raw_range)

    @range.setter
    def range(self, value: Any) -> None:
        value = torch.as_tensor(value, dtype=self.raw_range.dtype, device=self.raw_range.device)
        self.initialize(raw_range=self.raw_range_constraint.inverse_transform(value))

    def entry_names(self, columns: Sequence[object]) -> Sequence[object]:
        """What `summary` calls the entries of `range`, given the names of this kernel's columns."""
        return columns[2:]

    def transform(self, x: Tensor) -> Tensor:
        if x.shape[-1] < 2:
            raise ValueError("LonLatKernel needs a column of longitudes and a column of latitudes.")
        off_sphere = (x[..., 1].abs() > 90).nonzero()
        if len(off_sphere):
            raise ValueError(
                f"Row {int(off_sphere[0, -1])} has a latitude beyond 90 degrees. "
                "LonLatKernel takes longitude first and latitude second."
            )
        longitude, latitude = x[..., 0].remainder(360).deg2rad(), x[..., 1].deg2rad()
        radius = latitude.cos()
        on_sphere = torch.stack([radius * longitude.cos(), radius * longitude.sin(), latitude.sin()], -1)
        if self.num_dims is None:
            return torch.cat([on_sphere, x[..., 2:]], -1)
        if x.shape[-1] != self.num_dims:
            raise ValueError(f"LonLatKernel has num_dims={self.num_dims}, but gets {x.shape[-1]} columns.")
        further = x[..., 2:] * (self.on_sphere.lengthscale / self.range.unsqueeze(-2)).to(x)
        return torch.cat([on_sphere.expand(*further.shape[:-1], 3), further], -1)

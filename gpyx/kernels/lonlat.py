"""Kernels on the sphere."""

import torch
from torch import Tensor

from gpyx.kernels.tree import MappedKernel


class LonLatKernel(MappedKernel):
    """A base kernel on points of the unit sphere, given as degrees of longitude and latitude.

    The first two columns become three Cartesian ones, and further columns, such as time, follow unchanged.
    Distances are chords, which keeps every base kernel positive definite, and lengthscales are in radii:
    multiply by 6,371 for kilometres on the Earth.

    Args:
        base_kernel: Gets d + 1 columns.
    """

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
        return torch.cat([on_sphere, x[..., 2:]], -1)

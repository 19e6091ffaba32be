"""The Matérn kernel of any smoothness.

Torch has no Bessel function of real order. SciPy's is too slow to call for every pair and has no gradient,
so it fills a table of polynomial pieces in log distance, which torch evaluates on any device.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import scipy
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor
from torch.nn import Parameter

from gpyx.guards.adjoints import Adjoint
from gpyx.kernels.cross import pairwise_distances

MIN_SMOOTHNESS, MAX_SMOOTHNESS = 0.05, 30.0

_LOG_SHORTEST, _PIECES_PER_UNIT, _NUM_PIECES, _DEGREE = -46.0, 32, 1760, 5

_LOWER_BOUND, _UPPER_BOUND = 0.8 * MIN_SMOOTHNESS, 1.1 * MAX_SMOOTHNESS
"""Of the constraint. The margins keep the raw value finite for a start at either end of the range."""
_SMOOTHNESS_STEP = 1e-4
"""Relative, for the central difference that gives the derivative by the smoothness."""
_LOG_EPSILON = -37
"""The logarithm of float64's rounding error."""


class GeneralMaternKernel(Kernel):
    """k(r) = 2^(1 - nu) / Gamma(nu) u^nu K_nu(u) with u = sqrt(2 nu) r / lengthscale, accurate to 1e-12.

    Args:
        nu: The smoothness, between 0.05 and 30.
        learn_nu: Whether `nu` is trained, from this starting value.
        nu_prior: A prior on `nu`.
        **kwargs: As for any GPyTorch kernel with a lengthscale.
    """

    has_lengthscale = True

    def __init__(
        self, nu: float = 1.5, *, learn_nu: bool = False, nu_prior: Prior | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not MIN_SMOOTHNESS <= nu <= MAX_SMOOTHNESS:
            raise ValueError(
                f"nu must be between {MIN_SMOOTHNESS} and {MAX_SMOOTHNESS}; got {nu}. Above, use RBFKernel."
            )
        # The parameter moves nu away from a Python float, so nu is exact whatever the default dtype.
        self.register_parameter("raw_nu", Parameter(torch.zeros(self.batch_shape), requires_grad=learn_nu))
        self.register_constraint("raw_nu", _Smoothness(float(nu)))
        if nu_prior is not None:
            self.register_prior("nu_prior", nu_prior, _get_nu, _set_nu)

    @property
    def nu(self) -> Tensor:
        """The smoothness, `(*batch,)`."""
        return self.raw_nu_constraint.transform(self.raw_nu)

    @nu.setter
    def nu(self, value: Tensor | float) -> None:
        _set_nu(self, value)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        lengthscale = self.lengthscale
        if diag:
            distance = torch.linalg.vector_norm((x1 - x2) / lengthscale, dim=-1)
        else:
            centre = x1.detach().mean(-2, keepdim=True)
            distance = pairwise_distances(*((x - centre) / lengthscale for x in (x1, x2)))
            distance = distance.to(torch.promote_types(x1.dtype, lengthscale.dtype))
        batch_shape = distance.shape[: -1 if diag else -2]
        nu = self.nu.expand(batch_shape).reshape(-1) if self.nu.dim() else self.nu.reshape(1)
        members = distance.reshape(len(nu), -1)
        return torch.stack([_Matern.apply(*member) for member in zip(members, nu, strict=True)]).view_as(
            distance
        )


def _get_nu(kernel: GeneralMaternKernel) -> Tensor:
    return kernel.nu


def _set_nu(kernel: GeneralMaternKernel, value: Tensor | float) -> None:
    value = torch.as_tensor(value, dtype=kernel.raw_nu.dtype, device=kernel.raw_nu.device)
    kernel.initialize(raw_nu=kernel.raw_nu_constraint.inverse_transform(value))


class _Smoothness(Interval):
    """The range of the table, with a raw value of zero at `start`."""

    def __init__(self, start: float) -> None:
        super().__init__(_LOWER_BOUND, _UPPER_BOUND)
        self._low, self._width = _LOWER_BOUND, _UPPER_BOUND - _LOWER_BOUND
        self._offset = float(np.log((start - self._low) / (self._low + self._width - start)))

    def transform(self, tensor: Tensor) -> Tensor:
        return self._low + self._width * (tensor + self._offset).sigmoid()

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        return ((transformed_tensor - self._low) / self._width).logit() - self._offset

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._offset, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self._offset = float(state)


class _Matern(Adjoint):
    """The correlation at flat distances, for one smoothness."""

    @staticmethod
    def forward(ctx: Any, distance: Tensor, nu: Tensor) -> Tensor:
        position = (
            distance.double().log().sub_(_LOG_SHORTEST).mul_(_PIECES_PER_UNIT).clamp_(0, _NUM_PIECES - 1)
        )
        piece = position.nan_to_num().int()
        fraction = position.sub_(piece)
        ctx.nu = float(nu)
        ctx.save_for_backward(distance, piece, fraction)
        return _horner(_table(ctx.nu), piece, fraction).masked_fill_(distance == 0, 1.0).to(distance.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        distance, piece, fraction = ctx.saved_tensors
        by_distance = by_nu = None
        if ctx.needs_input_grad[0]:
            slope = _horner(_slope_table(ctx.nu), piece, fraction).div_(distance)
            by_distance = slope.mul_(grad).masked_fill_(piece == 0, 0.0).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            step = _SMOOTHNESS_STEP * ctx.nu
            change = (_table(ctx.nu + step) - _table(ctx.nu - step)) / (2 * step)
            by_nu = (
                _horner(change, piece, fraction).masked_fill_(piece == 0, 0.0).mul_(grad).sum().to(grad.dtype)
            )
        return by_distance, by_nu


def _horner(table: np.ndarray, piece: Tensor, fraction: Tensor) -> Tensor:
    highest, *rest = torch.from_numpy(table).to(fraction.device)
    value = highest.index_select(0, piece)
    for coefficients in rest:
        value = coefficients.index_select(0, piece).addcmul_(value, fraction)
    return value


@lru_cache(maxsize=32)
def _table(nu: float) -> np.ndarray:
    """Coefficients `(degree + 1, pieces)`, highest first, that interpolate at Chebyshev nodes."""
    nodes = (1 - np.cos(np.linspace(0, np.pi, _DEGREE + 1))) / 2
    log_u = np.log(2 * nu) / 2 + _LOG_SHORTEST + (np.arange(_NUM_PIECES) + nodes[:, None]) / _PIECES_PER_UNIT
    u = np.exp(log_u)
    values = np.exp(
        (1 - nu) * np.log(2) - scipy.special.gammaln(nu) + nu * log_u + np.log(scipy.special.kve(nu, u)) - u
    )
    # Near zero the Bessel function overflows, or its rounding exceeds the distance of the result from one.
    values[log_u * min(2 * nu, 2) < _LOG_EPSILON] = 1.0
    return np.linalg.solve(np.vander(nodes), values.clip(max=1.0))


def _slope_table(nu: float) -> np.ndarray:
    """The derivative of `_table` by the log distance."""
    return _table(nu)[:-1] * np.arange(_DEGREE, 0, -1)[:, None] * _PIECES_PER_UNIT

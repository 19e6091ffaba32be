"""A model's trainable parameters as one vector whose steps do not depend on the data's units."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from math import log

import numpy as np
import torch
from gpytorch.constraints import GreaterThan, Interval, LessThan
from gpytorch.means import Mean
from torch import Tensor
from torch.distributions import Transform, constraints, transform_to
from torch.nn import Module, Parameter

from gpyx.kernels.tree import OutputKernel

MARGIN = 1e-6
"""The least distance from a bound, relative to it. On the bound, a raw parameter would be infinite."""


class ParameterVector:
    """Parameters with only a lower bound enter as log(value - bound), and most others as their raw values.

    GPyTorch leaves a constraint with `transform=None` to the optimiser. Such a parameter enters as the
    logarithm of its distance from its one bound, or as a logit between its two.
    """

    def __init__(self, model: Module) -> None:
        self.model = model
        self.parameters: dict[str, Parameter] = {}
        self._constraints: dict[str, Interval | None] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                owner, _, leaf = name.rpartition(".")
                self.parameters[name] = parameter
                self._constraints[name] = getattr(model.get_submodule(owner), f"{leaf}_constraint", None)

    @torch.no_grad()
    def get(self) -> np.ndarray:
        return _flatten(
            [self._coordinate(name, self._inside(name, raw)) for name, raw in self.parameters.items()]
        )

    @torch.no_grad()
    def set(self, position: np.ndarray) -> None:
        for name, raw in self._split(position).items():
            if (bounds := self._bounds(name)) is not None:
                lower, upper = (bound.to(raw) for bound in bounds)
                ends = lower * (1 + MARGIN * lower.sign()), upper * (1 - MARGIN * upper.sign())
                raw = bounds.inverse_transform(_to_value(bounds)(raw).clamp(*ends))
            self.parameters[name].copy_(raw)

    def gradient(self, loss: Tensor) -> np.ndarray:
        """The derivative of `loss` by the vector. The parameters' `.grad` is left alone."""
        raws = list(self.parameters.values())
        if not (raws and loss.requires_grad):
            return np.zeros(sum(raw.numel() for raw in raws))
        by_raw = torch.autograd.grad(loss, raws, allow_unused=True, materialize_grads=True)
        return _flatten(
            [part / self._coordinate_slope(name) for name, part in zip(self.parameters, by_raw, strict=True)]
        )

    def in_value_units(self, deviations: np.ndarray) -> dict[str, Tensor]:
        """Turn small deviations of the vector into those of the constrained values, named without `raw_`."""
        result = {}
        for name, deviation in self._split(deviations).items():
            constraint = self._constraints[name]
            if constraint is None:
                result[name] = deviation
                continue
            raw = self.parameters[name].detach().requires_grad_()
            (value_slope,) = torch.autograd.grad(constraint.transform(raw).sum(), raw)
            result[name.replace("raw_", "")] = deviation * (value_slope / self._coordinate_slope(name)).abs()
        return result

    def _bounds(self, name: str) -> Interval | None:
        """The constraint, unless the raw value serves as the coordinate."""
        bounds = self._constraints[name]
        return bounds if bounds is None or isinstance(bounds, GreaterThan) or not bounds.enforced else None

    def _lower_bounded(self, name: str) -> GreaterThan | None:
        bounds = self._constraints[name]
        return bounds if isinstance(bounds, GreaterThan) else None

    def _inside(self, name: str, raw: Tensor) -> Tensor:
        """Move a value that nothing has kept within its bounds well inside: near one, it would stick."""
        bounds = self._constraints[name]
        if bounds is None or bounds.enforced:
            return raw
        lower, upper = (bound.to(raw) for bound in bounds)
        nearest = raw.clamp(lower, upper)
        # GPyTorch creates raw parameters as zeros, which tell nothing of the units.
        distance = (nearest.abs() / 2).where(raw * nearest != 0, 1.0).minimum((upper - lower) / 2)
        return raw.where((lower < raw) & (raw < upper), nearest + distance.where(raw <= lower, -distance))

    def _coordinate(self, name: str, raw: Tensor) -> Tensor:
        if (bounds := self._bounds(name)) is None:
            return raw
        # A value may have rounded onto its bound.
        return _to_value(bounds).inv(bounds.transform(raw)).clamp_min(log(torch.finfo(raw.dtype).tiny))

    def _coordinate_slope(self, name: str) -> Tensor | float:
        if self._bounds(name) is None:
            return 1.0
        raw = self.parameters[name].detach().requires_grad_()
        (slope,) = torch.autograd.grad(self._coordinate(name, raw).sum(), raw)
        return slope.where(slope.abs() > 0, 1.0)

    def _split(self, vector: np.ndarray) -> dict[str, Tensor]:
        parts = torch.from_numpy(vector).split([raw.numel() for raw in self.parameters.values()])
        return {
            name: part.to(raw).view_as(raw)
            for (name, raw), part in zip(self.parameters.items(), parts, strict=True)
        }


@torch.no_grad()
def constrained_value(model: Module, name: str) -> tuple[str, Tensor]:
    """What the parameter at this path stands for: its name without `raw_`, and a copy of its value."""
    owner, _, leaf = name.rpartition(".")
    module, raw = model.get_submodule(owner), model.get_parameter(name)
    if (constraint := getattr(module, f"{leaf}_constraint", None)) is not None:
        return name.replace("raw_", ""), constraint.transform(raw).detach().clone()
    if isinstance(module, OutputKernel | Mean) and hasattr(module, leaf.removeprefix("raw_")):
        return name.replace("raw_", ""), getattr(module, leaf.removeprefix("raw_")).detach().clone()
    return name, raw.clone()


def frozen(*modules: Module) -> AbstractContextManager[None]:
    """`holding` all the parameters of these modules."""
    return holding([part for module in modules for part in module.parameters()])


@contextmanager
def holding(parameters: list[Parameter]) -> Iterator[None]:
    """Keep these parameters out of any vector that is made meanwhile."""
    parameters = [part for part in parameters if part.requires_grad]
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def _to_value(bounds: Interval) -> Transform:
    if isinstance(bounds, GreaterThan):
        return transform_to(constraints.greater_than(bounds.lower_bound))
    if isinstance(bounds, LessThan):
        return transform_to(constraints.less_than(bounds.upper_bound))
    return transform_to(constraints.interval(*bounds))


def _flatten(tensors: list[Tensor]) -> np.ndarray:
    return np.concatenate([np.empty(0), *(tensor.detach().cpu().numpy().ravel() for tensor in tensors)])

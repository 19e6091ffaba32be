"""A model's trainable parameters as one vector whose steps do not depend on the data's units."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.means import Mean
from torch import Tensor
from torch.nn import Module, Parameter

from gpyx.kernels.tree import OutputKernel


class ParameterVector:
    """Parameters with a lower bound enter as log(value - bound), and all others as their raw values."""

    def __init__(self, model: Module) -> None:
        self.parameters: dict[str, Parameter] = {}
        self._constraints: dict[str, Interval | None] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                owner, _, leaf = name.rpartition(".")
                self.parameters[name] = parameter
                self._constraints[name] = getattr(model.get_submodule(owner), f"{leaf}_constraint", None)

    @torch.no_grad()
    def get(self) -> np.ndarray:
        return _flatten([self._coordinate(name, raw) for name, raw in self.parameters.items()])

    @torch.no_grad()
    def set(self, position: np.ndarray) -> None:
        for name, coordinate in self._split(position).items():
            constraint = self._lower_bounded(name)
            if constraint is not None:
                # A value that rounds onto its bound would have an infinite raw parameter.
                margin = coordinate.exp().maximum(constraint.lower_bound.abs() * 1e-6)
                coordinate = constraint.inverse_transform(constraint.lower_bound + margin)
            self.parameters[name].copy_(coordinate)

    def gradient(self, loss: Tensor) -> np.ndarray:
        """The derivative of `loss` by the vector. The parameters' `.grad` is left alone."""
        raws = list(self.parameters.values())
        if not loss.requires_grad:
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

    def _lower_bounded(self, name: str) -> GreaterThan | None:
        constraint = self._constraints[name]
        return constraint if isinstance(constraint, GreaterThan) and constraint.enforced else None

    def _coordinate(self, name: str, raw: Tensor) -> Tensor:
        constraint = self._lower_bounded(name)
        if constraint is None:
            return raw
        return (
            (constraint.transform(raw) - constraint.lower_bound).clamp_min(torch.finfo(raw.dtype).tiny).log()
        )

    def _coordinate_slope(self, name: str) -> Tensor | float:
        if self._lower_bounded(name) is None:
            return 1.0
        raw = self.parameters[name].detach().requires_grad_()
        (slope,) = torch.autograd.grad(self._coordinate(name, raw).sum(), raw)
        return slope.where(slope != 0, 1.0)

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


@contextmanager
def frozen(*modules: Module) -> Iterator[None]:
    """Keep these modules' parameters out of any vector that is made meanwhile."""
    parameters = [part for module in modules for part in module.parameters() if part.requires_grad]
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def _flatten(tensors: list[Tensor]) -> np.ndarray:
    return np.concatenate([np.empty(0), *(tensor.detach().cpu().numpy().ravel() for tensor in tensors)])

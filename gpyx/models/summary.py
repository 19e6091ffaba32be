"""A fitted model's parameters as a table."""

from collections import Counter
from collections.abc import Sequence
from math import isnan, nan
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor
from torch.nn import Module

from gpyx.fitting.parameters import constrained_value
from gpyx.kernels.tree import Node, select_active_dims
from gpyx.rvm.prior import ARDPrior

_WRAPPERS = {"covar_module", "base_kernel", "likelihood", "noise_covar"}


class Estimate(NamedTuple):
    """In the data's units. The error is NaN where there is none, and infinite where the data say nothing."""

    value: float
    standard_error: float


class Summary(dict[str, Estimate]):
    """Estimates by name. It prints as a table, and `DataFrame.from_dict(summary, "index")` takes it."""

    title = ""

    def __repr__(self) -> str:
        width = max(map(len, ["parameter", *self]))
        lines = [self.title, f"{'parameter':{width}}  {'value':>12}  {'std. error':>12}"]
        for name, (value, error) in self.items():
            lines.append(
                f"{name:{width}}  {value:12.5g}  {'' if isnan(error) else f'{error:12.2g}'}".rstrip()
            )
        return "\n".join(lines)


def estimates(
    name: str, values: Tensor, errors: Tensor | None = None, labels: Sequence[object] | None = None
) -> dict[str, Estimate]:
    """One for each entry of `values`. `labels` replace the indices, if they are distinct and fit."""
    if labels is None or not len(set(map(str, labels))) == len(labels) == values.numel():
        labels = [", ".join(map(str, index)) for index in np.ndindex(*values.squeeze().shape)]
    deviations = [nan] * values.numel() if errors is None else errors.flatten().tolist()
    return {
        name if label == "" else f"{name}[{label}]": Estimate(value, error)
        for label, value, error in zip(labels, values.flatten().tolist(), deviations, strict=True)
    }


def hyperparameter_estimates(
    model: Module, errors: dict[str, Tensor], columns: Sequence[object] | None
) -> dict[str, Estimate]:
    """Those of the kernel and the likelihood, under the shortest names that tell them apart."""
    values = dict(
        constrained_value(model, name)
        for name, _ in model.named_parameters()
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), ARDPrior | Mean)
    )
    short = {path: ".".join(part for part in path.split(".") if part not in _WRAPPERS) for path in values}
    uses, result = Counter(short.values()), dict[str, Estimate]()
    seen = {} if columns is None else _columns_seen(model, columns)
    for path, value in values.items():
        owner, _, attribute = path.rpartition(".")
        name = short[path] if uses[short[path]] == 1 else path
        labels = seen.get(model.get_submodule(owner)) if attribute == "lengthscale" else None
        result |= estimates(name, value, errors.get(path), labels)
    return result


def _columns_seen(model: ExactGP, columns: Sequence[object]) -> dict[Module, list[object]]:
    """The names of the columns that reach each kernel unmixed."""
    wrapper, (x,) = model.covar_module, model.train_inputs
    numbers = select_active_dims(wrapper, torch.arange(x.shape[-1], device=x.device))
    # The index of an output may follow the named columns.
    return {
        kernel: [columns[number] for number in seen.tolist() if number < len(columns)]
        for kernel, seen in Node.called_on(wrapper.base_kernel, numbers).unmapped()
    }

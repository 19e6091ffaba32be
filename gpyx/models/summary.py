"""A fitted model's parameters as a table."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from math import erfc, isnan, nan, sqrt
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor
from torch.nn import Module

from gpyx.data import Schema
from gpyx.fitting.parameters import constrained_value
from gpyx.groups.posterior import GroupedPosterior
from gpyx.kernels.lonlat import LonLatKernel
from gpyx.kernels.tree import Node, select_active_dims
from gpyx.results.prediction import tail_probability
from gpyx.rvm.prior import ARDPrior

_WRAPPERS = {"covar_module", "base_kernel", "likelihood", "noise_covar"}


class Estimate(NamedTuple):
    """In the data's units. The error is NaN where there is none, and infinite where the data say nothing."""

    value: float
    standard_error: float


class Coefficient(NamedTuple):
    """An estimate with its Wald interval, and the two-sided p-value of its being zero."""

    value: float
    standard_error: float
    lower: float
    upper: float
    p_value: float


class Summary(dict[str, Estimate]):
    """Estimates by name. It prints as a table, and `DataFrame.from_dict(summary, "index")` takes it."""

    title = ""

    def coefficients(self, level: float = 0.95) -> dict[str, Coefficient]:
        """Those of the trend, by the names of their columns. The other parameters are taken as known."""
        reach, result = -NormalDist().inv_cdf(tail_probability(level)), {}
        for name, (value, error) in self.items():
            if name.startswith("beta["):
                p_value = erfc(abs(value) / error / sqrt(2)) if error else nan
                interval = value - reach * error, value + reach * error
                result[name[len("beta[") : -1]] = Coefficient(value, error, *interval, p_value)
        return result

    def __repr__(self) -> str:
        width, coefficients = max(map(len, ["parameter", *self])), self.coefficients()
        headings = ["value", "std. error", *(["2.5%", "97.5%", "p-value"] if coefficients else [])]
        lines = [self.title, f"{'parameter':{width}}" + "".join(f"  {each:>12}" for each in headings)]
        rows = self | {f"beta[{label}]": row for label, row in coefficients.items()}
        for name, row in rows.items():
            cells = zip(row, (5, 2, 4, 4, 2), strict=False)
            text = "".join(f"{'' if isnan(value) else f'{value:.{digits}g}':>14}" for value, digits in cells)
            lines.append(f"{name:{width}}{text}".rstrip())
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


def effect_estimates(
    posterior: GroupedPosterior, trend_covariance: Tensor, schema: Schema, classes: np.ndarray | None
) -> dict[Any, dict[Any, Estimate]]:
    """Of random intercepts, from a posterior whose targets are the residuals and then the trend's columns."""
    means, by_trend = posterior.effects.means.tensor_split([1], -1)
    variances = posterior.effects.variances + (by_trend @ trend_covariance.double() * by_trend).sum(-1)
    table, result = torch.stack([means[..., 0], variances.sqrt()], -1), {}
    parts = table.split([len(values) for values in posterior.levels.values], -2)
    for column, values, part in zip(schema.groups, posterior.levels.values, parts, strict=True):
        known = schema.levels.get(column)
        levels = [int(value) if value.is_integer() else value for value in values.tolist()]
        levels = levels if known is None else [known[int(code)] for code in levels]
        # Each of several classes has its own.
        keys = levels if part.dim() == 2 or classes is None else product(classes.tolist(), levels)
        rows = map(Estimate._make, part.reshape(-1, 2).tolist())
        result[schema.names[column] if schema.names else column] = dict(zip(keys, rows, strict=True))
    return result


def hyperparameter_estimates(
    model: ExactGP, errors: dict[str, Tensor], columns: Sequence[object] | None
) -> dict[str, Estimate]:
    """Those of the kernel and the likelihood, under the shortest names that tell them apart."""
    values = dict(
        constrained_value(model, name)
        for name, _ in model.named_parameters()
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), ARDPrior | Mean)
    )
    short = {path: ".".join(part for part in path.split(".") if part not in _WRAPPERS) for path in values}
    uses, result = Counter(short.values()), dict[str, Estimate]()
    seen = {} if columns is None else _columns_seen(model, columns) | {model.groups: list(columns)}
    for path, value in values.items():
        owner, _, attribute = path.rpartition(".")
        name = short[path] if uses[short[path]] == 1 else path
        module: Any = model.get_submodule(owner)
        labels = seen.get(module) if attribute == "lengthscale" else None
        if module in seen and hasattr(module, "entry_names"):
            labels = module.entry_names(seen[module])
        result |= estimates(name, value, errors.get(path), labels)
    return result


def _columns_seen(model: ExactGP, columns: Sequence[object]) -> dict[Module, list[object]]:
    """The names of the columns that reach each kernel unmixed."""
    wrapper, (x,) = model.covar_module, model.train_inputs
    numbers = select_active_dims(wrapper, torch.arange(x.shape[-1], device=x.device))
    # The index of an output may follow the named columns.
    result: dict[Module, list[object]] = {}
    for kernel, seen in Node.called_on(wrapper.base_kernel, numbers).unmapped():
        result[kernel] = names = [columns[number] for number in seen.tolist() if number < len(columns)]
        if isinstance(kernel, LonLatKernel) and kernel.num_dims:
            result[kernel.on_sphere] = [f"{names[0]}, {names[1]}"]
    return result

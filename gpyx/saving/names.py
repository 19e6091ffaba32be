"""The only classes and functions that a file can name. Nothing is imported on a file's say-so.

A name is the package and the class, without the modules between, so that code can move.
"""

from collections.abc import Iterator
from typing import Any

import torch
from gpytorch.utils import transforms
from torch.distributions import Distribution, Transform

from gpyx.bayes.conjugate_gp import inverse_outputscale
from gpyx.kernels.cross import cross_covariance
from gpyx.rvm.kernel import _design_columns

_TRUSTED = ("torch.nn.modules.", "torch.distributions.", "gpytorch.", "gpyx.")

_FUNCTIONS = {
    **{
        f"torch.{name}": getattr(torch, name) for name in ("exp", "log", "sigmoid", "logit", "square", "sqrt")
    },
    "torch.softplus": torch.nn.functional.softplus,
    "gpytorch.inv_softplus": transforms.inv_softplus,
    "gpytorch.inv_sigmoid": transforms.inv_sigmoid,
    "gpyx.inverse_outputscale": inverse_outputscale,
    "gpyx.cross_covariance": cross_covariance,
    "gpyx.design_columns": _design_columns,
}

_PREDICTING = (
    "gpyx.data.",
    "gpyx.observations.",
    "gpyx.rvm.",
    "gpyx.fic.",
    "gpyx.groups.",
    "gpyx.linalg.",
    "gpyx.bridge.",
)
"""Where the plain classes live that a model without its data is made of."""


def known_names() -> dict[str, Any]:
    """Modules, distributions, the parts of a posterior, and the functions that those hold."""
    parts = {_name(kind, 2): kind for kind in _classes(object, _PREDICTING)}
    roots = Distribution, Transform, torch.nn.Module
    return _FUNCTIONS | parts | {_name(kind, 1): kind for root in roots for kind in _classes(root, _TRUSTED)}


def _name(kind: type, depth: int) -> str:
    return ".".join([*kind.__module__.split(".")[:depth], kind.__name__])


def _classes(root: type, homes: tuple[str, ...]) -> list[type]:
    """Of two with one name, such as a kernel and its KeOps twin, the less deeply nested comes last."""
    found = {kind for kind in _with_descendants(root) if str(kind.__module__).startswith(homes)}
    return sorted(found, key=lambda kind: (-kind.__module__.count("."), kind.__module__))


def _with_descendants(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from _with_descendants(child)

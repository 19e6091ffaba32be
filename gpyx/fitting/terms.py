"""A model's covariance as a sum of terms, each with the parameters that set its size and its range.

Starting values, restarts and the profiled scale all read a kernel through this one view.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gpytorch import kernels
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP
from torch.nn import Module

from gpyx.bridge.wrapper import ApproximationKernel
from gpyx.kernels.tree import Node


class Term(NamedTuple):
    """One summand.

    Attributes:
        scale: The `ScaleKernel` that multiplies this term and no other, if there is one.
        ranges: Its kernels that have a trainable lengthscale in the units of their inputs.
    """

    scale: kernels.ScaleKernel | None
    ranges: list[Node]


def covariance_node(model: ExactGP) -> Node | None:
    """The kernel that a model in training mode calls, with its inputs; None if `forward` does more."""
    covariance = model(*model.train_inputs).lazy_covariance_matrix
    if not isinstance(covariance, LazyEvaluatedKernelTensor):
        return None
    return Node(covariance.kernel, covariance.x1)


def terms_of(node: Node) -> list[Term]:
    """Open the sums. A product or a mapped kernel stays one term."""
    children = children_of(node)
    if node.computes(kernels.AdditiveKernel) or isinstance(node.kernel, ApproximationKernel):
        return [term for child in children for term in terms_of(child)]
    ranges = [part for part in descend(node) if has_range(part)]
    if node.computes(kernels.ScaleKernel):
        inner = terms_of(children[0])
        return [Term(node.kernel, ranges)] if len(inner) == 1 else inner
    if node.computes(kernels.ProductKernel):
        scales = (child.kernel for child in children if child.computes(kernels.ScaleKernel))
        return [Term(next(scales, None), ranges)]
    return [Term(None, ranges)]


def descend(node: Node) -> Iterator[Node]:
    """This node and all below it, parents first."""
    yield node
    for child in children_of(node):
        yield from descend(child)


def has_range(node: Node) -> bool:
    """A periodic kernel's lengthscale is relative to its period, and so is no range."""
    kernel = node.kernel
    return (
        is_trainable(kernel, "lengthscale")
        and not isinstance(kernel, kernels.PeriodicKernel)
        and kernel.lengthscale.shape[-1] in (1, node.x.shape[-1])
    )


def is_trainable(module: Module | None, name: str) -> bool:
    """Whether the module itself holds `raw_<name>`, and it requires gradients."""
    raw = None if module is None else dict(module.named_parameters(recurse=False)).get(f"raw_{name}")
    return raw is not None and raw.requires_grad


def children_of(node: Node) -> list[Node]:
    """`Node.children`, and the base kernel of a gpyx kernel."""
    kernel: Kernel = node.kernel
    if isinstance(kernel, ApproximationKernel):
        return [Node.called_on(kernel.base_kernel, node.x)]
    return node.children()

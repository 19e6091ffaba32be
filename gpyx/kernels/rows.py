"""GPyTorch's kernels for several outputs, rewritten so that each pair of an input and an output is a row.

Such a row is the input followed by the output's index. The rewritten kernels share the originals' parameters.
"""

from typing import Any

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import one_hot

from gpyx.kernels.tree import OutputKernel, RowKernel, computes, split_outputs


def with_each_output(x: Tensor, num_outputs: int) -> Tensor:
    """The rows `(*batch, n q, d + 1)` of inputs `(*batch, n, d)`, in GPyTorch's interleaved order."""
    outputs = torch.arange(num_outputs, device=x.device).repeat(x.shape[-2]).unsqueeze(-1)
    return with_index(x.repeat_interleave(num_outputs, -2), outputs)


def with_index(x: Tensor, index: Tensor) -> Tensor:
    """Append the column `index`, `(*batch, n, 1)`. Batch shapes broadcast."""
    shape = torch.broadcast_shapes(x.shape[:-1], index.shape[:-1])
    return torch.cat([x.expand(*shape, -1), index.to(x).expand(*shape, 1)], -1)


def altered[Module: torch.nn.Module](module: Module, **changes: Any) -> Module:
    """A copy with other values of some attributes, which shares everything else with `module`."""
    result = object.__new__(type(module))
    vars(result).update(vars(module), _modules=dict(module._modules), _buffers=dict(module._buffers))
    for name, value in changes.items():
        setattr(result, name, value)
    return result


def row_kernel(kernel: Kernel, num_columns: int, num_outputs: int, mixing: Tensor | None = None) -> Kernel:
    """`kernel` on the rows of inputs with `num_columns`.

    With `mixing`, `(*batch, k, q)`, the index counts the k outputs `mixing @ f` instead of the q outputs f.
    """
    if kernel.active_dims is not None:
        dims = kernel.active_dims
        inner = row_kernel(_on_all_columns(kernel), len(dims), num_outputs, mixing)
        # The index stays, as the last column.
        return altered(inner, active_dims=torch.cat([dims, dims.new_tensor([num_columns])]))
    if computes(kernel, kernels.ScaleKernel):
        inner = row_kernel(_on_all_columns(kernel.base_kernel), num_columns, num_outputs, mixing)
        return altered(kernel, base_kernel=inner)
    if computes(kernel, kernels.AdditiveKernel):
        return kernels.AdditiveKernel(
            *(row_kernel(part, num_columns, num_outputs, mixing) for part in kernel.kernels)
        )
    if computes(kernel, kernels.LCMKernel):
        parts = map(_on_all_columns, kernel.covar_module_list)
        return kernels.AdditiveKernel(*(row_kernel(part, num_columns, num_outputs, mixing) for part in parts))
    if computes(kernel, kernels.MultitaskKernel):
        return TaskKernel(_on_all_columns(kernel.data_covar_module), kernel.task_covar_module, mixing)
    return _EntryKernel(kernel, num_outputs, mixing)


def _on_all_columns(kernel: Kernel) -> Kernel:
    """For a kernel whose parent calls its `forward`, and so passes over its `active_dims`."""
    return kernel if kernel.active_dims is None else altered(kernel, active_dims=None)


class TaskKernel(OutputKernel):
    """The product of `base_kernel` and an `IndexKernel`."""

    def __init__(self, base_kernel: Kernel, tasks: kernels.IndexKernel, mixing: Tensor | None = None) -> None:
        super().__init__(base_kernel, **_sizes(tasks.raw_var.shape[-1], mixing))
        self.tasks = tasks
        self.register_buffer("mixing", mixing)

    @property
    def output_covariance(self) -> Tensor:
        covariance = self.tasks.covar_matrix.to_dense()
        if self.mixing is None:
            return covariance
        mixing = self.mixing.to(covariance)
        return mixing @ covariance @ mixing.mT


class _EntryKernel(RowKernel):
    """Picks entries of any kernel with several outputs, such as a function and its derivatives."""

    def __init__(self, base_kernel: Kernel, num_outputs: int, mixing: Tensor | None) -> None:
        super().__init__(base_kernel, **_sizes(num_outputs, mixing))
        self.register_buffer("mixing", mixing)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        batch_shape = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], self.batch_shape)
        (first, left), (second, right) = (self._split(x.expand(*batch_shape, -1, -1)) for x in (x1, x2))
        if diag:
            # These kernels have no diagonal for different inputs, so each pair is a member of a batch.
            pairs = (x.movedim(-2, 0).unsqueeze(-2) for x in (first, second))
            blocks = self.base_kernel(*pairs).to_dense().movedim(0, -3)
            return (left.unsqueeze(-1) * blocks * right.unsqueeze(-2)).sum((-2, -1))
        (first, i), (second, j) = _without_repeats(first), _without_repeats(second)
        matrix, q = self.base_kernel(first, second).to_dense(), left.shape[-1]
        rows = (matrix.unflatten(-2, (-1, q)).index_select(-3, i) * left.unsqueeze(-1)).sum(-2)
        return (rows.unflatten(-1, (-1, q)).index_select(-2, j) * right.unsqueeze(-3)).sum(-1)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs, and each row's weights on the outputs, `(*batch, n, q)`."""
        locations, outputs = split_outputs(x, self.num_outputs)
        weights = one_hot(outputs, self.num_outputs).to(x)
        return locations, weights if self.mixing is None else weights @ self.mixing.to(x)


def _without_repeats(x: Tensor) -> tuple[Tensor, Tensor]:
    """Merge runs of equal rows, unless each needs its own gradient. Also returns where each row went."""
    if x.requires_grad or not x.numel():
        return x, torch.arange(x.shape[-2], device=x.device)
    return x.unique_consecutive(dim=x.dim() - 2, return_inverse=True)


def _sizes(num_outputs: int, mixing: Tensor | None) -> dict[str, Any]:
    if mixing is None:
        return {"num_outputs": num_outputs}
    return {"num_outputs": mixing.shape[-2], "batch_shape": mixing.shape[:-2]}

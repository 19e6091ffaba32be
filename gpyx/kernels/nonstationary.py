"""A variance that changes smoothly over the inputs."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from torch import Tensor
from torch.nn import Parameter

from gpyx.guards.checks import checked_count
from gpyx.kernels.tree import ModulatedKernel

_CLUSTERED_ROWS = 4000


class NonstationaryKernel(ModulatedKernel):
    """s(x) s(x') k(x, x'), where log s blends a learned value at each of a few centres.

    A row weighs the centres by a Gaussian function of its distance from them, so s stays within its values
    beyond the data. How quickly the weights fall off is learned for each column, and may become negligible.
    Both have standard normal priors, on the log scale. The correlations are those of the base kernel.

    Args:
        base_kernel: Its output scale is the typical variance.
        num_centers: They are k-means centres of the training inputs. A ready-made model places them; in
            your own, call `initialize_from_data` before making the optimiser.
    """

    centers: Tensor
    widths: Tensor

    def __init__(self, base_kernel: Kernel, num_centers: int = 32, **kwargs: Any) -> None:
        super().__init__(base_kernel, **kwargs)
        self.log_amplitude = Parameter(torch.zeros(checked_count(num_centers, "num_centers", 1)))
        self.log_sharpness = Parameter(torch.zeros(0))
        self.register_buffer("centers", torch.zeros(num_centers, 0))
        self.register_buffer("widths", torch.zeros(0))
        for name in "log_amplitude", "log_sharpness":
            # The closure that GPyTorch would make from the name cannot be pickled.
            self.register_prior(f"{name}_prior", NormalPrior(0.0, 1.0), partial(_parameter, name))

    def amplitude(self, x: Tensor) -> Tensor:
        if not len(self.widths):
            raise ValueError("NonstationaryKernel has no centres yet. Call its initialize_from_data(x).")
        scales = self.log_sharpness.exp().to(x) / self.widths.to(x)
        rows, centers = ((part.to(x) - self.centers[0].to(x)) * scales for part in (x, self.centers))
        # A row's own squared length drops out of the softmax.
        weights = (rows @ centers.mT - centers.square().sum(-1) / 2).softmax(-1)
        return (weights @ self.log_amplitude.to(x)).exp()

    @torch.no_grad()
    def initialize_from_data(self, x: Tensor, y: Tensor | None = None) -> None:
        """Place the centres among the rows `(n, d)`, as this kernel sees them after any `active_dims`."""
        from sklearn.cluster import KMeans

        # Sorted, so that the order of the rows has no say.
        rows = np.unique(x.detach().reshape(-1, x.shape[-1]).double().cpu().numpy(), axis=0)
        rows = rows[np.random.default_rng(0).permutation(len(rows))[:_CLUSTERED_ROWS]]
        spreads, count = np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1.0), len(self.log_amplitude)
        clusters = KMeans(min(count, len(rows)), n_init=1, random_state=0).fit(rows / spreads)
        radius = np.sqrt(clusters.inertia_ / len(rows)) or 1.0
        like = self.log_amplitude.to(x)
        self.centers = like.new_tensor(np.resize(clusters.cluster_centers_ * spreads, (count, len(spreads))))
        self.widths, self.log_sharpness.data = like.new_tensor(radius * spreads), like.new_zeros(len(spreads))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Their shapes come from the data, which a fresh module may not have seen.
        for name in "centers", "widths", "log_sharpness":
            if prefix + name in state_dict:
                getattr(self, name).data = self.log_amplitude.new_empty(state_dict[prefix + name].shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _parameter(name: str, kernel: Kernel) -> Tensor:
    return kernel.get_parameter(name)

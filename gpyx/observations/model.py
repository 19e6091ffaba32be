"""All that a ready-made model needs to know about its kind of targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.observations.families import Family


@dataclass(frozen=True)
class ObservationModel(ABC):
    """Owns a likelihood's per-row data, starting values and response scale. Subclass it for a new kind.

    Tensors live in the GPyTorch `likelihood`, so that they are cast, moved and saved with the model.

    Attributes:
        classes: The sorted labels, if the targets are positions among them.
        signal_share: How much of the variance that `start` finds goes to the kernel.
    """

    is_gaussian: ClassVar[bool] = False

    likelihood: Any
    classes: np.ndarray | None = None
    signal_share: float = 0.9

    @abstractmethod
    def start(self, x: Tensor, y: Tensor, columns: Tensor, *, overwrite: bool) -> Tensor:
        """Set the likelihood's starting values, and return the latent variance about the trend `columns`."""

    @property
    def family(self) -> Family | None:
        """The distribution of a target given the latent value, where a link lies between their scales."""
        return None

    def family_of_new_rows(self, x: Tensor, **per_row: Any) -> Any:
        """`family`, given `predict`'s arguments."""
        return self.family

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """That of the latent functions: `(classes,)` where each class has one."""
        return ()

    @property
    def exposure(self) -> Tensor | None:
        """The factor on each training row's rate, `(n,)`."""
        return getattr(self.likelihood, "exposure", None)

    @property
    def sample_weight(self) -> Tensor | None:
        """How much each training row counts, `(n,)`."""
        return getattr(self.likelihood, "sample_weight", None)

    @property
    def noise(self) -> Tensor:
        raise AttributeError("Only Gaussian observations have a noise variance.")

    def per_row(self) -> dict[str, Tensor]:
        """The likelihood's attributes that have an entry for each training row."""
        return {} if self.sample_weight is None else {"sample_weight": self.sample_weight}

    def new_rows(self, x: Tensor, noise: Any) -> tuple[Tensor, Tensor]:
        """What to add to the latent means and variances at `x`, each `(t,)`, given `predict`'s arguments."""
        if not isinstance(noise, bool | np.bool_):
            raise TypeError("Non-Gaussian observations have no noise variance, so noise is True or False.")
        return torch.zeros_like(x[:, 0]), torch.zeros_like(x[:, 0])

    def penalty(self, kernel: Kernel, x: Tensor) -> Tensor | float:
        """What a fit subtracts from its objective, in nats a row."""
        return 0.0

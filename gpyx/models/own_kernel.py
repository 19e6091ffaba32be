"""For models that supply a kernel when they are given none, or a scale when theirs has none."""

from math import inf
from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.bridge.record import OWN_KEY, decode
from gpyx.fitting.kernel_choice import named_kernel
from gpyx.kernels.tree import select_active_dims
from gpyx.models.base import ReadyModel


class OwnKernelModel(ReadyModel):
    """Takes on the form of kernel that a checkpoint was saved with, as far as the form was its own doing.

    Attributes:
        first_choice: The name of the default kernel before any fit, or None if a kernel was given.
        max_smoothness: The largest nu that `fit` may choose.
        may_add_term: Whether it may choose a sum of two.
    """

    first_choice: str | None = None
    max_smoothness = inf
    may_add_term = True
    _has_added_scale = False

    def _note_given(self, kernel: Kernel | None) -> None:
        """Call it with the constructor's argument, once the model is built."""
        held = self.covar_module.base_kernel
        self.first_choice = held.choice if kernel is None else None
        self._has_added_scale = kernel is not None and held is not kernel

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        wrapper, held = self.covar_module, self.covar_module.base_kernel
        try:
            wrapper.base_kernel = self._kernel_for(state_dict, f"{prefix}covar_module.")
            super()._load_from_state_dict(state_dict, prefix, *args)
        except ValueError:
            wrapper.base_kernel = held
            raise

    def _kernel_for(self, state_dict: dict[str, Tensor], prefix: str) -> Kernel:
        held = self.covar_module.base_kernel
        if not any(key.startswith(f"{prefix}base_kernel.") for key in state_dict):
            return held
        if self._has_added_scale and f"{prefix}base_kernel.raw_outputscale" not in state_dict:
            # Version 0.1 left a kernel without a scale as it was.
            return held.base_kernel if hasattr(type(held), "outputscale") else held
        if self.first_choice is None or not hasattr(held, "choice"):
            return held
        record = decode(state_dict[prefix + OWN_KEY]) if prefix + OWN_KEY in state_dict else {}
        choice = record.get("base_kernel", {}).get("choice", self.first_choice)
        x = select_active_dims(self.covar_module, *self.train_inputs)
        return held if choice == held.choice else named_kernel(x.shape[-1], choice).to(x).train(self.training)

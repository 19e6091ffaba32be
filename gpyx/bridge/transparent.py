"""Lets a script go on using a kernel's attributes and checkpoints after the kernel has been wrapped."""

from typing import Any, Self

from gpytorch.kernels import Kernel
from torch import Tensor


class _MarksWhenBuilt(type):
    """What a constructor assigns belongs to the wrapper, even if the base kernel has the same name."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kernel = super().__call__(*args, **kwargs)
        kernel._is_built = True
        return kernel


class _Constraints(dict[str, Any]):
    """A model looks up a parameter's constraint in this table, without asking the kernel."""

    of_base: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else self.of_base.get(name, default)


class TransparentKernel(Kernel, metaclass=_MarksWhenBuilt):
    """Reads and writes of names that it lacks go to `base_kernel`, whose bare checkpoints it also loads."""

    _is_built = False

    def __init__(self, base_kernel: Kernel, *, active_dims: Any = None) -> None:
        super().__init__(active_dims=active_dims)
        self.base_kernel = base_kernel
        self._constraints = _Constraints()
        self._constraints.of_base = base_kernel._constraints

    def _passes_on(self, name: str) -> bool:
        tables = vars(self), self._parameters, self._buffers, self._modules
        is_own = name.startswith("__") or hasattr(type(self), name) or any(name in table for table in tables)
        return not is_own and hasattr(self.base_kernel, name)

    def __getattr__(self, name: str) -> Any:
        if self._is_built and self._passes_on(name):
            return getattr(self.base_kernel, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and self._passes_on(name):
            setattr(self.base_kernel, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def lengthscale(self) -> Tensor | None:
        return self.base_kernel.lengthscale

    @lengthscale.setter
    def lengthscale(self, value: Any) -> None:
        self._set_lengthscale(value)

    @property
    def ard_num_dims(self) -> int | None:
        # GPyTorch checks it against the number of columns, among which the base kernel may select.
        return self.base_kernel.ard_num_dims if self.base_kernel.active_dims is None else None

    @ard_num_dims.setter
    def ard_num_dims(self, value: int | None) -> None:
        if self._is_built:
            self.base_kernel.ard_num_dims = value

    def _set_lengthscale(self, value: Any) -> None:
        self.base_kernel.lengthscale = value

    def _owner_of(self, path: Any) -> Any:
        is_passed_on = isinstance(path, str) and self._is_built and self._passes_on(path.partition(".")[0])
        return self.base_kernel if is_passed_on else super()

    def initialize(self, **values: Any) -> Self:
        for path, value in values.items():
            self._owner_of(path).initialize(**{path: value})
        return self

    def register_constraint(self, param_name: str, *args: Any, **kwargs: Any) -> None:
        self._owner_of(param_name).register_constraint(param_name, *args, **kwargs)

    def register_prior(self, name: str, prior: Any, param_or_closure: Any, *args: Any, **kwargs: Any) -> None:
        # A prior of the same name is replaced, and not joined by a second.
        is_of_base = param_or_closure == "lengthscale" or name in self.base_kernel._priors
        owner = self.base_kernel if is_of_base else self._owner_of(param_or_closure)
        owner.register_prior(name, prior, param_or_closure, *args, **kwargs)

    def sample_from_prior(self, prior_name: str) -> None:
        self._owner_of(prior_name).sample_from_prior(prior_name)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        names, inner = list(self.base_kernel.state_dict()), prefix + "base_kernel."
        bare, wrapped = (sum(start + name in state_dict for name in names) for start in (prefix, inner))
        if bare > wrapped:
            moved = {
                inner + name: state_dict.pop(prefix + name) for name in names if prefix + name in state_dict
            }
            # What the bare kernel does not have, such as inducing points, stays as it is.
            for name, value in (*self.named_parameters(), *self.named_buffers()):
                if not name.startswith("base_kernel."):
                    state_dict.setdefault(prefix + name, value.detach())
            state_dict |= moved
            # A ScaleKernel around the bare kernel had a copy of its `active_dims`.
            copied, unexpected_keys = prefix.removesuffix("base_kernel.") + "active_dims", args[3]
            if inner + "active_dims" in moved and copied in unexpected_keys:
                unexpected_keys.remove(copied)
        super()._load_from_state_dict(state_dict, prefix, *args)

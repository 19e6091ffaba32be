"""What a checkpoint's parameters mean, kept in it so that another model can refuse them.

A `state_dict` holds raw parameters only, and those of an RBF kernel fit a Matérn kernel's slots just as well.
A record maps the paths of submodules to their settings. It is stored as JSON in a tensor of bytes.
"""

import json
from hashlib import sha256
from typing import Any, ClassVar

import torch
from gpytorch import Module
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from torch import Tensor

type Record = dict[str, dict[str, Any]]

OWN_KEY, MODEL_KEY = "gpyx_record", "gpyx_model_record"

_COMMON_OPTIONS = "nu", "power", "q", "ard_num_dims", "basis", "family_name"
"""Attributes that define a kernel, a trend or a likelihood without being among its tensors."""


class Recorded(Module):
    """A module whose `state_dict` holds a record of it, and which refuses a checkpoint with another."""

    defining_options: ClassVar[tuple[str, ...]] = ()
    """The attributes under another value of which the same parameters would be another model."""

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + OWN_KEY] = encode(self)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        require_match(state_dict.pop(prefix + OWN_KEY, None), self, prefix)
        state_dict.pop(prefix + MODEL_KEY, None)
        super()._load_from_state_dict(state_dict, prefix, *args)


def describe(root: Any) -> Record:
    """The record of `root`: the settings of each submodule that has any, and perhaps its data."""
    record = {path: _settings(module) for path, module in root.named_modules(remove_duplicate=False)}
    is_tied = any(getattr(module, "is_tied_to_data", False) for module in root.modules())
    if is_tied and getattr(root, "train_targets", None) is not None:
        record["train_inputs"] = {"hash": _digest(*root.train_inputs)}
        record["train_targets"] = {"hash": _digest(root.train_targets)}
    return {path: settings for path, settings in record.items() if settings}


def _settings(module: torch.nn.Module) -> dict[str, Any]:
    settings = {name: getattr(module, name) for name in getattr(module, "defining_options", ())}
    if isinstance(module, Module):
        plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
        settings |= {name: plain[name] for name in _COMMON_OPTIONS if name in plain}
    if isinstance(module, Kernel):
        dims = None if module.active_dims is None else module.active_dims.tolist()
        kind = {
            "kernel": type(module).__name__,
            "ard_num_dims": vars(module).get("ard_num_dims") or 1,
            "active_dims": dims,
        }
        return kind | settings
    if isinstance(module, GaussianLikelihood | FixedNoiseGaussianLikelihood):
        return {"family_name": "gaussian"} | settings
    if isinstance(module, Interval):
        # Its bounds are tensors, and are loaded with the parameters.
        transform = getattr(module._transform, "__name__", type(module._transform).__name__).lower()
        return {"constraint": type(module).__name__, "transform": transform if module.enforced else None}
    return settings


def _digest(*tensors: Tensor) -> str:
    """A hash of the values that is the same on any device, and before and after rounding to float32."""
    values = (tensor.detach().to("cpu", torch.float32).numpy().tobytes() for tensor in tensors)
    return sha256(b"".join(values)).hexdigest()[:16]


def encode(module: torch.nn.Module) -> Tensor:
    return torch.tensor(list(json.dumps(describe(module)).encode()), dtype=torch.uint8, device="cpu")


def decode(saved: Tensor) -> Record:
    # Programs cast all the tensors of a checkpoint to one dtype.
    return json.loads(bytes(saved.to(torch.uint8).tolist()))


def require_match(saved: Tensor | None, module: torch.nn.Module, prefix: str) -> None:
    """Refuse another record than that of `module`, but pass over settings that only one version knows."""
    if saved is None:
        return
    theirs, ours = decode(saved), decode(encode(module))
    for path in theirs | ours:
        there, here = theirs.get(path, {}), ours.get(path, {})
        names = [name for name in there if name in here and there[name] != here[name]]
        if not (there and here):
            names = [name for name in ("kernel", "constraint") if name in there | here]
        if names:
            first, second = (_listed(side, names) for side in (there, here))
            raise ValueError(
                f"The checkpoint is of another model: at {(prefix + path).strip('.') or 'the top'} it has "
                f"{first}, and this model has {second}. Build the model as it was saved. To take the "
                "parameters anyway, first drop the checkpoint's keys that end in '_record'."
            )


def _listed(settings: dict[str, Any], names: list[str]) -> str:
    return ", ".join(f"{name}={settings[name]!r}" for name in names if name in settings) or "nothing"

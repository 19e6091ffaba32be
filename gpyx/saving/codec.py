"""Kernels, priors and other objects as the plain data that `torch.load(weights_only=True)` accepts.

An object is stored as the name of its class and its attributes. Every dictionary in the result has a
`"kind"`. What is shared stays shared, because torch's format keeps the identity of dictionaries and tensors.
"""

import inspect
from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gpyx.data import plain_labels, unmasked
from gpyx.saving.names import known_names

_PLAIN = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_BLANK_MODULE = vars(gpytorch.Module())


class Encoder:
    """Call it on a value.

    Attributes:
        own: The user's classes and functions that were met, under the names that `load` will ask for.
    """

    def __init__(self) -> None:
        self.own: dict[str, Any] = {}
        self._names = {id(value): name for name, value in known_names().items()}
        # The originals are kept, so that no other object takes their `id`.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any, place: str = "") -> Any:
        """`place` is the argument or the attribute that holds the value. It names a nameless function."""
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._seen:
            if isinstance(value, Tensor):
                copy = value.detach().to("cpu", copy=True)
                self._seen[id(value)] = (
                    value,
                    Parameter(copy, value.requires_grad) if isinstance(value, Parameter) else copy,
                )
            else:
                self._seen[id(value)] = value, (node := dict[str, Any]())
                node |= self._describe(value, place)
        return self._seen[id(value)][1]

    def _describe(self, value: Any, place: str) -> dict[str, Any]:
        if type(value) in _SEQUENCES.values():
            return {"kind": type(value).__name__, "items": [self(each, place) for each in value]}
        if isinstance(value, dict):
            return {"kind": "dict", "items": {self(key): self(each, str(key)) for key, each in value.items()}}
        if isinstance(value, range | slice):
            return {"kind": type(value).__name__, "items": [value.start, value.stop, value.step]}
        if isinstance(value, partial):
            return {"kind": "partial", "items": self([value.func, value.args, value.keywords], place)}
        if isinstance(value, type) or inspect.isroutine(value) or isinstance(value, np.ufunc):
            return {"kind": "name", "name": self._name(value, place)}
        if hasattr(value, "__array__"):
            return self._array(value, place)
        if isinstance(value, Enum):
            return {"kind": "member", "class": self(type(value)), "value": self(value.value)}
        if isinstance(value, tuple):
            return {"kind": "fields", "class": self(type(value)), "items": self(list(value), place)}
        if not hasattr(value, "__dict__"):
            raise TypeError(f"{place} holds a {type(value).__name__}, which cannot be saved.")
        state = _module_state(value) if isinstance(value, Module) else value.__getstate__() or {}
        return {"kind": "object", "class": self(type(value)), "state": self(state)}

    def _array(self, value: Any, place: str) -> dict[str, Any]:
        # NumPy would make floats of a pandas column of whole numbers with gaps.
        has_own_dtype = not isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype)
        array = np.asarray(unmasked(value), dtype=object if has_own_dtype else None)
        if array.dtype.kind in "OUST":
            entries = self(plain_labels(array.ravel().tolist()), place)
            return {"kind": "labels", "items": entries, "shape": array.shape}
        data = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
        return {"kind": "array", "bytes": data, "dtype": array.dtype.str, "shape": array.shape}

    def _name(self, value: Any, place: str) -> str:
        if id(value) not in self._names:
            name = value.__name__ if value.__name__.isidentifier() else place
            while name in self.own:
                name += "_"
            self._names[id(value)], self.own[name] = name, value
        return self._names[id(value)]


class Decoder:
    """Undoes `Encoder`, given the user's `own` classes and functions by name."""

    def __init__(self, own: Mapping[str, Any]) -> None:
        self._names, self._seen = known_names() | dict(own), dict[int, Any]()

    def __call__(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if id(node) not in self._seen:
            self._seen[id(node)] = self._build(node)
        return self._seen[id(node)]

    def _build(self, node: dict[str, Any]) -> Any:
        match node["kind"]:
            case "list" | "tuple" | "set" as kind:
                return _SEQUENCES[kind](map(self, node["items"]))
            case "dict":
                return {self(key): self(value) for key, value in node["items"].items()}
            case "range" | "slice" as kind:
                return (range if kind == "range" else slice)(*node["items"])
            case "partial":
                function, args, keywords = self(node["items"])
                return partial(function, *args, **keywords)
            case "name" if node["name"] in self._names:
                return self._names[node["name"]]
            case "labels":
                return np.array(self(node["items"]), dtype=object).reshape(node["shape"])
            case "array":
                return node["bytes"].numpy().view(node["dtype"]).reshape(node["shape"])
            case "member":
                return self._class(node, Enum)(self(node["value"]))
            case "fields":
                return tuple.__new__(self._class(node, tuple), self(node["items"]))
            case "object":
                return self._object(node)
        raise ValueError(f"The file holds {node.get('name', node['kind'])!r}, which this gpyx does not load.")

    def _class(self, node: dict[str, Any], base: type) -> Any:
        if not (isinstance(kind := self(node["class"]), type) and issubclass(kind, base)):
            raise ValueError(f"The file needs a class where it was given {kind!r}.")
        return kind

    def _object(self, node: dict[str, Any]) -> Any:
        self._seen[id(node)] = result = object.__new__(self._class(node, object))
        # The base supplies the hooks, and whatever a later version of it has added.
        for base in gpytorch.kernels.Kernel, gpytorch.Module, Module:
            if isinstance(result, base):
                base.__init__(result)
                break
        vars(result).update(state := self(node["state"]))
        for name, parts in state.get("_priors", {}).copy().items():
            result.register_prior(name, *parts)
        return result


def priors_of(module: gpytorch.Module) -> dict[str, tuple[Any, ...]]:
    """By name, the further arguments with which `register_prior` would register each again."""
    result: dict[str, tuple[Any, ...]] = {}
    for name, (prior, closure, setter) in module._priors.items():
        result[name] = (prior, closure, setter)
        # The libraries' own closures are often local functions, which only read an attribute.
        if getattr(closure, "func", closure).__module__.startswith(("gpytorch.", "gpyx.")):
            raw = [each for each, _ in module.named_parameters(recurse=False)]
            for attribute in name.removesuffix("_prior"), *(each.removeprefix("raw_") for each in raw), *raw:
                value = getattr(module, attribute, None)
                if isinstance(value, Tensor) and torch.equal(value, closure(module)):
                    result[name] = (prior, attribute)
                    break
    return result


def _module_state(module: Module) -> dict[str, Any]:
    """Without hooks, and without the many empty dictionaries of a new module."""
    whole: Any = module.__getstate__()
    state = {name: value for name, value in whole.items() if name not in _BLANK_MODULE}
    state |= {name: whole[name] for name in ("training", "_parameters", "_buffers", "_modules")}
    if isinstance(module, gpytorch.Module):
        state |= {"_constraints": module._constraints, "_priors": priors_of(module)}
        state["_added_loss_terms"] = dict.fromkeys(module._added_loss_terms)
    return {name: value for name, value in state.items() if name not in _BLANK_MODULE or value != {}}

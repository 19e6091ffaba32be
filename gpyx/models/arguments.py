"""The arguments that a ready-made model was built with, which `save` needs to build it again."""

import inspect
from copy import deepcopy
from typing import Any, Self

from torch import Tensor

from gpyx.data import Table


class Arguments(dict[str, Any]):
    """By name. Data are copied, since the caller may change them. Kernels stay the model's own."""

    @classmethod
    def of(cls, constructor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        _, *names = inspect.signature(constructor).parameters
        return cls(
            {name: _copied(value) for name, value in (*zip(names, args, strict=False), *kwargs.items())}
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies of a model share the data, which nothing changes."""
        return type(self)(
            {name: deepcopy(value, memo) if callable(value) else value for name, value in self.items()}
        )


def _copied(value: Any) -> Any:
    if isinstance(value, Table):
        return Table(_copied(value.values), value.schema)
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
        return [_copied(each) for each in value]
    return value if callable(value) else deepcopy(value)

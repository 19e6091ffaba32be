"""A cached result that notices when the tensors or options behind it have changed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpyx.guards.inference_mode import lasting_tensors


class Memo:
    """Compares values, since writes to `.data` leave no other trace. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._kept: tuple[list[Tensor | str], Any] | None = None

    @lasting_tensors()
    def get(self, state: Callable[[], list[Tensor | str]], build: Callable[[], Any]) -> Any:
        """The last result of `build`, or a new one if `state` differs from what that call left."""
        if self._kept is None or not _are_equal(self._kept[0], state()):
            result = build()
            self._kept = (
                [part.detach().clone() if isinstance(part, Tensor) else part for part in state()],
                result,
            )
        return self._kept[1]

    def __getstate__(self) -> dict[str, Any]:
        return {"_kept": None}


def _are_equal(first: list[Tensor | str], second: list[Tensor | str]) -> bool:
    return len(first) == len(second) and all(
        a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
        if isinstance(a, Tensor) and isinstance(b, Tensor)
        else a == b
        for a, b in zip(first, second, strict=True)
    )

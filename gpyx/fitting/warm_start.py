"""The first stage of a ready-made model's recipe: fits to growing subsets of the rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.fitting.kernel_choice import choose_kernel, may_choose
from gpyx.fitting.optimizer import Objective, Optimizer
from gpyx.fitting.parameters import ParameterVector
from gpyx.fitting.restarts import Context, climb_from_best_start, leave_plateaus

SUBSET_SIZES = (1500, 12_000, 100_000)
MANY_PARAMETERS = 8
"""From here on, a Hessian on the first subset saves more steps on the next than it costs."""


def subset_sizes(model: ExactGP) -> list[int]:
    """Those that save time: at most a third of the rows."""
    return [size for size in SUBSET_SIZES if 3 * size <= len(model.train_targets)]


def random_rows(model: ExactGP, size: int) -> Tensor:
    """The same on every call, and nested."""
    y = model.train_targets
    return torch.from_numpy(np.random.default_rng(0).permutation(y.shape[-1])[:size]).to(y.device)


def warm_start(
    optimizer: Optimizer,
    sizes: list[int],
    choose_rows: Callable[[ExactGP, int], Tensor] = random_rows,
    objective: Objective | None = None,
    *,
    choice_rows: int = 0,
    judging: Context | None = None,
) -> None:
    """Move the parameters near the optimum cheaply, on subsets of these ascending sizes, or on all rows.

    Starts compete on the first subset. With `choice_rows`, a default kernel is chosen on that many rows,
    or on the first subset if it is larger; `judging` is as for `Contest`.
    """
    model, num_rows = optimizer.model, optimizer.num_rows
    first, *later = sizes or [num_rows]
    choice_size = min(max(choice_rows, first), num_rows) if choice_rows and may_choose(model) else None

    def on_rows(size: int) -> AbstractContextManager[None]:
        return nullcontext() if size == num_rows else model.on_rows(choose_rows(model, size))

    stages = sorted({first, choice_size or first, *later})
    for size, following in zip(stages, [*stages[1:], num_rows], strict=True):
        with on_rows(size):
            if size == first:
                value = climb_from_best_start(optimizer, objective)
            else:
                value = optimizer.approach(objective)
            if size == choice_size:
                choose_kernel(optimizer, objective, value, judging)
        if following > size:
            with on_rows(following):
                leave_plateaus(optimizer, objective, is_final=False)
            if len(ParameterVector(model).get()) >= MANY_PARAMETERS:
                with on_rows(first):
                    optimizer.measure_curvature(objective, following)

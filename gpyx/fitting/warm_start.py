"""The first stage of a ready-made model's recipe: fits to growing subsets of the rows."""

from collections.abc import Callable

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.fitting.fit import WARM_START_TOLERANCE, Objective, Optimizer
from gpyx.fitting.lbfgs import Curvature
from gpyx.fitting.parameters import ParameterVector

SUBSET_SIZES = (1500, 12_000, 100_000)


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
) -> None:
    """Move the parameters near the optimum cheaply, on subsets of these ascending sizes.

    Parameters that the user or an earlier fit has set compete with those chosen from the data, because
    a lengthscale that is far off sits on a plateau, where no gradient leads away.
    """
    model, vector = optimizer.model, ParameterVector(optimizer.model)
    given = vector.get()
    model.set_starting_values(overwrite=True)
    fresh = vector.get()
    starts = [fresh] if np.allclose(given, fresh, atol=1e-3) else [given, fresh]
    if not sizes and len(starts) == 1:
        return
    outcomes = []
    try:
        with model.on_rows(choose_rows(model, sizes[0] if sizes else len(model.train_targets))):
            for start in starts:
                vector.set(start)
                optimizer.curvature = Curvature()
                value, _ = optimizer.maximize_with_refreshes(objective, tolerance=WARM_START_TOLERANCE)
                outcomes.append((value, vector.get(), optimizer.curvature))
    finally:
        if outcomes:
            _, best, optimizer.curvature = max(outcomes, key=lambda outcome: outcome[0])
            vector.set(best)
    for size in sizes[1:]:
        with model.on_rows(choose_rows(model, size)):
            optimizer.maximize_with_refreshes(objective, tolerance=WARM_START_TOLERANCE)

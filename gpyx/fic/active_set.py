"""Ways to choose inducing points among the training rows."""

import warnings
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpyx.fic.greedy import SEARCHES
from gpyx.guards.checks import (
    MAX_DENSE_ENTRIES,
    checked_count,
    require_choice,
    require_finite,
    require_float64,
    require_small,
)
from gpyx.kernels.tree import metric_coordinates

GREEDY_RULES = tuple(SEARCHES)
RULES = ("random", "kmeans", *GREEDY_RULES)

ROWS_PER_POINT = 20
"""The rules look at a random subset of this many rows for each point, and of at least `MIN_ROWS`."""
MIN_ROWS = 2000

RIPPLE = 1e-6  # relative to the spread of the rows; far above rounding, and far below what matters
KMEANS_ROUNDS = 10


@torch.no_grad()
def select_active_set(
    x: Tensor,
    num_inducing: int = 500,
    method: Any = "kmeans",
    *,
    kernel: Kernel | None = None,
    y: Tensor | None = None,
    noise: Tensor | float | None = None,
    num_candidates: int = 59,
    tolerance: float = 1e-6,
    seed: int = 0,
) -> Tensor:
    """Choose at most `num_inducing` distinct rows of `x`, `(n, d)`, as inducing points, `(u, d)`.

    Args:
        x: The training inputs, or their features if a network comes before the kernel.
        num_inducing: How many points to choose.
        method: Row indices `(u,)` or points `(u, d)`, which are taken as they are, or a rule.
            `"random"`. `"kmeans"`: the row nearest each cluster's centre, in the metric of `kernel` if it
            is given. The greedy rules add the best of a few random candidates at each step: `"sgma"`
            most reduces the trace of K - Q, `"entropy"` most reduces the posterior's entropy, and
            `"likelihood"` most raises the likelihood of the subset of regressors.
        kernel: The base kernel, without batch axes; the greedy rules need it.
        y: The targets less their mean, `(n,)`; `"likelihood"` needs them.
        noise: The noise variance, a number or `(n,)`; `"entropy"` and `"likelihood"` need it.
        num_candidates: For a greedy step. The best of 59 is among the best 5% with probability 0.95.
        tolerance: The greedy rules stop when less than this share of the kernel's variance is unexplained.
        seed: Of the random choices. Global generators are left alone.
    """
    x = torch.as_tensor(x)
    require_float64(x)
    x = x.reshape(-1, 1) if x.dim() < 2 else x
    if x.dim() > 2 or (kernel is not None and kernel.batch_shape):
        raise ValueError("select_active_set takes no batch axes. Call it for each member of the batch.")
    require_finite(x, "x")
    if not isinstance(method, str):
        return _given(x, method)
    require_choice(method, "The active set", RULES)
    checked_count(num_inducing, "num_inducing")
    checked_count(num_candidates, "num_candidates", 1)
    given = {"kernel": kernel, "noise": noise, "y": y}
    needed = list(given)[: GREEDY_RULES.index(method) + 1] if method in GREEDY_RULES else []
    if missing := [name for name in needed if given[name] is None]:
        raise ValueError(f"The rule {method!r} needs {' and '.join(missing)}.")
    size = min(int(num_inducing), len(x))
    require_small((size, size), "The inducing points' covariance", "Use fewer.")

    generator = np.random.default_rng(seed)
    rows, num_distinct = _subset(x, max(ROWS_PER_POINT * size, MIN_ROWS), generator)
    # A greedy rule may find that fewer than all the rows will do.
    if method == "random" or not size or (method == "kmeans" and num_distinct <= size):
        return x[rows[: min(size, num_distinct)]]
    if method == "kmeans":
        return x[rows[_kmeans(x[rows], size, kernel, seed)]]
    assert kernel is not None
    rows = rows[: MAX_DENSE_ENTRIES // size]
    num_distinct = min(num_distinct, len(rows))
    per_row = {name: _per_row(given[name], name, x)[rows] for name in needed[1:]}
    search = SEARCHES[method](kernel, x[rows], num_distinct, min(size, num_distinct), **per_row)
    return x[rows[search.run(num_candidates, tolerance, generator)]]


def _given(x: Tensor, values: Any) -> Tensor:
    given = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    given = given.to(x.device)
    if given.dim() == 1 and not given.is_floating_point():
        if given.dtype == torch.bool and len(given) != len(x):
            raise ValueError(f"The mask of the active set has {len(given)} entries for {len(x)} rows.")
        if given.dtype != torch.bool and ((given < 0) | (given >= len(x))).any():
            raise ValueError(f"The indices of the active set must lie between 0 and {len(x) - 1}.")
        return x[given if given.dtype == torch.bool else given.long()]
    points = given.unsqueeze(-1) if given.dim() == 1 else given
    if points.shape[1:] != x.shape[1:]:
        raise ValueError(
            f"The active set must be a rule, integer indices or points of shape (u, {x.shape[-1]}); "
            f"got shape {tuple(given.shape)}."
        )
    require_finite(points, "the active set")
    return points.to(x, copy=True)


def _per_row(values: Any, name: str, x: Tensor) -> Tensor:
    values = torch.as_tensor(values, dtype=torch.float64, device=x.device).reshape(-1)
    if len(values) != len(x) and (name == "y" or len(values) != 1):
        raise ValueError(f"{name} has {len(values)} values for {len(x)} rows.")
    require_finite(values.unsqueeze(-1), name)
    return values.expand(len(x))


def _subset(x: Tensor, size: int, generator: np.random.Generator) -> tuple[Tensor, int]:
    """Random rows, distinct ones before any repeats, and the number of distinct ones among them."""
    order = generator.permutation(len(x))
    points = x.double().cpu().numpy()
    # Most data have enough distinct rows in a sample, which saves sorting them all.
    for sample in (order[: 2 * size], order):
        first = np.sort(np.unique(points[sample], axis=0, return_index=True)[1])
        if len(first) >= size:
            break
    rows = np.concatenate([sample[first], np.delete(sample, first)])[:size]
    return torch.from_numpy(rows).to(x.device), min(len(first), size)


def _kmeans(x: Tensor, size: int, kernel: Kernel | None, seed: int) -> Tensor:
    """Rows stand in for the centres, since a mean of angles or of category codes may be no valid input."""
    # scikit-learn takes as long to import as GPyTorch does.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import pairwise_distances_argmin

    if kernel is None:
        spread = x.double().std(0)
        coordinates = (x.double() - x.double().mean(0)) / spread.where(spread > 0, 1.0)
    else:
        coordinates = metric_coordinates(kernel, x)
    points = coordinates.cpu().numpy()
    # A fixed perturbation breaks the ties of a grid alike in any units and on any threads.
    points = points + RIPPLE * points.std(0).max() * np.random.default_rng(seed).normal(size=points.shape)
    with warnings.catch_warnings():
        # It warns if the metric sees fewer distinct rows than clusters; fewer points are then enough.
        warnings.simplefilter("ignore", ConvergenceWarning)
        clusters = KMeans(size, init=points[:size], n_init=1, max_iter=KMEANS_ROUNDS).fit(points)
    # A cluster of two rows has its centre halfway between them, so the centres are perturbed too.
    centres = clusters.cluster_centers_ + RIPPLE * (points[:size] - clusters.cluster_centers_[::-1])
    nearest = pairwise_distances_argmin(centres, points)
    return torch.from_numpy(np.unique(nearest)).to(x.device)

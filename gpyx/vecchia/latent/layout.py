"""Graphs over 2 n variables: the latent value of each slot, and then the observation of each slot."""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from gpyx.vecchia.backends.choice import is_worth_compiling
from gpyx.vecchia.backends.pattern import HOST, Pattern
from gpyx.vecchia.backends.torch import latent as torch_latent
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.graph.points import inverse_permutation


@dataclass(frozen=True, eq=False)
class LatentPlan(Plan):
    """A plan whose `pattern` has a row for each latent value, and then (y_i, f_i) for each observation.

    Attributes:
        conditionals: The first n rows, with latent values before observations in each.
        latent: Those rows without the observations: a square pattern, on the host.
        has_observations: Whether the two differ, so that the conditionals depend on the noise.
        has_fill: Whether the posterior precision's factor has entries outside `latent`.
        is_response_first: Whether the conditionals are the posterior itself, so that the other rows are void.
    """

    conditionals: Pattern
    latent: Pattern
    has_observations: bool
    has_fill: bool
    is_response_first: bool = False

    def on(self, device: torch.device) -> LatentPlan:
        if device == self.rows.device:
            return self
        moved = (self.rows.to(device), self.pattern.on(device), self.conditionals.on(device))
        return LatentPlan(*moved, self.latent, self.has_observations, self.has_fill, self.is_response_first)


def compiled_loops() -> Any:
    """These are sequential, so they run on the host under any back end. Numba is imported on first use."""
    return import_module("gpyx.vecchia.backends.numba.latent")


def latent_plan(plan: Plan, variant: str) -> LatentPlan:
    """The `"latent"` or `"sgv"` variant of a plan, made once. Cost: O(n m^2)."""
    if variant not in plan.pattern.cache:
        pattern = plan.pattern.on(HOST)
        arrays = (pattern.indices.numpy(), pattern.lengths.numpy(), pattern.order.numpy())
        backend = compiled_loops() if is_worth_compiling(len(plan.rows)) else torch_latent
        is_latent = torch.from_numpy(backend.choose_latent(*arrays))
        # The rule keeps every neighbour exactly when the sets are nested.
        is_nested = torch.equal(is_latent, pattern.is_entry)
        if variant == "latent" or is_nested:
            result = arrange(plan.rows, pattern, pattern.is_entry, has_fill=not is_nested)
        else:
            result = arrange(plan.rows, pattern, is_latent, has_fill=False)
        plan.pattern.cache[variant] = result
    return plan.pattern.cache[variant]


def response_first_plan(plan: Plan, nearest: Tensor) -> LatentPlan:
    """All observations precede all latent values (Katzfuss and others 2020), so none is conditioned on.

    Args:
        nearest: For each slot, the slots of its nearest rows, earlier or later and itself included.
    """
    pattern = plan.pattern.on(HOST)
    own = torch.arange(len(nearest), device=HOST).unsqueeze(-1)
    rows = Pattern.from_padded(torch.cat([own, nearest.to(HOST)], -1), pattern.order)
    positions = inverse_permutation(pattern.order)
    is_latent = (positions[rows.indices] < positions.unsqueeze(-1)) & rows.is_entry
    is_latent[:, 0] = True
    return replace(arrange(plan.rows, rows, is_latent, has_fill=False), is_response_first=True)


def arrange(rows: Tensor, pattern: Pattern, is_latent: Tensor, *, has_fill: bool) -> LatentPlan:
    """Turn the entries of a host pattern into latent values where `is_latent`, and observations elsewhere."""
    n, is_observed = len(rows), pattern.is_entry & ~is_latent
    has_observations = bool(is_observed.any())
    indices = (pattern.indices + n * is_observed).int()
    if has_observations:
        indices = indices.gather(1, (~is_latent).byte().argsort(dim=1, stable=True))
    indices = torch.nn.functional.pad(indices, (0, max(0, 2 - pattern.width)))
    conditionals = Pattern(indices, pattern.lengths, None, None if has_observations else pattern.groups)

    latent_indices, latent_lengths = indices.where(indices < n, 0), is_latent.sum(1, dtype=torch.int32)
    sequence = pattern.order
    if is_worth_compiling(n):
        arrays = latent_indices.numpy(), latent_lengths.numpy()
        sequence = torch.from_numpy(compiled_loops().local_sequence(*arrays))
    observations = torch.zeros_like(indices)
    observations[:, 0], observations[:, 1] = indices[:, 0] + n, indices[:, 0]
    whole = Pattern(
        torch.cat([indices, observations]),
        torch.cat([pattern.lengths, torch.full_like(pattern.lengths, 2)]),
        torch.stack([pattern.order, pattern.order + n], 1).flatten(),
    )
    latent = Pattern(latent_indices, latent_lengths, sequence)
    return LatentPlan(rows.to(HOST), whole, conditionals, latent, has_observations, has_fill).on(rows.device)

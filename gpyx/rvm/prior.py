"""The prior that makes the weights sparse."""

from math import inf, log, pi
from typing import Any, ClassVar

import torch
from gpytorch.priors import Prior
from torch import Tensor
from torch.distributions import constraints
from torch.nn import Module, Parameter


class ARDPrior(Prior):
    """Independent weights w_i ~ N(0, 1 / alpha_i): automatic relevance determination (Tipping 2001).

    A pruned weight is exactly zero. Pruning changes only the mask `active` and never a shape, so optimisers
    and checkpoints stay valid. The evidence has integrated the weights out, so attach this as a plain
    submodule, not with `register_prior`.

    Attributes:
        log_alpha: The parameter, `(*batch, size)`.
        active: `(*batch, size)`, false where a weight is pruned.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True
    active: Tensor

    def __init__(self, size: int, alpha: float = 1.0, *, batch_shape: tuple[int, ...] = ()) -> None:
        Module.__init__(self)
        Prior.__init__(self, torch.Size(batch_shape), torch.Size([size]), validate_args=False)
        self._transform = None
        self.log_alpha = Parameter(torch.full((*batch_shape, size), log(alpha)))
        self.register_buffer("active", torch.ones_like(self.log_alpha, dtype=torch.bool))

    @property
    def alpha(self) -> Tensor:
        """The precisions, infinite where pruned. Assigning to it also sets the mask."""
        return self.log_alpha.exp().masked_fill(~self.active, inf)

    @alpha.setter
    def alpha(self, value: Tensor | float) -> None:
        value = torch.as_tensor(value, dtype=torch.float64, device=self.active.device).expand_as(self.active)
        if not (value > 0).all():
            raise ValueError("alpha holds precisions: positive numbers, or infinity for a pruned weight.")
        with torch.no_grad():
            self.active.copy_(value.isfinite())
            self.log_alpha.copy_(value.log().where(self.active, self.log_alpha))

    @property
    def index(self) -> Tensor:
        """The weights that are active, in any model of the batch, `(r,)`."""
        return self.active.reshape(-1, self.active.shape[-1]).any(0).nonzero()[:, 0]

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.log_alpha)

    @property
    def stddev(self) -> Tensor:
        """In float64, whose range holds the weights of data in any units."""
        return (self.log_alpha.double() / -2).exp().masked_fill(~self.active, 0.0)

    @property
    def variance(self) -> Tensor:
        return self.stddev.square()

    def keep(self, index: Tensor, alpha: Tensor) -> None:
        """Give the weights `index` these precisions, and prune all the others."""
        self.alpha = alpha.new_full(self.event_shape, inf).index_copy_(0, index, alpha)

    def log_prob(self, x: Tensor) -> Tensor:
        """The log density of the active ones among the weights `x`, `(..., size)`."""
        terms = (self.log_alpha - log(2 * pi) - self.log_alpha.exp() * x.square()) / 2
        return terms.where(self.active, 0.0).sum(-1)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        standard = self.log_alpha.new_empty(self._extended_shape(sample_shape)).normal_()
        return standard * self.stddev.to(standard)

    def __repr__(self) -> str:
        return f"ARDPrior({len(self.index)} of {self.event_shape[0]} active)"

"""The kernel of a ready-made model that was given none, and how `fit` chooses it from the data.

It is a sum of one or two terms. From a plain Matérn kernel, each change is tried in turn and kept if the
likelihood gains more than the Bayesian information criterion charges for its parameters.
"""

from functools import partial
from math import inf, log
from typing import NamedTuple

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import AdditiveKernel, Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.fitting.optimizer import Objective, Optimizer
from gpyx.fitting.restarts import Contest, Context
from gpyx.kernels.anisotropic import AnisotropicKernel
from gpyx.kernels.tree import OutputKernel

NAMES = {0.5: "Matérn 1/2", 1.5: "Matérn 3/2", 2.5: "Matérn 5/2", inf: "RBF"}
"""By smoothness, ascending."""
ROTATED_DIMS = (2, 3)
SMOOTHNESS_PRICE = 1.0
"""In nats. Rough climbs to equally good kernels differ by less."""
ROWS_PER_PARAMETER = 100
"""With fewer for each parameter that it adds, a change is not tried."""
SECOND_SCALES = ((4.0, 1.0), (1 / 4, 0.05))
"""Starts of a second term: the factors on the first one's lengthscales and on its variance."""


class Part(NamedTuple):
    """The form of one term."""

    nu: float
    is_rotated: bool = False

    @property
    def name(self) -> str:
        return "rotated " * self.is_rotated + NAMES[self.nu]


_PARTS = {part.name: part for nu in NAMES for part in (Part(nu), Part(nu, is_rotated=True))}


def named_kernel(num_dims: int, choice: str) -> Kernel:
    """The kernel of this name, such as "rotated Matérn 1/2 + RBF". It holds the name as `choice`."""
    if not set(names := choice.split(" + ")) <= set(_PARTS):
        raise ValueError(f"This version of gpyx knows no default kernel {choice!r}. Upgrade it.")
    terms = [_term(num_dims, _PARTS[name]) for name in names]
    kernel = terms[0] if len(terms) == 1 else AdditiveKernel(*terms)
    # This puts the name into the record of a checkpoint.
    kernel.choice, kernel.defining_options = choice, ("choice",)
    return kernel


def _term(num_dims: int, part: Part) -> ScaleKernel:
    """Its raw parameters are logarithms, which suit any units."""
    positive = partial(Positive, torch.exp, torch.log)
    kind = RBFKernel if part.nu == inf else partial(MaternKernel, part.nu)
    base = kind(ard_num_dims=None if part.is_rotated else num_dims, lengthscale_constraint=positive())
    base = AnisotropicKernel(base, num_dims) if part.is_rotated else base
    return ScaleKernel(base, outputscale_constraint=positive())


def with_scale(kernel: Kernel | None) -> Kernel | None:
    """A kernel with no scale has the variance 1, whatever the units of the targets, so it gets one."""
    if not isinstance(kernel, Kernel) or any(
        isinstance(part, ScaleKernel | OutputKernel) for part in kernel.modules()
    ):
        return kernel
    return ScaleKernel(kernel)


class _Values(NamedTuple):
    """A term with its parameters, in a shape that every form shares."""

    part: Part
    variance: Tensor
    lengthscales: Tensor  # (d,)
    shear: Tensor | None

    @classmethod
    def of(cls, name: str, term: ScaleKernel) -> _Values:
        part, base = _PARTS[name], term.base_kernel
        if not part.is_rotated:
            return cls(part, term.outputscale, base.lengthscale[0], None)
        stretch = torch.nn.functional.pad(base.stretch, (1, 0), value=1.0)
        return cls(part, term.outputscale, base.base_kernel.lengthscale[0] / stretch, base.shear)

    def write(self, term: ScaleKernel) -> None:
        term.outputscale, base = self.variance, term.base_kernel
        if not self.part.is_rotated:
            base.lengthscale = self.lengthscales
            return
        base.base_kernel.lengthscale = self.lengthscales[0]
        base.stretch = self.lengthscales[0] / self.lengthscales[1:]
        if self.shear is not None:
            base.shear.copy_(self.shear)


def _terms(kernel: Kernel) -> list[ScaleKernel]:
    return list(kernel.kernels) if isinstance(kernel, AdditiveKernel) else [kernel]


def may_choose(model: ExactGP) -> bool:
    """Whether the model holds a default kernel, with nothing frozen and no prior that a change would lose."""
    kernel = model.covar_module.base_kernel
    is_default = getattr(model, "first_choice", None) is not None and hasattr(kernel, "choice")
    return (
        is_default
        and all(raw.requires_grad for raw in kernel.parameters())
        and not any(kernel.named_priors())
    )


def choose_kernel(
    optimizer: Optimizer, objective: Objective | None, value: float, judging: Context | None
) -> None:
    """Improve the form of a default kernel, whose parameters are near an optimum with this `value`."""
    with Contest(optimizer, objective, value, judging) as contest:
        choice = _Choice(optimizer, contest)
        choice.try_smoothness()
        choice.try_rotation()
        if choice.try_second_scale():
            choice.try_smoothness()


class _Choice:
    def __init__(self, optimizer: Optimizer, contest: Contest) -> None:
        self._optimizer, self._contest, self._wrapper = optimizer, contest, optimizer.model.covar_module

    def try_smoothness(self) -> None:
        """For each term, go on to smoother kernels while that gains, or else to rougher ones."""
        for number in range(len(self._best())):
            if not self._walk(number, 1):
                self._walk(number, -1)

    def _walk(self, number: int, direction: int) -> bool:
        order, terms = [nu for nu in NAMES if nu <= self._optimizer.model.max_smoothness], self._best()
        place = order.index(terms[number].part.nu) + direction
        if place not in range(len(order)):
            return False
        terms[number] = terms[number]._replace(part=terms[number].part._replace(nu=order[place]))
        move, curvature = partial(self._install, terms), self._optimizer.curvature
        if has_gained := self._contest.climb(move, price=SMOOTHNESS_PRICE, curvature=curvature):
            self._walk(number, direction)
        return has_gained

    def try_rotation(self) -> None:
        terms = self._best()
        if (d := len(terms[0].lengthscales)) in ROTATED_DIMS and not terms[0].part.is_rotated:
            rotated = [term._replace(part=term.part._replace(is_rotated=True)) for term in terms]
            self._try_larger([rotated], len(terms) * d * (d - 1) // 2)

    def try_second_scale(self) -> bool:
        first, *others = self._best()
        if others or not self._optimizer.model.may_add_term:
            return False
        part = first.part._replace(nu=1.5)
        seconds = (
            _Values(part, share * first.variance, factor * first.lengthscales, first.shear)
            for factor, share in SECOND_SCALES
        )
        count = sum(raw.numel() for raw in self._wrapper.base_kernel.parameters())
        return self._try_larger([[first, second] for second in seconds], count)

    def _try_larger(self, starts: list[list[_Values]], num_added: int) -> bool:
        """Climb from each start in turn, until one pays for the parameters that it adds."""
        num_rows = self._optimizer.num_rows
        climb = partial(self._contest.climb, price=num_added * log(num_rows) / 2)
        has_rows = num_rows >= ROWS_PER_PARAMETER * num_added
        return has_rows and any(climb(partial(self._install, terms)) for terms in starts)

    def _best(self) -> list[_Values]:
        self._contest.restore()
        kernel = self._wrapper.base_kernel
        return [_Values.of(*pair) for pair in zip(kernel.choice.split(" + "), _terms(kernel), strict=True)]

    @torch.no_grad()
    def _install(self, terms: list[_Values]) -> None:
        like = terms[0].lengthscales
        kernel = named_kernel(len(like), " + ".join(term.part.name for term in terms)).to(like)
        for values, term in zip(terms, _terms(kernel), strict=True):
            values.write(term)
        self._wrapper.base_kernel = kernel

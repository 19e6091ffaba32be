"""Prediction from a posterior of the latent values at the training points."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpyx.guards.adjoints import first_order
from gpyx.guards.checks import require_small
from gpyx.linalg.members import compact
from gpyx.linalg.operator import NoisyLinearOperator
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch.sparse import to_scipy
from gpyx.vecchia.factor import sparse
from gpyx.vecchia.graph.points import inverse_permutation
from gpyx.vecchia.latent.layout import LatentPlan
from gpyx.vecchia.latent.precision import Factor
from gpyx.vecchia.latent.system import LatentSystem
from gpyx.vecchia.predict.exact import DenseCovariance
from gpyx.vecchia.predict.posterior import ResponsePosterior
from gpyx.vecchia.predict.regression import Regression, TestSets

_MAX_CHUNK_ENTRIES = 2**22


class LatentPosterior(ResponsePosterior):
    """A `Posterior` that conditions test points on the training points' latent values, and not on the data.

    Args:
        systems: One for each member of the batch.
        *arguments: As for `ResponsePosterior`.
    """

    def __init__(self, systems: list[LatentSystem], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._systems = systems

        def smooth(number: int, copies: Tensor) -> list[Tensor]:
            system, y = systems[number], copies.double().transpose(0, 1)
            means = system.means(y[system.plan.rows].flatten(1))[system.plan.slots]
            return [means.view(y.shape).transpose(0, 1)]

        (self._means,) = self._members.map(smooth, self._columns)

    def _approximate(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        t = x.shape[-2]
        is_batch = bool(torch.broadcast_shapes(self._members.shape, x.shape[:-2], self._means.shape[:-2]))
        covariances = []

        def predict_member(number: int, sets: Tensor, columns: Tensor) -> list[Tensor]:
            regression = self._regressors[number].regress(sets, on_latent=True)
            means = regression.means(compact(columns, 2)).to(x.dtype)
            covariances.append(LatentCovariance.of(regression, self._systems[number], x.dtype))
            if not is_batch:
                return [means]
            if t == 1:
                return [means, covariances[-1].diagonal().view(-1, 1, 1)]
            require_small((len(sets), t, t), "A batch of joint covariances", "Predict one member at a time.")
            blocks = [
                covariances[-1].columns(rows)[rows]
                for rows in torch.arange(len(sets) * t, device=x.device).split(t)
            ]
            return [means, torch.stack(blocks)]

        means, *dense = self._members.map(predict_member, x, self._means)
        return means, DenseCovariance(*dense) if is_batch else covariances[0]


class _Link(NamedTuple):
    """Test slots, and the training slots that they are conditioned on."""

    slots: Tensor
    pattern: Pattern


@dataclass(frozen=True, eq=False)
class _Structure:
    sets: TestSets
    links: list[_Link]
    plan: LatentPlan
    factor: Factor


class LatentCovariance(LinearOperator):
    """The covariance of g, where W g + B f is standard normal and f follows a `LatentSystem`'s posterior.

    Args:
        like: An empty tensor with the dtype to report; the algebra is in float64.
        weights: Of W.
        system_weights: Of the system.
        *link_weights: Of B, in one or two sets of rows.
    """

    def __init__(
        self,
        like: Tensor,
        weights: Tensor,
        system_weights: Tensor,
        *link_weights: Tensor,
        structure: _Structure,
    ) -> None:
        super().__init__(like, weights, system_weights, *link_weights, structure=structure)
        self._structure, self._pattern, self._weights = structure, structure.sets.pattern, weights
        self._system = LatentSystem(structure.plan, system_weights, structure.factor)
        self._links = list(zip(structure.links, link_weights, strict=True))

    @classmethod
    def of(cls, regression: Regression, system: LatentSystem, dtype: torch.dtype) -> Self:
        links = [
            _Link(link.slots, Pattern.from_padded(system.plan.slots[link.rows])) for link in regression.links
        ]
        structure = _Structure(regression.sets, links, system.plan, system.factor)
        tensors = (regression.weights, system.weights, *(link.weights for link in regression.links))
        return cls(system.weights.new_empty(0, 0, dtype=dtype), *tensors, structure=structure)

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        return super().matmul(other) if isinstance(other, LinearOperator) else self._matmul(other)

    def columns(self, numbers: Tensor) -> Tensor:
        """Some columns of the matrix."""
        units = torch.arange(self.shape[-1], device=self.device).unsqueeze(-1) == numbers
        return self._matmul(units.to(self.dtype))

    def to_dense(self) -> Tensor:
        require_small(self.shape, "A dense covariance", "Use its matmul, diagonal or samples.")
        return torch.cat(
            [self.columns(part) for part in self._chunks(torch.arange(self.shape[-1], device=self.device))], 1
        )

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        f = self._system.deviations(self._weights.new_empty(2 * self._system.n, num_samples).normal_())
        return self._propagate(f.new_empty(self.shape[-1], num_samples).normal_(), f).T.contiguous()

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        return (
            NoisyLinearOperator(self, other)
            if isinstance(other, DiagLinearOperator)
            else super().__add__(other)
        )

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() != 2:
            matrix = rhs.unsqueeze(-1) if rhs.dim() == 1 else rhs.movedim(-2, 0)
            product = self._matmul(matrix.flatten(1))
            return product.squeeze(-1) if rhs.dim() == 1 else product.view(matrix.shape).movedim(0, -2)
        innovations = sparse.solve_transposed(
            self._pattern, self._weights, rhs.double()[self._structure.sets.flat_rows]
        )
        pulls = [
            sparse.multiply_transposed(link.pattern, weights, innovations[link.slots], self._system.n)
            for link, weights in self._links
        ]
        return self._propagate(innovations, self._system.covariance_product(sum(pulls[1:], pulls[0])))

    def _propagate(self, innovations: Tensor, f: Tensor) -> Tensor:
        for link, weights in self._links:
            innovations = innovations.index_add(0, link.slots, sparse.multiply(link.pattern, weights, f))
        return sparse.solve(self._pattern, self._weights, innovations)[self._slots].to(self.dtype)

    def _diagonal(self) -> Tensor:
        return _Diagonal.apply(self._structure, *self._args)

    def _variances(self) -> Tensor:
        """The posterior's factor and the test rows make one triangular factor, whose variances are exact."""
        (triangle, sequence), n, t = self._structure.factor.triangle(), self._system.n, self.shape[-1]
        cross = scipy.sparse.csr_array((t, n))
        for link, weights in self._links:
            slots = link.slots.cpu().numpy()
            place = scipy.sparse.csr_array(
                (np.ones(len(slots)), (slots, np.arange(len(slots)))), shape=(t, len(slots))
            )
            cross = cross + place @ to_scipy(link.pattern, weights, n)
        pattern = self._pattern
        joint = scipy.sparse.block_array(
            [[triangle, None], [cross, to_scipy(pattern, self._weights, t)]], format="csr"
        )
        variances = sparse.triangle_variances(
            joint, np.concatenate([sequence, n + pattern.order.cpu().numpy()]), n
        )
        return variances.to(self.device, self.dtype)[self._slots]

    @property
    def _slots(self) -> Tensor:
        return inverse_permutation(self._structure.sets.flat_rows)

    def _chunks(self, numbers: Tensor) -> tuple[Tensor, ...]:
        return numbers.split(max(1, _MAX_CHUNK_ENTRIES // (self._system.n + self.shape[-1])))

    def _size(self) -> torch.Size:
        return torch.Size((len(self._weights),) * 2)

    def _transpose_nonbatch(self) -> Self:
        return self


class _Diagonal(torch.autograd.Function):
    """The value is near-linear in cost. The gradient takes a solve for each entry that has a cotangent."""

    @staticmethod
    def forward(ctx: Any, structure: _Structure, *tensors: Tensor) -> Tensor:
        ctx.structure = structure
        ctx.save_for_backward(*tensors)
        return LatentCovariance(*tensors, structure=structure)._variances()

    @staticmethod
    @first_order
    def backward(ctx: Any, by_diagonal: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [
            t.detach().requires_grad_(needed)
            for t, needed in zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        ]
        with torch.enable_grad():
            for numbers in LatentCovariance(*leaves, structure=ctx.structure)._chunks(
                by_diagonal.nonzero()[:, 0]
            ):
                columns = LatentCovariance(*leaves, structure=ctx.structure).columns(numbers)
                columns[numbers].diagonal().backward(by_diagonal[numbers])
        return None, *(leaf.grad for leaf in leaves)

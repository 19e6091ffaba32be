"""Prediction from a posterior of the latent values at the training rows, as in the NNGP."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy
import torch
from linear_operator import LinearOperator
from torch import Tensor
from torch.nn.functional import pad

from gpyx.guards.adjoints import Adjoint
from gpyx.guards.checks import require_small
from gpyx.linalg.low_rank import TINY
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch.sparse import to_scipy
from gpyx.vecchia.factor import sparse
from gpyx.vecchia.factor.operator import one_by_one, side_by_side
from gpyx.vecchia.latent.layout import LatentPlan
from gpyx.vecchia.latent.precision import Factor
from gpyx.vecchia.latent.system import LatentSystem
from gpyx.vecchia.predict.posterior import Marginals, MemberPosterior
from gpyx.vecchia.predict.regression import Local, Regressor

_MAX_CHUNK_ENTRIES = 2**22


class LatentPosterior(MemberPosterior):
    """New rows are regressed on latent values, whose own uncertainty takes the place of the knots'.

    Args:
        regressor: On the training rows without their noise.
    """

    def __init__(self, regressor: Regressor, system: LatentSystem, targets: Tensor) -> None:
        means = system.means(side_by_side(targets)[system.plan.rows])[system.plan.slots]
        super().__init__(regressor, one_by_one(means, targets), targets[:, :0], targets.new_empty(0, 0))
        self._system = system

    def marginals(self, x: Tensor, sets: Tensor, *, with_root: bool) -> Marginals:
        # One chunk of all the rows, since each call for variances first lays out the whole posterior.
        local, places = self._regress(x)
        return Marginals(*(part[places] for part in self._on_chunk(local, sets[places.argsort()], False)))

    def shared_covariance(self, x: Tensor, found: Marginals) -> LatentCovariance:
        local, places = self._regress(x)
        # Where the variance was held to the prior's, both of its parts were shrunk alike.
        shrinkage = found.local_variances / (self.regressor.problem.scale * local.variances[places])
        rows = Pattern(local.rows.indices[places], local.rows.lengths[places])
        return self._covariance(rows, local.coefficients[places] * shrinkage.sqrt().unsqueeze(-1))

    def dense(self, sets: Tensor, found: Marginals) -> Tensor:
        shared = self.shared_covariance(sets.flatten(0, 1), found)
        numbers = torch.arange(len(found.means), device=sets.device).split(sets.shape[1])
        return super().dense(sets, found) + torch.stack([shared.columns(rows)[rows] for rows in numbers])

    def _regress(self, x: Tensor) -> tuple[Local, Tensor]:
        """All chunks as one, and the place in it of each row."""
        chunks = self.regressor.chunks(x)
        rows, *others = zip(*(self.regressor.regress(x[chunk]) for chunk in chunks), strict=True)
        width = max(part.width for part in rows)

        def joined(parts: Any) -> Tensor:
            return torch.cat([pad(part, (0, width - part.shape[1])) for part in parts])

        pattern = Pattern(joined(part.indices for part in rows), torch.cat([part.lengths for part in rows]))
        return Local(pattern, joined(others[0]), *map(torch.cat, others[1:])), torch.cat(chunks).argsort()

    def _shared_variances(self, local: Local, root: Tensor) -> Tensor:
        return self._covariance(local.rows, local.coefficients).diagonal()

    def _covariance(self, rows: Pattern, coefficients: Tensor) -> LatentCovariance:
        plan = self._system.plan
        structure = _Structure(
            Pattern(plan.slots[rows.indices].int(), rows.lengths), plan, self._system.factor
        )
        return LatentCovariance(coefficients.contiguous(), self._system.weights, structure=structure)


@dataclass(frozen=True, eq=False)
class _Structure:
    pattern: Pattern
    plan: LatentPlan
    factor: Factor


class LatentCovariance(LinearOperator):
    """The float64 covariance of A f, where A is sparse and f follows a `LatentSystem`'s posterior."""

    def __init__(self, coefficients: Tensor, system_weights: Tensor, *, structure: _Structure) -> None:
        super().__init__(coefficients, system_weights, structure=structure)
        self._structure, self._link = structure, (structure.pattern, coefficients)
        self._system = LatentSystem(structure.plan, system_weights, structure.factor)

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        return super().matmul(other) if isinstance(other, LinearOperator) else self._matmul(other)

    def columns(self, numbers: Tensor) -> Tensor:
        """Some columns of the matrix."""
        units = torch.arange(self.shape[-1], device=self.device).unsqueeze(-1) == numbers
        return torch.cat([self._matmul(part.to(self.dtype)) for part in units.split(self._chunk_size, 1)], 1)

    def to_dense(self) -> Tensor:
        require_small(self.shape, "A dense covariance", "Use its matmul, diagonal or samples.")
        return self.columns(torch.arange(self.shape[-1], device=self.device))

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        f = self._system.deviations(self._system.weights.new_empty(2 * self._system.n, num_samples).normal_())
        return sparse.multiply(*self._link, f).T.to(self.dtype).contiguous()

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() != 2:
            matrix = rhs.unsqueeze(-1) if rhs.dim() == 1 else rhs.movedim(-2, 0)
            product = self._matmul(matrix.flatten(1))
            return product.squeeze(-1) if rhs.dim() == 1 else product.view(matrix.shape).movedim(0, -2)
        pulls = sparse.multiply_transposed(*self._link, rhs.double(), self._system.n)
        return sparse.multiply(*self._link, self._system.covariance_product(pulls)).to(rhs.dtype)

    def _diagonal(self) -> Tensor:
        return _Diagonal.apply(self._structure, *self._args)

    def _variances(self) -> Tensor:
        """The posterior's factor and the new rows make one triangular factor, whose variances are exact."""
        (triangle, sequence), n, t = self._structure.factor.triangle(), self._system.n, self.shape[-1]
        rows = [to_scipy(*self._link, n) / TINY, scipy.sparse.eye_array(t) / TINY]
        joint = scipy.sparse.block_array([[triangle, None], rows], format="csr")
        return sparse.triangle_variances(joint, np.concatenate([sequence, n + np.arange(t)]), n).to(
            self._link[1]
        )

    @property
    def _chunk_size(self) -> int:
        return max(1, _MAX_CHUNK_ENTRIES // (self._system.n + self.shape[-1]))

    def _size(self) -> torch.Size:
        return torch.Size((len(self._link[1]),) * 2)

    def _transpose_nonbatch(self) -> Self:
        return self


class _Diagonal(Adjoint):
    """The value is near-linear in cost. The gradient takes a solve for each entry that has a cotangent."""

    @staticmethod
    def forward(ctx: Any, structure: _Structure, *tensors: Tensor) -> Tensor:
        ctx.structure = structure
        ctx.save_for_backward(*tensors)
        return LatentCovariance(*tensors, structure=structure)._variances()

    @staticmethod
    def backward(ctx: Any, by_diagonal: Tensor) -> tuple[Tensor | None, ...]:
        needs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        leaves = [tensor.detach().requires_grad_(is_needed) for tensor, is_needed in needs]
        with torch.enable_grad():
            covariance = LatentCovariance(*leaves, structure=ctx.structure)
            for numbers in by_diagonal.nonzero()[:, 0].split(covariance._chunk_size):
                covariance.columns(numbers)[numbers].diagonal().backward(by_diagonal[numbers])
        return None, *(leaf.grad for leaf in leaves)

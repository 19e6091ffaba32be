"""The posterior of a batch of models, from that of each member."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import PsdSumLinearOperator
from torch import Tensor

from gpyx.linalg.joint import DenseCovariance, LazyCovariance
from gpyx.linalg.members import Members, compact
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor.sparse import multiply
from gpyx.vecchia.predict import joint
from gpyx.vecchia.predict.regression import Local, Regressor


class Marginals(NamedTuple):
    """At t rows, in float64. The covariance is that of the local errors plus `root @ root.T`."""

    means: Tensor  # (t, k)
    variances: Tensor
    local_variances: Tensor
    root: Tensor  # (t, u); or (t, 0), if it was not asked for


class MemberPosterior:
    """One member, given c sets of k targets.

    Args:
        values: `(c, n, k)`, float64: what the regressor's neighbours hold.
        mean: `(c, u, k)`: of the knots' weights.
        root: `(u, any)`: a square root of their covariance.
    """

    def __init__(self, regressor: Regressor, values: Tensor, mean: Tensor, root: Tensor) -> None:
        self.regressor, self._values, self._mean, self._root = regressor, values, mean, root

    def marginals(self, x: Tensor, sets: Tensor, *, with_root: bool) -> Marginals:
        """At `(t, d)`, where `sets`, `(t,)`, says which set of targets each row is predicted from."""
        chunks = self.regressor.chunks(x)
        parts = [self._on_chunk(self.regressor.regress(x[rows]), sets[rows], with_root) for rows in chunks]
        places = torch.cat(chunks).argsort()
        return Marginals(*(torch.cat(each)[places] for each in zip(*parts, strict=True)))

    def dense(self, sets: Tensor, found: Marginals) -> Tensor:
        """The covariances, `(c, t, t)`, within each of the sets of rows `(c, t, d)`."""
        variances, root = (part.unflatten(0, sets.shape[:2]) for part in found[2:])
        return joint.dense_covariance(self.regressor, sets, variances) + root @ root.mT

    def shared_covariance(self, x: Tensor, found: Marginals) -> LinearOperator | None:
        """Any part of the covariance at `(t, d)` that is neither local nor in the root."""
        return None

    def _shared_variances(self, local: Local, root: Tensor) -> Tensor:
        return root.square().sum(1)

    def _on_chunk(self, local: Local, sets: Tensor, with_root: bool) -> Marginals:
        scale, n = self.regressor.problem.scale.double(), self._values.shape[1]
        rows = Pattern(local.rows.indices + n * sets.int().unsqueeze(-1), local.rows.lengths)
        features = local.features * scale.sqrt()
        means = (
            features @ self._mean[0]
            if len(self._mean) == 1
            else (features.unsqueeze(1) @ self._mean[sets])[:, 0]
        )
        if rows.width:
            means = means + multiply(rows, local.coefficients, self._values.flatten(0, 1))
        root = features @ self._root
        variances = scale * local.variances + self._shared_variances(local, root)
        # The approximation's own prior can be a little wider than the kernel's.
        shrinkage = (scale * local.prior_variances / variances).clamp(1e-300, 1)
        root = root * shrinkage.sqrt().unsqueeze(-1) if with_root else root.new_empty(len(root), 0)
        return Marginals(means, shrinkage * variances, shrinkage * scale * local.variances, root)


class VecchiaPosterior:
    """A `Posterior`.

    Args:
        makers: For each member, from its distinct sets of targets, `(c, n, k)`, to its posterior.
    """

    def __init__(
        self, members: Members, columns: Tensor, makers: Sequence[Callable[[Tensor], MemberPosterior]]
    ) -> None:
        self._members, self._num_columns = members, columns.shape[-1]
        self._has_graph = torch.is_grad_enabled()
        self.parts = list[MemberPosterior]()

        def number_sets(member: int, copies: Tensor) -> list[Tensor]:
            self.parts.append(makers[member](copies.double()))
            return [torch.arange(len(copies), device=copies.device).view(-1, 1, 1)]

        self._shape = torch.broadcast_shapes(members.shape, columns.shape[:-2])
        self._sets = members.map(number_sets, compact(columns, 2))[0].expand(*self._shape, 1, 1)

    def predict(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        shape, t = torch.broadcast_shapes(self._shape, x.shape[:-2]), x.shape[-2]
        if not shape.numel() * t:
            return x.new_empty(*shape, t, self._num_columns), DenseCovariance(x.new_empty(*shape, t, t))
        # A graph must be recorded now. Otherwise most callers want only the variances, so the rest can wait.
        is_eager, rows = torch.is_grad_enabled() and (x.requires_grad or self._has_graph), x.clone()
        found: dict[int, Marginals] = {}

        def marginals(member: int, sets: Tensor, numbers: Tensor) -> list[Tensor]:
            keeps_root = is_eager or t <= joint.MAX_DENSE_ROWS and t > 1
            found[member] = own = self._marginals(member, sets, numbers, keeps_root)
            return [part.to(x.dtype).view(len(sets), t, -1) for part in own[:2]]

        means, variances = self._members.map(marginals, rows, self._sets)
        if t == 1:
            return means, DenseCovariance(variances)
        whole = partial(self._joint, rows, found, is_eager)
        return means, whole() if is_eager else LazyCovariance.of(variances[..., 0], whole)

    def _marginals(self, member: int, sets: Tensor, numbers: Tensor, with_root: bool) -> Marginals:
        x, numbers = sets.flatten(0, 1), numbers.expand(-1, sets.shape[1], -1).flatten()
        if len(sets) == 1 or sets.shape[1] == 1 or x.requires_grad:
            return self.parts[member].marginals(x, numbers, with_root=with_root)
        # Sets often repeat a baseline.
        keys, sources = torch.column_stack([x.double(), numbers]).unique(dim=0, return_inverse=True)
        found = self.parts[member].marginals(keys[:, :-1].to(x), keys[:, -1].long(), with_root=with_root)
        return Marginals(*(part[sources] for part in found))

    def _joint(self, x: Tensor, found: dict[int, Marginals], has_roots: bool) -> LinearOperator:
        t, packings = x.shape[-2], []

        def dense(member: int, sets: Tensor, numbers: Tensor) -> list[Tensor]:
            return [self.parts[member].dense(sets, found[member]).to(x.dtype)]

        if t <= joint.MAX_DENSE_ROWS:
            return DenseCovariance(*self._members.map(dense, x, self._sets))
        arrays = []

        def sparse(member: int, sets: Tensor, numbers: Tensor) -> list[Tensor]:
            own = found[member] if has_roots else self._marginals(member, sets, numbers, True)
            for parts in zip(sets, own.local_variances.split(t), own.root.split(t), strict=True):
                packing, array = joint.sparse_covariance(self.parts[member].regressor, *parts)
                packings.append(packing)
                arrays.append(array)
            return [torch.arange(len(arrays) - len(sets), len(arrays), device=x.device).view(-1, 1, 1)]

        (places,) = self._members.map(sparse, x, self._sets)
        listed = places.flatten().tolist()
        chosen = [packings[k] for k in listed], [arrays[k] for k in listed]
        result = joint.PosteriorOperator.from_members(Members(places.shape[:-2]), *chosen, x.dtype)
        if (shared := self.parts[0].shared_covariance(x.flatten(0, -2), found[0])) is None:
            return result
        if places.dim() > 2:
            raise ValueError("A batch of such large joint covariances needs the default prediction.")
        return PsdSumLinearOperator(result, shared.to(x.dtype))

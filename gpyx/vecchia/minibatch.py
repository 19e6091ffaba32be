"""The response variant's likelihood is a sum over rows, so a sample of rows estimates it without bias."""

from math import log, pi
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from gpyx.bridge.deferred import DeferredLinearOperator
from gpyx.bridge.means import find_basis_mean
from gpyx.bridge.mlls import profiled_log_prob
from gpyx.bridge.strategy import noise_variances
from gpyx.guards.checks import as_index, require_finite
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.factor.operator import whiten_copies
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.kernel import VecchiaKernel

ROWS_PER_PASS = 2**16
"""The most rows that a refresh sends through the model at once, besides the extreme ones."""


class MinibatchMarginalLogLikelihood(ExactMarginalLogLikelihood):
    """The mean of log p(y_i | y_N(i)) over some training rows, plus the priors divided by n.

    Over uniformly drawn rows, its expectation and that of its gradient are those of the stock marginal
    likelihood with the same neighbours. Only the b rows and their neighbours go through the model's
    `forward`, so a step costs O(b m^3) whatever n is. The 2 d rows with the extreme features go along, which
    lets `ScaleToBounds` see the range of all the data.

    Example:
        >>> mll = MinibatchMarginalLogLikelihood(likelihood, model)
        >>> for rows in DataLoader(range(len(train_y)), batch_size=256, shuffle=True):
        ...     loss = -mll(rows)

    Args:
        likelihood: A Gaussian likelihood, with learned or fixed noise.
        model: An `ExactGP` whose kernel is a `VecchiaKernel` of the response variant.
        refresh_every: The epochs, of n rows each, between calls of `refresh_neighbors`. With None, call it
            yourself. A frozen plan keeps its neighbours until you do.
    """

    def __init__(self, likelihood: Likelihood, model: ExactGP, *, refresh_every: float | None = 1) -> None:
        super().__init__(likelihood, model)
        if refresh_every is not None and not refresh_every > 0:
            raise ValueError(f"refresh_every must be positive or None; got {refresh_every}.")
        self.refresh_every = refresh_every
        self._find_kernel()
        self._plans: list[Plan] = []
        self._inputs: tuple[Tensor, ...] = ()
        self._rows_seen = 0

    def forward(self, rows: Any, *unexpected: Any) -> Tensor:
        """The estimate, `(*batch,)`, from the training rows with these indices, `(b,)`."""
        if unexpected:
            raise TypeError(
                "Pass only the indices of training rows, as in mll(rows). It calls the model itself."
            )
        if not self.model.training:
            raise RuntimeError("The model is in eval mode. Call model.train() first.")
        targets = self.model.train_targets
        if isinstance(self.likelihood, MultitaskGaussianLikelihood):
            raise ValueError("Minibatches need one output a row. Add a column of tasks for an IndexKernel.")
        n = targets.shape[-1]
        rows = _checked_rows(rows, n).to(targets.device)
        self._keep_neighbors_fresh(n)
        self._rows_seen += len(rows)

        tables = [torch.cat([rows.unsqueeze(-1), plan.neighbors_of(rows)], -1) for plan in self._plans]
        wanted = [table.where(table >= 0, table[:, :1]).flatten() for table in tables]
        used, places = torch.cat([*wanted, self._extreme_rows]).unique(return_inverse=True)
        prior, covariance = self._prior(used)
        batch = self._batch(covariance, covariance.x1, used)
        sizes = [table.numel() for table in tables]
        patterns = [
            Pattern.from_padded(part.view_as(table).where(table >= 0, -1))
            for table, part in zip(tables, places[: sum(sizes)].split(sizes), strict=True)
        ]
        members = list(batch)

        def mean_log_density(number: int, copies: Tensor) -> list[Tensor]:
            whitened, logdet = whiten_copies(
                members[number].factor(patterns[number], num_rows_in_all=n), copies
            )
            return [-(whitened.square().mean(1, keepdim=True) + logdet / len(rows) + log(2 * pi)) / 2]

        residuals = (targets[..., used] - prior.mean).unsqueeze(-1)
        residuals = residuals.expand(*torch.broadcast_shapes(batch.shape, residuals.shape[:-2]), -1, -1)
        total = n * batch.members.map(mean_log_density, residuals)[0][..., 0, 0]
        return (self._add_other_terms(total, self._inputs) / n).to(targets.dtype)

    def refresh_neighbors(self) -> None:
        """Find the order and the neighbours from the current features, and solve for a `BasisMean`'s beta.

        Cost: a pass of all rows through the model without gradients, and a search.
        """
        self._find_kernel().refresh_plan()
        self._read_plans()

    def _keep_neighbors_fresh(self, n: int) -> None:
        plans = self._find_kernel().plans
        is_due = self.refresh_every is not None and self._rows_seen >= self.refresh_every * n
        is_moved = list(map(id, self._inputs)) != list(map(id, self.model.train_inputs))
        if is_due or is_moved or not plans.latest:
            self._read_plans()

    @torch.no_grad()
    def _read_plans(self) -> None:
        model, targets = self.model, self.model.train_targets
        require_finite(targets.unsqueeze(-1), "the targets", "Drop that row.")
        chunks = torch.arange(targets.shape[-1], device=targets.device).split(ROWS_PER_PASS)
        extreme = chunks[0][:0]
        for chunk in chunks:
            rows = torch.cat([chunk, extreme])
            covariance = self._prior(rows)[1]
            ends = torch.cat([covariance.x1.argmin(-2), covariance.x1.argmax(-2)])
            extreme = rows[ends.unique()]
        features = covariance.x1
        if len(chunks) > 1:
            # Only now does every chunk get the same scale.
            parts = [self._prior(torch.cat([chunk, extreme]))[1].x1[..., : len(chunk), :] for chunk in chunks]
            features = torch.cat(parts, -2)
        require_finite(features, "the inputs")
        batch = self._batch(covariance, features, torch.cat(chunks))
        self._plans = covariance.kernel.plain_plans(batch, is_exact=True)
        self._inputs, self._extreme_rows, self._rows_seen = tuple(model.train_inputs), extreme, 0
        if (mean := find_basis_mean(model)) is not None:
            profiled_log_prob(self.likelihood(model.forward(*self._inputs), *self._inputs), targets, mean)

    def _prior(self, rows: Tensor) -> tuple[MultivariateNormal, DeferredLinearOperator]:
        # Calling the model itself would insist on all of the training inputs.
        prior = self.model.forward(*self._inputs_at(rows))
        covariance = prior.lazy_covariance_matrix.evaluate_kernel()
        if not isinstance(covariance, DeferredLinearOperator):
            self._find_kernel().refuse_composition()
        return prior, covariance

    def _batch(self, covariance: DeferredLinearOperator, features: Tensor, rows: Tensor) -> Batch:
        noise = self._noise(torch.zeros_like(features[..., 0]), rows)
        return Batch(covariance.kernel.base_kernel, features, noise, covariance.scale[..., 0, 0])

    def _inputs_at(self, rows: Tensor) -> list[Tensor]:
        return [x.index_select(-2, rows) for x in self.model.train_inputs]

    def _noise(self, mean: Tensor, rows: Tensor) -> Tensor:
        likelihood = self.likelihood
        if not isinstance(likelihood, FixedNoiseGaussianLikelihood):
            return noise_variances(likelihood, mean, self._inputs_at(rows))
        # Passed as `noise=`, the fixed part would also take the place of the learned one.
        fixed, n = likelihood.noise_covar.noise, self.model.train_targets.shape[-1]
        if fixed.shape[-1] != n:
            raise ValueError(f"There are {fixed.shape[-1]} noise variances for {n} rows.")
        return fixed[..., rows] + likelihood.second_noise

    def _find_kernel(self) -> VecchiaKernel:
        kernels = [module for module in self.model.modules() if isinstance(module, VecchiaKernel)]
        if len(kernels) != 1 or kernels[0].variant != "response":
            raise ValueError(
                'Minibatches need a model with one VecchiaKernel of variant="response": no other likelihood '
                "is a sum over rows. Use ExactMarginalLogLikelihood."
            )
        return kernels[0]


def _checked_rows(rows: Any, n: int) -> Tensor:
    # A DataLoader over a TensorDataset yields a list with one tensor.
    is_wrapped = isinstance(rows, list | tuple) and len(rows) == 1 and isinstance(rows[0], Tensor)
    index = as_index(rows[0] if is_wrapped else rows, "rows")
    if index.dim() != 1 or not len(index) or index.min() < 0 or index.max() >= n:
        raise ValueError(f"rows must be a flat, non-empty list of indices from 0 to {n - 1}.")
    return index

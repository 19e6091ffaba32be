"""Class probabilities under the Laplace approximation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpyx.kernels.cross import row_chunks
from gpyx.linalg.triangular import identity_like
from gpyx.parallel.ranks import unsharded
from gpyx.results.response import ClassPrediction
from gpyx.rvm.kernel import RVMKernel
from gpyx.rvm.novelty import Novelty
from gpyx.rvm.posterior import remote_variance
from gpyx.rvm.search.problems import Observations, latent_values

NUM_NODES = 512
"""Quasi-random points for the average of a softmax, which is then within about 0.01."""

LABEL_VARIANCE = 4.0
"""That of one label on the scale of logits, at even odds."""

TAIL = 1e-9  # the nodes stay this far from the probabilities 0 and 1, whose quantiles are infinite
JITTER = 1e-12  # relative to the largest variance


@dataclass(frozen=True)
class ClassPosterior:
    """A normal distribution of r weights, each of which belongs to one of K latent functions.

    Attributes:
        index: `(r,)`; a weight's column is `index // K`, and its function `index % K`.
        mean: `(r,)`.
        root: `(r, r)`; the covariance is `root @ root.mT`.
        latent_moments: The mean and the variance, each `(K, 1)`, of the functions at the training rows.
    """

    basis: Callable[[Tensor], Tensor]
    index: Tensor
    mean: Tensor
    root: Tensor
    novelty: Novelty | None
    latent_moments: tuple[Tensor, Tensor]

    def predict(self, x: Tensor) -> ClassPrediction:
        """Probabilities averaged over the weights: `(t,)` for one function, or `(t, K)`. Cost: O(t K r^2)."""
        size = len(self.latent_moments[0])
        chunks = row_chunks(len(x), size * max(len(self.index), NUM_NODES), x.device)
        if size == 1:
            mean, variance = map(torch.cat, zip(*(self._latent(x[rows]) for rows in chunks), strict=True))
            return ClassPrediction.from_logits(mean.flatten().to(x), variance.flatten().to(x))
        uniform = SobolEngine(size, scramble=True, seed=0).draw(NUM_NODES // 2, dtype=torch.float64)
        nodes = torch.special.ndtri(uniform.to(x.device).clamp(TAIL, 1 - TAIL)).mT
        nodes = torch.cat([nodes, -nodes], 1)
        averages = [_average_softmax(*self._latent(x[rows]), nodes) for rows in chunks]
        return ClassPrediction(torch.cat(averages).to(x))

    def _latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The means, `(t, K)`, and each row's covariance, `(t, K, K)`."""
        columns, size = self.basis(x), len(self.latent_moments[0])
        mean = latent_values(columns, self.index, self.mean, size)
        factor = latent_values(columns, self.index, self.root.mT.unsqueeze(1), size).permute(2, 1, 0)
        remote = remote_variance(self.novelty, x, mean, *self.latent_moments)
        return mean.mT, factor @ factor.mT + remote.mT.diag_embed()


def class_posterior(kernel: RVMKernel, observations: Observations) -> ClassPosterior:
    """Find the mode at the precisions of the kernel's prior, which has K for each column. Cost: O(n r^2)."""
    x, size, index = observations.x, observations.num_functions, kernel.prior.index
    numbers, position = (index // size).unique(return_inverse=True)
    with unsharded():
        problem = observations.problem(kernel.design(x, numbers))
    active = problem.at(position * size + index % size, kernel.prior.variance[index])
    latent = latent_values(problem.design.columns(position), index, active.weights, size)
    variance, mean = torch.var_mean(latent, -1, correction=0, keepdim=True)
    novelty = kernel.novelty(x, LABEL_VARIANCE / variance.amax(0).clamp_min(JITTER))
    basis = kernel.basis(index // size, x)
    return ClassPosterior(basis, index, active.weights, active.covariance_root, novelty, (mean, variance))


def _average_softmax(mean: Tensor, covariance: Tensor, nodes: Tensor) -> Tensor:
    # A function without weights has no variance, so the covariance may be singular.
    jitter = JITTER * (1 + covariance.amax((-2, -1), keepdim=True))
    factor = torch.linalg.cholesky_ex(covariance + jitter * identity_like(covariance)).L
    return (mean.unsqueeze(-1) + factor @ nodes).softmax(-2).mean(-1)

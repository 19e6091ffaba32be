"""Low rank plus a structure, against dense algebra."""

from dataclasses import dataclass

import pytest
import torch

from gpyx.linalg.low_rank import Diagonal, LowRankPlus, Sums, singular_root
from tests.support import assert_near


@dataclass
class InverseFactor:
    lower: torch.Tensor

    def whiten(self, columns):
        return self.lower @ columns, -2 * self.lower.diagonal().log().sum()


def structure_and_matrix(kind, source):
    variances = source.diagonal().exp()
    if kind == "diagonal":
        return Diagonal(variances), variances.diag()
    if kind == "low rank":
        factor = source[:, :2]
        return LowRankPlus(factor, Diagonal(variances)), factor @ factor.T + variances.diag()
    lower = source.tril(-1) / len(source) + variances.diag()
    return InverseFactor(lower), (lower.T @ lower).inverse()


@pytest.mark.parametrize("rank", [0, 3, 130])
@pytest.mark.parametrize("kind", ["diagonal", "inverse factor", "low rank"])
def test_every_route_gives_the_dense_values_and_gradients(kind, rank):
    inputs = [torch.randn(shape).double().requires_grad_() for shape in [(9, 9), (9, rank), (2, 9, 3)]]
    source, factor, columns = inputs
    structure, matrix = structure_and_matrix(kind, source)
    covariance, whole = LowRankPlus(factor, structure), factor @ factor.T + matrix

    def with_gradients(gram, logdet):
        gradients = torch.autograd.grad(gram.sum() + logdet, inputs, retain_graph=True)
        return gram, logdet, torch.cat([part.flatten() for part in gradients])

    expected = with_gradients(columns.mT @ whole.inverse() @ columns, whole.logdet())
    (whitened, logdet), sums = covariance.whiten(columns), covariance.sums(columns)
    for route in [
        (whitened.mT @ whitened, logdet),
        covariance.inv_gram_logdet(columns),
        sums.inv_gram_logdet(),
    ]:
        torch.testing.assert_close(with_gradients(*route), expected)
    gain = factor.T @ whole.inverse()
    for weights in (covariance.weights(columns), sums.weights()):
        torch.testing.assert_close(weights.mean, gain @ columns)
        torch.testing.assert_close(weights.covariance, torch.eye(rank) - gain @ factor)


@pytest.mark.parametrize("prior", [0.0, 1e-3, torch.tensor([0.0, 1.0, 5.0])])
def test_sums_over_parts_of_the_rows_give_the_posterior_under_any_prior(prior):
    factor, y, noise = torch.randn(20, 3).double(), torch.randn(20, 1).double(), 1 + torch.rand(20).double()
    parts = (
        LowRankPlus(factor[rows], Diagonal(noise[rows])).sums(y[rows]) for rows in (slice(7), slice(7, 20))
    )
    weights = Sums.plus(*parts).weights(prior)
    precision = factor.T / noise @ factor + prior * torch.eye(3).double()
    assert_near(weights.covariance, precision.inverse())
    assert_near(weights.mean, precision.inverse() @ (factor.T / noise) @ y)
    assert_near(weights.logdet, precision.logdet())


def test_singular_covariances_in_any_units_have_roots():
    factor = torch.randn(2, 4, 2).double() * torch.tensor([[1e-8], [0], [1], [1e8]])
    root = singular_root(factor @ factor.mT)
    torch.testing.assert_close(root @ root.mT, factor @ factor.mT, rtol=1e-9, atol=0)

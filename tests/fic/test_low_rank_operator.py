import unittest

import pytest
import torch
from linear_operator import settings
from linear_operator.operators import DiagLinearOperator
from linear_operator.test import linear_operator_test_case

from gpyx.linalg.low_rank import jittered_cholesky, plus_diagonal
from gpyx.linalg.low_rank_operator import FICLinearOperator
from tests.support import LargestTensor, assert_near


def inv_gram_logdet(factor, diagonal, columns):
    return plus_diagonal(factor, diagonal).inv_gram_logdet(columns)


def dense(factor, diagonal):
    return factor @ factor.mT + torch.diag_embed(diagonal)


def random_parts(n, rank, batch=()):
    factor = torch.randn(*batch, n, rank, dtype=torch.float64)
    diagonal = torch.rand(*batch, n, dtype=torch.float64) + 0.1
    return factor.requires_grad_(), diagonal.requires_grad_()


class TestContract(linear_operator_test_case.LinearOperatorTestCase, unittest.TestCase):
    seed = 0
    batch = ()
    should_call_cg = False
    should_call_lanczos = False
    should_test_sample = True

    def create_linear_op(self):
        factor, diagonal = random_parts(6, 2, self.batch)
        return FICLinearOperator(*(part.detach().float().requires_grad_() for part in (factor / 2, diagonal)))

    def evaluate_linear_op(self, linear_op):
        return dense(*linear_op.parts)


class TestContractInBatches(TestContract):
    batch = (3,)


class TestContractInTwoBatchAxes(TestContract):
    batch = (2, 3)
    skip_slq_tests = True


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(("n", "rank"), [(30, 4), (5, 9), (7, 0), (1, 1)])
def test_algebra_and_gradients_equal_dense(n, rank, batch):
    parts = random_parts(n, rank, batch)
    operator, matrix = FICLinearOperator(*parts), dense(*parts)
    columns = torch.randn(n, 3, dtype=torch.float64)
    gram, logdet = operator.inv_gram_logdet(columns)
    root = operator.root_decomposition().root.to_dense()
    inverse_root = operator.root_inv_decomposition().root.to_dense()
    assert root.shape == matrix.shape
    for actual, expected in [
        (gram, columns.mT @ matrix.inverse() @ columns),
        (logdet, matrix.logdet()),
        (operator.solve(columns), matrix.inverse() @ columns),
        (operator @ columns, matrix @ columns),
        (root @ root.mT, matrix),
        (inverse_root @ inverse_root.mT, matrix.inverse()),
    ]:
        assert_near(actual, expected, 1e-11)
        weights = torch.randn_like(expected)
        gradients = [
            torch.autograd.grad(value, parts, weights, retain_graph=True, materialize_grads=True)
            for value in (actual, expected)
        ]
        torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("batched", [(), (0,), (1,), (2,), (0, 1, 2)])
def test_the_adjoint_of_the_gram_matrix_broadcasts(batched):
    shapes = [(3, *shape) if i in batched else shape for i, shape in enumerate([(5, 2), (5,), (5, 2)])]
    parts = [(0.5 + torch.rand(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(inv_gram_logdet, parts)


@pytest.mark.parametrize("noise", [1e-4, 1e-8, 1e-12, 0.0])
def test_gradients_keep_their_digits_as_the_noise_vanishes(noise):
    factor, columns = torch.randn(6, 6).double().requires_grad_(), torch.randn(6, 1).double()
    diagonal = factor.new_full((6,), noise)
    gram, logdet = inv_gram_logdet(factor, diagonal, columns)
    matrix = dense(factor, diagonal)
    values = gram.sum() + logdet, (columns * (matrix.inverse() @ columns)).sum() + matrix.logdet()
    assert_near(*(torch.autograd.grad(value, factor)[0] for value in values), 1e-8)


def test_type_is_kept():
    parts = random_parts(8, 3)
    operator, matrix = FICLinearOperator(*parts), dense(*parts)
    noise, scales = torch.rand(2, 8).double(), torch.tensor([0.5, 3.0]).double().view(2, 1, 1)
    for actual, expected in [
        (operator * 2.5, matrix * 2.5),
        (operator * scales, matrix * scales),
        (operator + DiagLinearOperator(noise), matrix + noise.diag_embed()),
        (DiagLinearOperator(noise[0]).add(operator).evaluate_kernel(), matrix + noise[0].diag_embed()),
        (operator.add_jitter(0.5), matrix + 0.5 * torch.eye(8)),
        (operator[2:6, 2:6], matrix[2:6, 2:6]),
        (operator.repeat(3, 1, 1), matrix.repeat(3, 1, 1)),
    ]:
        assert isinstance(actual, FICLinearOperator)
        assert_near(actual.to_dense(), expected, 1e-13)


@pytest.mark.parametrize("noise", [1e-2, 1e-4, 1e-6])
def test_quadratic_form_does_not_cancel_in_float32(noise):
    factor, diagonal = torch.randn(2000, 20), torch.full((2000,), noise)
    y = factor @ torch.randn(20, 1) + noise**0.5 * torch.randn(2000, 1)
    expected = y.double().mT @ torch.linalg.solve(dense(factor.double(), diagonal.double()), y.double())
    actual = FICLinearOperator(factor, diagonal).inv_quad(y)
    assert actual.dtype == torch.float32
    assert abs(actual.item() - expected.item()) < 1e-3


@pytest.mark.parametrize("zeros", [3, 20])
def test_root_with_zeros_on_the_diagonal(zeros):
    factor, diagonal = (part.detach() for part in random_parts(20, 5))
    diagonal[:zeros] = 0
    root = FICLinearOperator(factor, diagonal).root_decomposition().root.to_dense()
    assert_near(root @ root.mT, dense(factor, diagonal), 1e-7)


def test_the_root_is_the_cholesky_factor_when_fast_roots_are_off():
    parts = random_parts(20, 3, (2,))
    with settings.fast_computations(covar_root_decomposition=False):
        root = FICLinearOperator(*parts).root_decomposition().root.to_dense()
    assert_near(root, torch.linalg.cholesky(dense(*parts)))


@pytest.mark.parametrize("rows", [slice(-2, None), slice(1, 20, 2)])
def test_blocks_off_the_diagonal(rows):
    parts = random_parts(20, 3, (2,))
    assert_near(FICLinearOperator(*parts)[..., rows, :].to_dense(), dense(*parts)[..., rows, :])


def test_nothing_is_square_in_the_rows():
    operator = FICLinearOperator(*random_parts(3000, 4))
    y = torch.randn(3000, 1, dtype=torch.float64)
    with LargestTensor() as largest:
        operator.inv_quad_logdet(y, logdet=True)
        operator.solve(y)
        operator.root_decomposition().root @ y
        operator.zero_mean_mvn_samples(2)
    assert largest.elements < 3000 * 5


def test_only_the_singular_matrix_of_a_batch_gets_jitter():
    matrices = 1e-20 * torch.stack([torch.eye(3), torch.ones(3, 3)]).double()
    factors, jitter = jittered_cholesky(matrices)
    assert jitter[0] == 0 and 0 < jitter[1] < 1e-12
    assert_near(factors @ factors.mT, matrices, 1e-12)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        jittered_cholesky(-torch.eye(3).double())

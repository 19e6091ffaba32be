import unittest

import pytest
import torch
from linear_operator.test import linear_operator_test_case as contract

import gpyx
from tests.support import assert_covariance_near, assert_near, wave
from tests.vecchia.oracles import gradients, matern, plain, vecchia_covariance


class TestContract(contract.LinearOperatorTestCase, unittest.TestCase):
    seed, batch_shape = 0, ()
    should_test_sample = True
    should_call_cg = should_call_lanczos = False

    def create_linear_op(self):
        kernel = plain(matern(0.5, 0.5).float(), 2)
        x = torch.rand(*self.batch_shape, 6, 2, generator=torch.Generator().manual_seed(0))
        built = kernel(x).add_jitter(0.5)
        return gpyx.VecchiaLinearOperator(
            built.weights.detach().requires_grad_(), built.numbers, handle=built.handle
        )

    def evaluate_linear_op(self, operator):
        members = []
        for weights, number in zip(
            operator.weights.reshape(-1, 6, 3), operator.numbers.flatten(), strict=True
        ):
            plan = operator.handle.plans[int(number)]
            entries = weights * plan.pattern.is_entry
            factor = weights.new_zeros(6, 6).scatter_add(1, plan.rows[plan.pattern.indices], entries)
            members.append((factor.double().T @ factor.double()).inverse().to(weights))
        return torch.stack(members).view(operator.shape)


class TestBatchContract(TestContract):
    batch_shape = (3,)


class TestTwoBatchAxesContract(TestContract):
    batch_shape = (2, 3)
    should_test_sample = False
    skip_slow_tests = True


OPERATIONS = {
    "logdet": lambda c, b: torch.logdet(c),
    "solve": lambda c, b: torch.linalg.solve(c, b),
    "matmul": lambda c, b: c @ b,
    "diagonal": lambda c, b: c.diagonal(dim1=-2, dim2=-1),
    "scaled": lambda c, b: torch.linalg.solve(c * 2.5, b),
    "block": lambda c, b: c[3:9, 2:20] @ b[..., 2:20, :],
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_algebra_and_gradients_equal_dense_algebra(name, dtype, tolerance, backend, device):
    kernel, x = matern().to(device), wave(40, dtype=dtype)[0].to(device)
    order = gpyx.maximin_order(x)
    dense = kernel(x.double()).add_jitter(0.25).to_dense()
    dense = vecchia_covariance(dense, order, gpyx.ordered_neighbors(x[order], 5))
    operator = plain(kernel, 5)(x).add_jitter(0.25)
    columns = torch.randn(2, 40, 3).to(x).requires_grad_()
    actual, expected = OPERATIONS[name](operator, columns), OPERATIONS[name](dense, columns.double())
    assert isinstance(operator, gpyx.VecchiaLinearOperator) and actual.dtype == dtype
    assert_near(actual, expected, tolerance)
    assert_near(
        *(gradients(value.square().sum() + columns.sum(), kernel, columns) for value in (actual, expected)),
        tolerance,
    )


def test_roots_are_exact_and_samples_follow_them(backend, device):
    kernel = matern().to(device)
    operator = plain(kernel, 5)(wave(30)[0].to(device)).add_jitter(0.2)
    dense = operator.to_dense()
    for decomposition, expected in (
        (operator.root_decomposition(), dense),
        (operator.root_inv_decomposition(), dense.inverse()),
    ):
        root = decomposition.root.to_dense()
        assert_near(root @ root.T, expected)
    samples = operator.zero_mean_mvn_samples(20_000)
    assert_covariance_near(samples.T.cov(), dense, 0.05)
    assert_near(gradients(samples.square().mean(0), kernel), gradients(dense.trace(), kernel), 0.05)

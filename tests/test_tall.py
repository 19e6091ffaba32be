import pytest
import torch
from torch.nn.functional import pad

from gpyx.linalg import tall
from tests.support import assert_near

SHAPES = [(1000, 37), (37, 100), (385, 1), (3, 2)]


@pytest.fixture(autouse=True)
def compiled_at_any_size(monkeypatch):
    monkeypatch.setattr(tall, "MIN_COMPILED_MULTIPLICATIONS", 0)


def assert_two_derivatives_agree(ours, theirs, *shapes):
    inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]

    def results(function):
        value = function(*inputs)
        first = torch.autograd.grad(value.sin().sum(), inputs, create_graph=True)
        return value, *first, *torch.autograd.grad(first[0].square().sum(), inputs)

    for pair in zip(results(ours), results(theirs), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(("n", "u"), SHAPES)
@pytest.mark.parametrize("added", [0, 3])
def test_whitened_rows_equal_torchs(n, u, added):
    assert_two_derivatives_agree(
        lambda lower, wide: tall.whitened_rows(lower, wide, u + added),
        lambda lower, wide: pad((lower.tril() @ wide).mT, (0, added)),
        (u, u),
        (u, n),
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_the_gram_matrix_equals_torchs(shape):
    assert_two_derivatives_agree(tall.gram, lambda matrix: matrix.mT @ matrix, shape)

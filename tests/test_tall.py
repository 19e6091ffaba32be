import pytest
import torch

from gpyx.linalg import tall
from tests.support import assert_near


@pytest.mark.parametrize("shape", [(1000, 37, 40), (37, 1000, 5), (385, 385, 1), (3, 2, 900)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_tall_products_and_two_derivatives_equal_torchs(shape, is_transposed, monkeypatch):
    monkeypatch.setattr(tall, "MIN_COMPILED_MULTIPLICATIONS", 0)
    left, right = (torch.randn(size).double().requires_grad_() for size in (shape[:2], shape[1:]))

    def results(product):
        value = product(left.mT.contiguous().mT if is_transposed else left, right)
        first = torch.autograd.grad(value.sin().sum(), [left, right], create_graph=True)
        return value, *first, *torch.autograd.grad(first[0].square().sum(), [left, right])

    for pair in zip(results(tall.tall_product), results(torch.matmul), strict=True):
        assert_near(*pair)

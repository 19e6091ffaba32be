import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpyx.kernels import cross
from gpyx.linalg import triangular
from tests.fic.dense import small_model
from tests.support import log_likelihood


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("is_compiled", [False, True])
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(u=st.integers(0, 140), c=st.integers(0, 70))
def test_products_equal_matmul(is_compiled, u, c):
    square, matrix, weights = (
        torch.randn(u, u).double().mT,
        torch.randn(u, c).double(),
        torch.randn(c).double(),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triangular, "_suits_compiled", lambda *_: is_compiled)
        total = torch.ones(u, u).double()
        triangular.add_symmetric_product(total, matrix * weights, matrix)
        torch.testing.assert_close(triangular.mirrored(total), 1 + matrix * weights @ matrix.mT)
        for product, left in [
            (triangular.full_product, square),
            (triangular.lower_product, square.tril()),
            (triangular.upper_product, square.triu()),
        ]:
            torch.testing.assert_close(product(left, matrix), left @ matrix)


def test_threads_give_the_result_of_one(set_threads, monkeypatch):
    monkeypatch.setattr(cross, "CPU_CHUNK_ENTRIES", 1)
    monkeypatch.setattr(triangular, "MIN_COMPILED_MULTIPLICATIONS", 1)
    model, outcomes = small_model(1300, 20, learn_inducing_points=True), []
    leaves = [model.train_inputs[0].requires_grad_(), *model.parameters()]
    for count in (1, 3, 3):
        set_threads(count)
        value = log_likelihood(model)
        outcomes.append((value, *torch.autograd.grad(value, leaves)))
        with torch.inference_mode():
            assert log_likelihood(model) == value
        assert torch.get_num_threads() == count
    torch.testing.assert_close(outcomes[0], outcomes[1], rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(outcomes[1], outcomes[2], rtol=0, atol=0)

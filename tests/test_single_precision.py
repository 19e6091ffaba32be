"""Float32 models on a GPU take float32 products where the loss allows it, and float64 products elsewhere."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from torch.utils._python_dispatch import TorchDispatchMode

import gpyx
from gpyx.linalg.single import single_product
from tests.simulated_gpu import GPU, simulated_gpu
from tests.support import StockGP, assert_near, log_likelihood, wave

ROWS, RANK = 1100, 40
KERNELS = {
    "fic": lambda base, z: gpyx.FICKernel(ScaleKernel(base), z, learn_inducing_points=True),
    "variational": lambda base, z: gpyx.FICKernel(ScaleKernel(base), z, approximation="variational"),
    "knots": lambda base, z: gpyx.VecchiaKernel(ScaleKernel(base), 5, neighbors="nearest", rank=RANK),
    "rvm": lambda base, z: gpyx.RVMKernel(base, z),
}


class LargeProducts(TorchDispatchMode):
    """Records the dtype of each product of O(n u^2) multiplications."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "addmm_")
        if is_product and args[-2].numel() * args[-1].shape[-1] >= ROWS * RANK**2:
            self.dtypes.add(args[-1].dtype)
        return func(*args, **(kwargs or {}))


def dtypes_of_a_step(name, base, noise=0.1, spread=1.0):
    """Also checks the step against the CPU's, whose products are in float64."""

    def step():
        value = log_likelihood(model) / ROWS
        return value, torch.cat(
            [part.flatten() for part in torch.autograd.grad(value, list(model.parameters()))]
        )

    x, y = wave(ROWS, 6, dtype=torch.float32)
    model = StockGP(spread * x, y, KERNELS[name](base, x[:RANK]), noise=noise)
    expected, expected_gradient = step()
    with LargeProducts() as products, simulated_gpu():
        model.to(GPU)
        actual, gradient = step()
        assert abs(actual.item() - expected.item()) < 1e-4
        assert_near(gradient, expected_gradient, 1e-3)
    return products.dtypes


@pytest.mark.parametrize("name", KERNELS)
def test_a_well_conditioned_model_takes_float32(name):
    assert dtypes_of_a_step(name, MaternKernel(1.5)) == {torch.float32}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("lengthscale", "noise", "spread"), [(4.0, 2e-4, 1.0), (0.7, 2e-3, 0.05)])
def test_smooth_kernels_or_crowded_rows_with_little_noise_take_float64(name, lengthscale, noise, spread):
    base = RBFKernel().initialize(lengthscale=lengthscale)
    assert torch.float64 in dtypes_of_a_step(name, base, noise, spread)


def test_tf32_is_never_used():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert dtypes_of_a_step("fic", MaternKernel(1.5)) == {torch.float64}
    finally:
        matmul.fp32_precision = before


def test_long_sums_keep_their_digits(device):
    left, right = (
        torch.rand(shape, dtype=torch.float64, device=device) for shape in ((2, 3, 300_001), (300_001, 4))
    )
    assert_near(single_product(left, right), left @ right, 1e-7)

import pytest
import torch
from gpytorch import kernels
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

from gpyx.kernels import cross
from gpyx.kernels.anisotropic import AnisotropicKernel
from gpyx.kernels.cross import cross_covariance, cross_kernel
from tests.support import assert_near

PAIR = torch.Size([2])
KERNELS = {
    "rbf": lambda: RBFKernel(),
    "matern12": lambda: ScaleKernel(MaternKernel(0.5, ard_num_dims=3)),
    "matern32": lambda: ScaleKernel(MaternKernel(1.5, active_dims=[0, 2])),
    "matern52": lambda: ScaleKernel(MaternKernel(2.5, ard_num_dims=3)),
    "sum": lambda: ScaleKernel(RBFKernel(active_dims=[1])) + ScaleKernel(MaternKernel(), batch_shape=PAIR),
    "mapped": lambda: AnisotropicKernel(RBFKernel(), 3),
    "product": lambda: ScaleKernel(kernels.RQKernel() * kernels.PeriodicKernel(active_dims=[0])),
    "linear": lambda: kernels.LinearKernel() + kernels.ConstantKernel(),
    "batched": lambda: kernels.RQKernel(batch_shape=PAIR),
}


@pytest.mark.parametrize("num_rows", [7, 600])
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_equal_gpytorch(name, num_rows, device, monkeypatch):
    monkeypatch.setattr(cross, "CPU_CHUNK_ENTRIES", 1)
    kernel = KERNELS[name]().to(device, torch.float64)
    for parameter in kernel.parameters():
        parameter.data.normal_(std=0.3)
    z, x = (torch.randn(n, 3, dtype=torch.float64, device=device).requires_grad_() for n in (5, num_rows))
    actual = cross_kernel(kernel, z, x).evaluate()
    expected = kernel(z, x).to_dense(), kernel(x, diag=True)
    weights = [torch.randn_like(part) for part in expected]
    gradients = []
    for parts in (actual, expected):
        total = sum((part * weight).sum() for part, weight in zip(parts, weights, strict=True))
        gradients.append(torch.autograd.grad(total, [z, x, *kernel.parameters()]))
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["matern12", "matern52", "product"])
def test_float32_and_half_precision_are_evaluated_in_float64(name):
    kernel, x = KERNELS[name](), torch.randn(20, 3).bfloat16()
    with torch.autocast("cpu"):
        actual = cross_covariance(kernel, x[:4], x)
    assert_near(actual, kernel.double()(x[:4].double(), x.double()).to_dense(), 1e-7)


def test_coincident_points_at_a_corner():
    x = (100 * torch.randn(30, 3).double()).requires_grad_()
    values = cross_covariance(MaternKernel(0.5).double(), x, x).diagonal()
    assert (values == 1).all()
    assert not torch.autograd.grad(values.sum(), x)[0].any()


def test_a_gradient_that_would_be_lost_is_refused():
    outside = torch.ones((), requires_grad=True)

    class Leaky(RBFKernel):
        def forward(self, x1, x2, **params):
            return outside * super().forward(x1, x2, **params)

    with pytest.raises(ValueError, match="not one of its parameters"):
        cross_covariance(Leaky(), torch.rand(2, 1), torch.rand(3, 1))

"""What gpyx reads off a tree of kernels, and its table of profiles."""

import pytest
import torch
from gpytorch.kernels import IndexKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

import gpyx
from gpyx.kernels.cross import cross_covariance
from gpyx.kernels.profiles import RBF, SLOPES, evaluate_in_place, evaluate_profile, stretch
from gpyx.kernels.tree import metric_coordinates, output_indices, stationary_terms, summands
from tests.support import assert_near


def test_summands_add_up_to_the_kernel_and_have_their_own_metrics():
    parts = [
        MaternKernel(0.5, active_dims=[1]),
        PeriodicKernel(active_dims=[0]) * RBFKernel(active_dims=[0]),
        IndexKernel(3, active_dims=[2]),
        gpyx.LonLatKernel(ScaleKernel(RBFKernel()), active_dims=[1, 0]),
    ]
    kernel = (ScaleKernel(ScaleKernel(parts[0]) + parts[1]) + parts[2] + parts[3]).double()
    for parameter in kernel.parameters():
        parameter.data.normal_(std=0.3)
    x = torch.cat([torch.rand(9, 2), torch.randint(3, (9, 1))], -1).double()
    found = summands(kernel, x)
    total = sum(scale * node.kernel.forward(node.x, node.x).to_dense() for node, scale in found)
    assert_near(total, kernel(x).to_dense())
    for summand, part in zip(found, parts, strict=True):
        assert_near(summand.metric(), metric_coordinates(part, x))
    assert [summand.stationary_term() is not None for summand in found] == [True, True, False, True]
    assert stationary_terms(kernel, x) is None
    assert torch.equal(output_indices(kernel, x), x[:, 2])


PAIR = torch.Size([2])
SEASONAL = {
    "periodic": lambda: PeriodicKernel(ard_num_dims=2),
    "batched": lambda: PeriodicKernel(batch_shape=PAIR) * RBFKernel(active_dims=[1]),
    "scaled factors": lambda: ScaleKernel(
        ScaleKernel(PeriodicKernel(active_dims=[0])) * ScaleKernel(RBFKernel()) + MaternKernel()
    ),
}


@pytest.mark.parametrize("name", SEASONAL)
def test_seasons_and_products_of_rbf_kernels_are_stationary_terms(name):
    kernel, x = SEASONAL[name]().double(), torch.rand(12, 2).double().requires_grad_()
    for parameter in kernel.parameters():
        parameter.data.normal_(std=0.3)
    assert stationary_terms(kernel, x) is not None
    results = cross_covariance(kernel, x[:4], x[4:]), kernel(x[:4], x[4:]).to_dense()
    slopes = [torch.autograd.grad(result.square().sum(), [x, *kernel.parameters()]) for result in results]
    torch.testing.assert_close((results[0], slopes[0]), (results[1], slopes[1]), rtol=1e-9, atol=1e-9)


def test_other_products_are_not_stationary_terms():
    for factor in MaternKernel(), RBFKernel() + RBFKernel(), IndexKernel(2, active_dims=[0]):
        assert stationary_terms(PeriodicKernel() * factor, torch.rand(3, 2)) is None


@pytest.mark.parametrize("profile", range(len(SLOPES)))
def test_both_forms_of_a_profile_agree_with_autograd(profile):
    squared = torch.logspace(-6, 2, 50, dtype=torch.float64, requires_grad=True)
    value, slope = evaluate_profile(profile, squared)
    torch.testing.assert_close(slope, torch.autograd.grad(value.sum(), squared)[0])
    in_place = evaluate_in_place(profile, squared.detach() * stretch(profile) ** 2)
    torch.testing.assert_close((in_place[0], in_place[1] * SLOPES[profile]), (value, slope))
    assert (in_place[0] is in_place[1]) == (profile == RBF)


def test_the_rough_profile_keeps_its_digits_at_tiny_distances(device):
    centres = 30 * torch.randn(2, 40, 3, dtype=torch.float64, device=device)
    x = centres + torch.logspace(-11, 0, 40).to(centres).unsqueeze(-1)
    kernel = MaternKernel(0.5).to(centres)
    distances = (centres.unsqueeze(-2) - x.unsqueeze(-3)).norm(dim=-1)
    assert_near(cross_covariance(kernel, centres, x), (-distances / kernel.lengthscale).exp(), 1e-10)

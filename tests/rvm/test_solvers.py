import gpytorch
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import make_friedman1

import gpyx
from gpyx.rvm.search.design import Sums
from gpyx.rvm.search.growth import shrink
from gpyx.rvm.search.problems import Observations
from tests.rvm.helpers import best_addition, dense_design, dense_evidence, rbf, rms, sinc, stock, train
from tests.support import LargestTensor, StockGP, assert_near, load_reference, log_likelihood, wave


def assert_stationary(model, result):
    evidence = log_likelihood(model)
    parameters = [model.covar_module.prior.log_alpha, *model.likelihood.parameters()]
    gradients = torch.autograd.grad(evidence, [part for part in parameters if part.requires_grad])
    assert result.converged
    assert abs(evidence.item() - result.log_likelihood) < 1e-6
    assert torch.cat(gradients).abs().max() < 1e-6 * len(model.train_targets)


@pytest.mark.parametrize("solver", [gpyx.SequentialSolver, gpyx.ReestimationSolver])
@pytest.mark.parametrize("noise", ["learned", "frozen", "rows"])
def test_the_answer_has_a_zero_gradient(solver, noise, device):
    x, y = (part.to(device) for part in sinc())
    likelihood = gpyx.RVMLikelihood()
    if noise == "frozen":
        likelihood.requires_grad_(False).precision = 50.0
    if noise == "rows":
        likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(0.005 + 0.02 * torch.rand_like(y))
    model = stock(x, y, rbf(2.0), likelihood=likelihood)
    assert_stationary(model, solver(model).solve())
    assert len(model.covar_module.relevance_index) <= 10
    assert noise != "frozen" or abs(likelihood.precision.item() - 50) < 1e-4


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(60, 150), st.integers(1, 3), st.floats(0.25, 1.0), st.integers(0, 99))
def test_no_column_is_left_that_would_gain(n, d, lengthscale, seed):
    model = stock(*wave(n, d, seed=seed), rbf(lengthscale))
    result = gpyx.SequentialSolver(model).solve()
    assert result.converged
    assert abs(result.log_likelihood - dense_evidence(model)) < 1e-3
    assert best_addition(model) < 0.011


@pytest.mark.parametrize("name", ["fastrvm", "sklearn_rvm_bias"])
def test_the_evidence_matches_the_peers(name):
    case = load_reference(f"rvm_{name}")
    model = stock(case["x_train"], case["y_train"], rbf(case["lengthscale"]), bias=bool(case["has_bias"]))
    assert gpyx.SequentialSolver(model).solve().log_likelihood > case["log_evidence"] - 0.01 * 500
    assert rms(model.eval()(case["x_test"]).mean - case["f_test"]) < 0.21


def test_a_large_active_set_is_stationary_too():
    x, y = map(torch.from_numpy, make_friedman1(1000, noise=1.0, random_state=0))
    model = stock(x, (y - y.mean()) / y.std(), rbf(0.65))
    assert_stationary(model, gpyx.SequentialSolver(model).solve())
    assert len(model.covar_module.relevance_index) > 160
    assert best_addition(model) < 0.011


def test_one_step_is_the_textbook_update():
    x, y = wave(25)
    model = stock(x, y, rbf(0.3))
    design, beta = dense_design(model.covar_module, x), model.likelihood.precision
    covariance = torch.linalg.inv(torch.eye(26) + beta * design.mT @ design)
    mean, gamma = beta * covariance @ design.mT @ y, 1 - covariance.diagonal()
    gpyx.ReestimationSolver(model).step()
    assert_near(model.covar_module.prior.alpha, gamma / mean**2)
    assert_near(model.likelihood.noise[0], (y - design @ mean).square().sum() / (25 - gamma.sum()))


def test_steps_alternate_with_an_optimiser():
    x, y = sinc()
    model, fixed = stock(x, y, rbf(1.0), prune_every=None), stock(x, y, rbf(1.0))
    train(model, 60, lr=0.05, after_step=gpyx.ReestimationSolver(model).step)
    assert len(model.covar_module.relevance_index) < 20
    assert rms(model(x + 0.05).mean - torch.sinc((x[:, 0] + 0.05) / torch.pi)) < 0.05
    assert log_likelihood(model) > gpyx.ReestimationSolver(fixed).solve().log_likelihood


def test_a_solver_sees_the_mean_an_outer_scale_and_drops_stale_predictions():
    x, y = sinc()
    kernel = gpytorch.kernels.ScaleKernel(gpyx.RVMKernel(rbf(2.0), x))
    model = StockGP(x, y + 5, kernel, mean=gpytorch.means.ConstantMean()).eval()
    model.mean_module.constant = 5.0
    model(x + 0.05)
    result = gpyx.SequentialSolver(model).solve()
    assert rms(model(x + 0.05).mean - 5 - torch.sinc(x[:, 0] / torch.pi)) < 0.05
    assert abs(log_likelihood(model) - result.log_likelihood) < 1e-6


def test_a_wide_kernel_does_not_stop_at_one_vector():
    x, y = sinc()
    model = stock(x, y, rbf(4.5))
    assert gpyx.SequentialSolver(model).solve().log_likelihood > 35
    assert model.likelihood.noise.sqrt() < 0.12


@pytest.mark.parametrize("lengthscale", [0.01, 0.1, 0.2])
def test_a_narrow_kernel_does_not_collapse_the_noise(lengthscale):
    model = stock(*sinc(), rbf(lengthscale))
    assert gpyx.SequentialSolver(model).solve().converged
    assert 0.05 < model.likelihood.noise.sqrt() < 0.15


def test_running_out_of_rounds_is_reported():
    model = stock(*wave(300, 3), rbf(0.3))
    assert not gpyx.SequentialSolver(model).solve(max_rounds=1).converged
    assert not gpyx.ReestimationSolver(model).solve(max_steps=1).converged


@pytest.mark.parametrize("max_candidates", [None, 150])
def test_above_the_budget_no_large_matrix_is_held(max_candidates):
    x, y = wave(900)
    stored, streamed = stock(x, y, rbf(0.25)), stock(x, y, rbf(0.25))
    expected = gpyx.SequentialSolver(stored, max_candidates=max_candidates).solve()
    with LargestTensor() as largest:
        result = gpyx.SequentialSolver(streamed, max_candidates=max_candidates, max_entries=80_000).solve()
    assert largest.elements <= 80_000
    assert abs(result.log_likelihood - expected.log_likelihood) < 2
    assert_stationary(streamed, result)


def test_the_cap_on_vectors_holds_at_a_stationary_point():
    model = stock(*wave(300, 3), rbf(0.3))
    assert_stationary(model, gpyx.SequentialSolver(model, max_vectors=8).solve())
    assert len(model.covar_module.prior.index) == 8


@torch.no_grad()
def test_shrinking_is_greedy_deletion():
    x, y = wave(40)
    design = gpyx.RVMKernel(rbf(0.3), x).design(x, torch.arange(10))
    active = expected = (
        Observations(x, y, None, (0.1, 0.1)).problem(design).at(torch.arange(10), y[:10].exp())
    )
    for size in range(10, 5, -1):
        trials = [expected.with_ratio(expected.ratio * mask) for mask in 1 - torch.eye(size)]
        expected = max(trials, key=lambda trial: trial.log_evidence)
    assert torch.equal(shrink(active, 5).index, expected.index)


@pytest.mark.parametrize("max_entries", [10**6, 40])
def test_softmax_sums_match_the_dense_hessian(max_entries):
    x, _ = wave(15)
    kernel, labels = gpyx.RVMKernel(rbf(0.3), x), torch.eye(3).double()[:, torch.arange(15) % 3]
    problem = Observations(x, labels).problem(kernel.design(x, torch.arange(16), max_entries))
    index, design = torch.tensor([0, 4, 5, 20, 47]), dense_design(kernel, x).detach()
    with torch.no_grad():
        active = problem.at(index, torch.full((5,), 9.0).double())
        sums = Sums(problem.design, problem.weighting, is_lasting=False)

        def loss(weights):
            return -(labels.mT * (design @ weights.view(16, 3)).log_softmax(-1)).sum()

        mode = torch.zeros(48).double().index_copy(0, index, active.weights)
        hessian = torch.autograd.functional.hessian(loss, mode)
        assert_near(sums.cross(index), hessian[index], 1e-4)
        assert_near(sums.squares, hessian.diagonal(), 1e-4)
        assert_near(torch.autograd.functional.jacobian(loss, mode)[index], -active.weights / 9, 1e-6)
        logdet = (torch.eye(5) + 9 * hessian[index][:, index]).logdet()
        assert abs(active.log_evidence + loss(mode) + mode.square().sum() / 18 + logdet / 2) < 1e-4

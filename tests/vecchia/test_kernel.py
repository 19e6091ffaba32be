"""`VecchiaKernel` as the one changed line of a stock model."""

import copy
import unittest

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.test import base_kernel_test_case as contract

import gpyx
from gpyx.vecchia.predict import joint
from tests.support import (
    LargestTensor,
    StockGP,
    assert_covariance_near,
    assert_each_near,
    assert_near,
    log_likelihood,
    wave,
)
from tests.vecchia.oracles import gradients, graph_of, log_density, matern, plain, vecchia_covariance


class IgnoresDiag(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (1 + ((x1[:, None] - x2) / self.lengthscale).square().sum(-1))


class AssumesEqualInputs(IgnoresDiag):
    def forward(self, x1, x2, diag=False, **params):
        return x1.new_ones(len(x1)) if diag else super().forward(x1, x2)


BASE_KERNELS = {
    "ard": lambda: matern(2.5, [0.2, 0.9]),
    "sum": lambda: matern(1.5, active_dims=[0]) + kernels.LinearKernel(active_dims=[1]),
    "product": lambda: kernels.ScaleKernel(kernels.RBFKernel() * kernels.PeriodicKernel(active_dims=[0])),
    "spectral": lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=2),
    "anisotropic": lambda: kernels.ScaleKernel(gpyx.AnisotropicKernel(kernels.MaternKernel(1.5), 2)),
    "ignores diag": lambda: IgnoresDiag() + kernels.RBFKernel(),
    "assumes equal inputs": lambda: kernels.ScaleKernel(AssumesEqualInputs()),
}


class TestContract(contract.BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **options):
        return plain(kernels.RBFKernel(**options))

    def create_kernel_ard(self, num_dims, **options):
        return self.create_kernel_no_ard(ard_num_dims=num_dims, **options)


@pytest.mark.parametrize("name", BASE_KERNELS)
def test_any_base_kernel_gives_the_dense_definition_and_its_gradients(name, backend, device):
    x, y = (part.to(device) for part in wave(50))
    base = BASE_KERNELS[name]()
    model = StockGP(x.requires_grad_(), y, plain(base, 6), mean=gpytorch.means.LinearMean(2))
    actual = log_likelihood(model)
    dense = base(x, x + 0).to_dense() + model.likelihood.noise * torch.eye(50).to(x)
    expected = log_density(vecchia_covariance(dense, *graph_of(model)), y - model.mean_module(x))
    assert_near(actual, expected)
    assert_near(gradients(actual, model, x), gradients(expected, model, x), 1e-7)


@pytest.mark.parametrize(("n", "m"), [(1, 0), (1, 30), (2, 1), (60, 59), (60, 65), (300, 299)])
def test_all_neighbors_give_the_exact_gp(n, m, backend):
    (x, y), new_x = wave(n), wave(7, seed=1)[0].requires_grad_()
    models = StockGP(x, y, plain(matern(), m)), StockGP(x, y, matern())
    assert_near(*(log_likelihood(model) for model in models))
    assert_near(*(gradients(log_likelihood(model), model) for model in models))
    actual, expected = (model.eval()(new_x) for model in models)
    assert_near(actual.mean, expected.mean)
    assert_covariance_near(actual.covariance_matrix, expected.covariance_matrix)
    assert_each_near(
        *(torch.autograd.grad((p.mean * p.variance).sum(), new_x)[0] for p in (actual, expected)), 1e-7
    )


def test_a_sparse_chain_of_all_new_rows_predicts_as_the_exact_gp(backend, monkeypatch):
    monkeypatch.setattr(joint, "MAX_DENSE_ROWS", 0)
    (x, y), new_x = wave(60), wave(7, seed=1)[0]
    actual, expected = (StockGP(x, y, k).eval()(new_x) for k in (plain(matern(), 59), matern()))
    assert_near(actual.mean, expected.mean, 1e-7)
    assert_covariance_near(actual.covariance_matrix, expected.covariance_matrix, joint.LINK_NOISE)


def test_many_points_from_few_rows_have_settled_variances_that_their_samples_share():
    model = gpyx.VecchiaGP(*wave(200))
    first, second = (model.predict(wave(2500, seed=1)[0], noise=False) for _ in range(2))
    expected = first.variance
    model.covar_module.base_kernel.outputscale = 50.0
    assert_each_near(second.variance, expected)
    assert (second.sample(300).var(0) / expected).median() == pytest.approx(1, abs=0.1)


def test_a_wrong_diagonal_is_noticed_among_rows_that_lie_close():
    x = torch.linspace(0, 1, 900).double().unsqueeze(-1)
    user, honest = AssumesEqualInputs(), AssumesEqualInputs.__base__()
    values = [log_likelihood(StockGP(x, x[:, 0].sin(), plain(k, 5))) for k in (user, honest)]
    assert_near(*values)


def test_no_neighbors_give_independent_rows(backend):
    x, y = wave(20)
    expected = log_density(1.4 * torch.eye(20).double(), y)
    assert_near(log_likelihood(StockGP(x, y, plain(matern(), 0))), expected)


def test_named_orderings_and_the_previous_rule(backend):
    x, y = wave(40)
    orders = {}
    for ordering in ("maximin", "random", "coordinate", "none"):
        orders[ordering], neighbors = graph_of(StockGP(x, y, plain(matern(), 4, ordering=ordering)))
        assert torch.equal(neighbors, gpyx.ordered_neighbors(x[orders[ordering]], 4))
    assert torch.equal(orders["maximin"], gpyx.maximin_order(x))
    assert torch.equal(orders["coordinate"], x[:, 0].argsort())
    assert orders["none"].tolist() == sorted(orders["random"].tolist()) != orders["random"].tolist()
    _, neighbors = graph_of(StockGP(x, y, plain(matern(), 3, neighbors="previous")))
    assert neighbors[[1, 30]].tolist() == [[0, -1, -1], [29, 28, 27]]


def test_an_outer_scale_equals_an_inner_one():
    (x, y), new_x = wave(120), wave(9, seed=1)[0]
    outer = kernels.ScaleKernel(plain(matern().base_kernel, 5)).double()
    outer.outputscale = matern().outputscale.detach()
    models = StockGP(x, y, outer), StockGP(x, y, plain(matern(), 5))
    assert_near(*(gradients(log_likelihood(model), model) for model in models))
    actual, expected = (model.eval()(new_x) for model in models)
    assert_near(actual.mean, expected.mean)
    assert_each_near(actual.variance, expected.variance)


def test_fixed_noise_follows_its_row(backend):
    (x, y), noise = wave(80), 0.01 + torch.rand(80).double()

    def evaluate(rows):
        likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise[rows])
        model = StockGP(x[rows], y[rows], plain(matern(), 5), likelihood=likelihood)
        return log_likelihood(model), model.eval()(x[:5] + 0.01).mean

    for pair in zip(evaluate(torch.arange(80)), evaluate(torch.randperm(80)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("kind", [kernels.MaternKernel, kernels.RQKernel])
@pytest.mark.parametrize("batched", ["inputs", "targets", "kernel"])
@pytest.mark.parametrize("t", [6, 520])
def test_a_batch_equals_separate_models(batched, kind, t):
    xs, ys = (torch.stack(parts) for parts in zip(wave(60), wave(60, seed=1), strict=True))
    lengthscales, new_x = torch.tensor([[[0.1, 0.9]], [[0.8, 0.2]]]).double(), wave(t, seed=2)[0]

    def build(member):
        x, lengthscale = (
            xs[member if batched == "inputs" else 0],
            lengthscales[member if batched == "kernel" else 0],
        )
        base = kind(ard_num_dims=2, batch_shape=lengthscale.shape[:-2]).double()
        base.lengthscale = lengthscale
        return StockGP(
            x.expand(*ys[member].shape, 2),
            ys[member],
            plain(base, 5, prediction="multiscale", num_prediction_neighbors=10),
        )

    batch = build(slice(None))
    together, prediction = log_likelihood(batch), batch.eval()(new_x)
    for member in range(2):
        alone = build(member)
        value = log_likelihood(alone)
        assert_near(together[member], value)
        raws = [model.covar_module.base_kernel.raw_lengthscale for model in (batch, alone)]
        by_lengthscale = torch.autograd.grad(together[member], raws[0], retain_graph=True)[0]
        assert_near(by_lengthscale.view(-1, 1, 2).sum(0), torch.autograd.grad(value, raws[1])[0])
        expected = alone.eval()(new_x)
        assert_near(prediction.mean[member], expected.mean)
        assert_each_near(prediction.variance[member], expected.variance)


def test_batched_targets_share_one_factor():
    x, y = wave(900)
    together = log_likelihood(StockGP(x, torch.stack([y, 2 * y]), plain(matern(), 5)))
    assert_near(together[1], log_likelihood(StockGP(x, 2 * y, plain(matern(), 5))))


@pytest.mark.parametrize("name", ["ard", "product", "ignores diag"])
def test_nothing_of_size_n_by_n_is_allocated(name, monkeypatch):
    for solver in ("linear_cg", "lanczos.lanczos_tridiag"):
        monkeypatch.setattr(f"linear_operator.utils.{solver}", None)
    n = 6000
    (x, y), new_x = wave(n), wave(n, seed=1)[0]
    model = StockGP(x, y, plain(BASE_KERNELS[name](), 5))
    with LargestTensor() as largest:
        log_likelihood(model).backward()
        with torch.no_grad():
            prediction = model.likelihood(model.eval()(new_x))
            assert prediction.variance.min() > 0 and prediction.sample().isfinite().all()
    assert n <= largest.elements < n * n / 20


def test_every_tensor_is_made_on_the_device_of_the_inputs():
    (x, y), new_x = wave(100), wave(40, seed=1)[0]
    model = StockGP(x, y, plain(matern(), 5))
    expected = log_likelihood(copy.deepcopy(model))
    with torch.device("meta"):
        value = log_likelihood(model)
        value.backward()
        variance = model.eval()(new_x).variance
    assert_near(value, expected)
    assert (variance > 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ordering": torch.tensor([0, 2, 2])}, "entry 2"),
        ({"ordering": "hilbert"}, "maximin"),
        ({"ordering": torch.arange(4)}, "4 rows"),
        ({"neighbors": torch.tensor([[-1], [1], [0]])}, "Row 1"),
        ({"neighbors": torch.tensor([[-1, -1], [0, -1], [1, 1]])}, "Row 2"),
        ({"num_neighbors": -1}, "negative"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        log_likelihood(StockGP(*wave(3), plain(matern(), **options)))


def test_requests_that_are_too_large_are_refused():
    x, y = wave(100_000)
    with pytest.raises(ValueError, match="fewer neighbours"):
        log_likelihood(StockGP(x, y, plain(matern(), 100_000)))
    with pytest.raises(ValueError, match="limit"):
        plain(matern(), 2)(x).add_jitter(0.1).to_dense()

"""The likelihood through a stock `ExactGP`."""

import copy

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_operator.utils.warnings import NumericalWarning

from gpyx.bridge.means import BasisMean
from gpyx.bridge.mlls import ProfiledMarginalLogLikelihood
from gpyx.fic import statistics
from gpyx.fic.kernel import APPROXIMATIONS, FICKernel
from gpyx.kernels import cross
from gpyx.linalg.low_rank_operator import FICLinearOperator
from tests.fic import dense
from tests.fic.dense import assert_same_with_gradients, matern, small_model
from tests.support import LargestTensor, StockGP, assert_each_near, assert_near, log_likelihood, wave

PAIR = torch.Size([2])


def own_kernel():
    return kernels.ScaleKernel(kernels.RQKernel(ard_num_dims=2)) + kernels.LinearKernel(active_dims=[0])


@pytest.mark.parametrize("approximation", APPROXIMATIONS)
@pytest.mark.parametrize("make_base", [matern, own_kernel])
def test_streamed_loss_and_every_gradient_equal_dense(make_base, approximation, device, monkeypatch):
    monkeypatch.setattr(cross, "CPU_CHUNK_ENTRIES", 1)
    model = small_model(
        520, base=make_base(), device=device, approximation=approximation, learn_inducing_points=True
    )
    kernel, x, y = (
        model.covar_module,
        model.train_inputs[0].requires_grad_(),
        model.train_targets.requires_grad_(),
    )
    expected = dense.log_likelihood(
        kernel.base_kernel, kernel.inducing_points, x, y, model.likelihood.noise, approximation
    )
    assert_same_with_gradients(log_likelihood(model), expected, [x, y, *model.parameters()], 1e-7)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    batched=st.sets(st.sampled_from(["x", "y", "z", "kernel", "noise", "scale"])),
    approximation=st.sampled_from(APPROXIMATIONS),
    n=st.integers(1, 12),
    u=st.integers(1, 5),
)
def test_any_part_may_have_a_batch(batched, approximation, n, u):
    torch.manual_seed(n)

    def shape(name):
        return PAIR if name in batched else torch.Size()

    x, y, z = (
        torch.rand(*shape(name), *size).double() for name, size in [("x", (n, 2)), ("y", (n,)), ("z", (u, 2))]
    )
    base = matern(batch_shape=shape("kernel"))
    kernel = FICKernel(base, z, approximation=approximation, learn_inducing_points=True)
    outer, likelihood = (
        kernels.ScaleKernel(kernel, batch_shape=shape("scale")),
        GaussianLikelihood(batch_shape=shape("noise")),
    )
    model = StockGP(x.requires_grad_(), y.requires_grad_(), outer, likelihood=likelihood)
    for raw in (outer.raw_outputscale, likelihood.raw_noise):
        raw.data.normal_()
    scaled = kernels.ScaleKernel(base, batch_shape=shape("scale"))
    scaled.raw_outputscale = outer.raw_outputscale
    batch = PAIR if batched else ()
    expected = dense.log_likelihood(
        scaled,
        kernel.inducing_points.expand(*batch, -1, -1),
        x.expand(*batch, -1, -1),
        y,
        likelihood.noise,
        approximation,
    )
    actual = log_likelihood(model)
    assert_same_with_gradients(actual, expected, [x, y, *model.parameters()])


def test_the_variational_bound_is_that_of_gpytorch():
    model = small_model(approximation="variational")
    peer = copy.deepcopy(model)
    kernel = peer.covar_module
    peer.covar_module = kernels.InducingPointKernel(
        kernel.base_kernel, kernel.inducing_points, peer.likelihood
    )
    assert_near(log_likelihood(model), log_likelihood(peer))


@pytest.mark.parametrize("basis", ["none", "constant", "linear", "quadratic", torch.sin])
def test_profiled_likelihood_equals_dense_in_one_pass(basis, monkeypatch):
    model = small_model()
    model.mean_module = BasisMean(basis).double()
    passes = []
    forward = statistics._RowStatistics.apply
    monkeypatch.setattr(statistics._RowStatistics, "apply", lambda *args: passes.append(1) or forward(*args))
    actual = log_likelihood(model, ProfiledMarginalLogLikelihood)
    (x,), y, kernel, noise = (
        model.train_inputs,
        model.train_targets,
        model.covar_module,
        model.likelihood.noise,
    )
    columns = model.mean_module.columns(x)
    matrix = dense.covariance(
        kernel.base_kernel, kernel.inducing_points, x, corrected=True
    ) + noise * torch.eye(60)
    solved = torch.linalg.solve(matrix, columns)
    residuals = y - columns @ torch.linalg.solve(columns.mT @ solved, solved.mT @ y)
    expected = dense.log_likelihood(kernel.base_kernel, kernel.inducing_points, x, residuals, noise)
    assert_same_with_gradients(actual, expected, list(model.parameters()))
    assert len(passes) == 1


def test_fixed_noise_follows_its_row():
    (x, y), noise, order = wave(60), 0.01 + torch.rand(60).double(), torch.randperm(60)
    kernel = FICKernel(matern(), x[:9])
    model = StockGP(x[order], y[order], kernel, likelihood=FixedNoiseGaussianLikelihood(noise[order]))
    assert_near(log_likelihood(model), dense.log_likelihood(kernel.base_kernel, x[:9], x, y, noise))


@pytest.mark.parametrize("approximation", ["fic", "variational"])
@pytest.mark.parametrize(("n", "extra"), [(1, 0), (2, 5), (150, 0)])
def test_all_rows_give_the_exact_gp(n, extra, approximation):
    (x, y), x_new, base = wave(n), wave(7, seed=2)[0], matern()
    z = torch.cat([x, x_new[:extra] + 0.1])
    model, exact = StockGP(x, y, FICKernel(base, z, approximation=approximation)), StockGP(x, y, base)
    assert_near(log_likelihood(model), log_likelihood(exact))
    actual, expected = model.eval()(x_new), exact.eval()(x_new)
    assert_near(actual.mean, expected.mean)
    assert_each_near(actual.variance, expected.variance)


def test_no_inducing_points_give_independent_rows():
    model = small_model(u=0)
    deviation = (model.covar_module.base_kernel.outputscale + model.likelihood.noise).sqrt()
    expected = torch.distributions.Normal(0, deviation).log_prob(model.train_targets).sum()
    assert_same_with_gradients(log_likelihood(model), expected, list(model.parameters()))


def test_the_noisy_covariance_is_a_fic_operator():
    model = small_model()
    (x,), kernel = model.train_inputs, model.covar_module
    operator = model.likelihood(model(x)).lazy_covariance_matrix
    matrix = dense.covariance(kernel.base_kernel, kernel.inducing_points, x, corrected=True)
    assert_near(kernel(x).to_dense(), matrix)
    assert_near(
        kernel(x[:5], x).to_dense(), dense.nystrom(kernel.base_kernel, kernel.inducing_points, x[:5], x)
    )
    matrix = matrix + model.likelihood.noise * torch.eye(60)
    for actual, expected in [
        (operator, matrix),
        (operator * 2, 2 * matrix),
        (operator[3:9, 3:9], matrix[3:9, 3:9]),
    ]:
        assert isinstance(actual, FICLinearOperator)
        assert_each_near(actual.diagonal(), expected.diagonal())
        assert_same_with_gradients(
            actual.solve(expected[0] ** 2), expected.inverse() @ expected[0] ** 2, list(model.parameters())
        )


@pytest.mark.parametrize("make_base", [matern, own_kernel])
def test_no_tensor_has_rows_times_points(make_base):
    model = small_model(30_000, 70, base=make_base(), learn_inducing_points=True)
    with LargestTensor() as largest:
        log_likelihood(model).backward()
        assert model.eval()(wave(30_000, seed=3)[0]).variance.min() > 0
    assert largest.elements <= cross.CPU_CHUNK_ENTRIES < 30_000 * 70 / 4


def test_no_tensor_is_made_without_a_device():
    model, x_new = small_model(learn_inducing_points=True), wave(5, seed=2)[0]
    expected = log_likelihood(model), model.eval()(x_new).variance
    with torch.device("meta"):
        value = log_likelihood(model)
        value.backward()
        variance = model.eval()(x_new).variance
    torch.testing.assert_close((value, variance), expected)


def test_chunks_do_not_synchronise(monkeypatch):
    class CountsReads(LargestTensor):
        reads = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.reads += any(name in str(func) for name in ("_local_scalar_dense", "nonzero", "equal"))
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(cross, "CPU_CHUNK_ENTRIES", 1)
    counts = []
    for model in (small_model(300), small_model(3000)):
        with CountsReads() as counter:
            log_likelihood(model).backward()
        counts.append(counter.reads)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("noise", [1e-2, 1e-4, 1e-6])
def test_float32_is_close_to_float64(noise):
    x, y = wave(2000, noise=noise**0.5, dtype=torch.float32)
    likelihood = GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    model = StockGP(x + 500, y, FICKernel(matern(), x[:100] + 500), likelihood=likelihood)
    likelihood.noise = noise
    single = log_likelihood(model)
    assert single.dtype == torch.float32
    assert (model.eval()(x[:200] + 500).lazy_covariance_matrix.diagonal() >= 0).all()
    assert abs(single - log_likelihood(model.double())) < 1e-5 * 2000


def test_a_large_offset_changes_nothing():
    x, y = wave(100)
    x, base = (x * 1024).round() / 1024, matern()
    plain, shifted = (StockGP(x + shift, y, FICKernel(base, x[:20] + shift)) for shift in (0, 1.7e9))
    assert_near(log_likelihood(shifted), log_likelihood(plain))


def test_inducing_points_from_a_list_keep_their_digits():
    for point in (1_700_000_001, 1_700_000_001.5):
        assert FICKernel(kernels.RBFKernel(), [point]).inducing_points.tolist() == [[point]]


def test_repeated_inducing_points_give_the_model_without_them():
    model = small_model()
    expected, kernel = log_likelihood(model), model.covar_module
    kernel.inducing_points = kernel.inducing_points.repeat(2, 1)
    assert_same_with_gradients(log_likelihood(model), expected, list(model.parameters()))


@pytest.mark.parametrize("noise", [1e-10, 0.0])
def test_noise_free_near_duplicates_warn_once_and_interpolate(noise):
    x = torch.linspace(0, 1, 40).double().unsqueeze(-1)
    x = torch.cat([x, x + 1e-9])
    likelihood = FixedNoiseGaussianLikelihood(torch.ones(80))
    model = StockGP(x, (3 * x[:, 0]).sin(), FICKernel(kernels.RBFKernel(), x), likelihood=likelihood)
    likelihood.noise = torch.full((80,), noise).double()
    with pytest.warns(NumericalWarning, match="jitter") as caught:
        value = log_likelihood(model)
    value.backward()
    assert len(caught) == 1
    assert value.isfinite() and all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with pytest.warns(NumericalWarning, match="jitter"):
        assert_near(model.eval()(x[:30] + 0.01).mean, (3 * (x[:30, 0] + 0.01)).sin(), 1e-5)


def test_active_dims_on_the_wrapper_and_on_the_base():
    (x, y), base = wave(40, 3), matern()
    expected = log_likelihood(StockGP(x[:, [2, 0]], y, FICKernel(base, x[:6, [2, 0]])))
    inner = kernels.AdditiveKernel(copy.deepcopy(base))
    inner.kernels[0].active_dims = torch.tensor([2, 0])
    for kernel in [
        FICKernel(base, x[:6], active_dims=[2, 0]),
        FICKernel(base, x[:6, [2, 0]], active_dims=[2, 0]),
        FICKernel(inner, x[:6]),
    ]:
        assert_near(log_likelihood(StockGP(x, y, kernel)), expected)


def test_deep_kernel_gradients_equal_dense():
    x, y = wave(50, 5)
    network = torch.nn.Sequential(torch.nn.Linear(5, 2), gpytorch.utils.grid.ScaleToBounds(-1, 1))
    kernel = FICKernel(matern(), 2 * torch.rand(7, 2) - 1, learn_inducing_points=True)
    model = StockGP(x, y, kernel, network=network)
    expected = dense.log_likelihood(
        kernel.base_kernel, kernel.inducing_points, network(x), y, model.likelihood.noise
    )
    assert_same_with_gradients(log_likelihood(model), expected, list(model.parameters()))


def test_half_precision_features():
    x, y = wave(200, 5, dtype=torch.float32)
    model = StockGP(x, y, FICKernel(matern(), torch.randn(7, 2)), network=torch.nn.Linear(5, 2))
    with torch.autocast("cpu"):
        value, features, new_features = log_likelihood(model), model.network(x), model.network(x[:9])
        prediction = model.eval()(x[:9])
        variance = prediction.variance
    value.backward()
    assert features.dtype == torch.bfloat16 and model.network.weight.grad.any()
    widened = StockGP(features.detach().float(), y, model.covar_module)
    assert_near(value, log_likelihood(widened), 1e-5)
    expected = widened.eval()(new_features.float())
    assert_near(prediction.mean, expected.mean, 1e-5)
    assert_each_near(variance, expected.variance, 1e-5)


def test_indexing_a_batch_of_inducing_points():
    x, z = wave(6)[0], torch.rand(2, 4, 2).double()
    kernel = FICKernel(matern(), z, learn_inducing_points=True)
    assert_near(kernel[1](x).to_dense(), kernel(x).to_dense()[1])
    assert_near(kernel.expand_batch(torch.Size([3, 2]))(x).to_dense()[2], kernel(x).to_dense())


def test_refusals():
    x, y = wave(20)
    broken = x.clone()
    broken[3, 1] = torch.nan
    kernel = FICKernel(matern(), x[:4])
    for work, message in [
        (lambda: FICKernel(matern(), broken), "Row 3 of inducing_points"),
        (lambda: FICKernel(matern(), x, approximation="fitc"), "must be one of"),
        (lambda: FICKernel(matern(), torch.zeros(100_000, 2)), "above the limit"),
        (lambda: log_likelihood(StockGP(x, broken[:, 1], kernel)), "Row 3 of the targets"),
        (lambda: log_likelihood(StockGP(x[:, :1], y, kernel)), "1 columns"),
        (lambda: log_likelihood(StockGP(x, y, kernel + matern())), "Compose inside"),
        (lambda: log_likelihood(StockGP(x, y, matern() * kernel)), "Compose inside"),
        (lambda: kernel(torch.zeros(1_000_000, 2)).to_dense(), "above the limit"),
        (lambda: kernel(torch.zeros(1_000_000, 2)).add_jitter().to_dense(), "above the limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            work()

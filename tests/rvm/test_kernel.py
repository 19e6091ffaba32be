import copy
import io
import pickle

import gpytorch
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from hypothesis import given, settings
from hypothesis import strategies as st

import gpyx
from tests.rvm.helpers import dense_covariance, dense_design, dense_evidence, rbf, rms, sinc, stock, train
from tests.support import (
    LargestTensor,
    StockGP,
    assert_covariance_near,
    assert_each_near,
    assert_near,
    load_reference,
    log_likelihood,
    wave,
)


@pytest.mark.parametrize("name", ["fastrvm", "fastrvm_bias", "sklearn_rvm", "sklearn_rvm_bias"])
def test_reference_posterior_predictions_and_evidence(name):
    """The files hold outputs of fastrvm 0.1.5 and sklearn-rvm 0.1.1."""
    case, tolerance = load_reference(f"rvm_{name}"), 1e-5 if "fast" in name else 1e-6
    x, bias, index = case["x_train"], bool(case["has_bias"]), case["relevance_index"]
    model = stock(x, case["y_train"], rbf(case["lengthscale"]), bias=bias, variance="textbook")
    index = torch.cat([index, torch.tensor([len(x)])]) if bias else index
    model.covar_module.prior.keep(index, case["alpha"])
    model.likelihood.precision = 1 / case["noise"]
    assert_near(log_likelihood(model), case["log_evidence"], tolerance)
    prediction = model.likelihood(model.eval()(case["x_test"]))
    assert_near(prediction.mean, case["pred_mean"], tolerance)
    assert_each_near(prediction.variance, case["pred_var_y"], tolerance)

    noise, order = case["noise"].expand(len(x)), index.argsort()
    posterior = model.covar_module.condition(x, noise, x.new_ones(()), case["y_train"].unsqueeze(-1))
    assert_near(posterior.mean[:, 0], case["weights"][order], tolerance)
    if "weight_cov" in case:
        assert_near(posterior.root @ posterior.root.mT, case["weight_cov"][order][:, order], tolerance)


@pytest.mark.parametrize(
    "base", [RBFKernel(ard_num_dims=2), ScaleKernel(MaternKernel(0.5)), PeriodicKernel() + LinearKernel()]
)
def test_evidence_and_gradients_match_dense_algebra(base, device):
    x, y = (part.to(device) for part in wave(30))
    model = stock(x, y, copy.deepcopy(base), x[:12] + 0.01)
    model.covar_module.prior.alpha = (torch.rand(13) + 0.1).index_fill(0, torch.tensor([2, 5]), torch.inf)
    actual, expected = log_likelihood(model), dense_evidence(model)
    assert_near(actual, expected)
    gradients = (torch.autograd.grad(value, list(model.parameters())) for value in (actual, expected))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair, 1e-7)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.integers(1, 8), st.booleans(), st.floats(0, 1), st.integers(0, 99))
def test_predictions_match_dense_algebra(n, num_centers, bias, pruned, seed):
    torch.manual_seed(seed)
    (x, y), (points, _) = wave(n, seed=seed), wave(num_centers + 4, seed=seed + 1)
    model = stock(x, y, rbf(0.4), points[4:], bias=bias, variance="textbook")
    kernel, size = model.covar_module, num_centers + bias
    kernel.prior.alpha = torch.randn(size).exp().masked_fill(torch.rand(size) < pruned, torch.inf)
    cross = kernel(points[:4], x).to_dense()
    gain = torch.linalg.solve(dense_covariance(model), cross.mT).mT
    new = dense_design(kernel, points[:4])
    assert_near(kernel(points[:4], diag=True), new.square() @ kernel.prior.variance)
    assert_near(log_likelihood(model), dense_evidence(model))
    prediction = model.eval()(points[:4])
    assert_near(prediction.mean, gain @ y)
    assert_covariance_near(
        prediction.covariance_matrix, (new * kernel.prior.variance) @ new.mT - gain @ cross.mT
    )


def test_prior_density_and_samples_respect_the_mask():
    prior = gpyx.ARDPrior(3).double()
    prior.alpha = torch.tensor([4.0, torch.inf, 0.25])
    weights = torch.tensor([0.3, 0.0, -1.0], dtype=torch.float64)
    expected = torch.distributions.Normal(0.0, weights.new_tensor([0.5, 2.0])).log_prob(weights[::2]).sum()
    assert isinstance(prior, gpytorch.priors.Prior)
    assert_near(prior.log_prob(weights), expected)
    assert_each_near(prior.rsample((20_000,)).std(0), weights.new_tensor([0.5, 0.0, 2.0]), 0.02)
    with pytest.raises(ValueError, match="positive"):
        prior.alpha = -1.0


def test_batches_equal_separate_models():
    x, y = wave(20)
    targets, lengthscales, alpha = torch.stack([y, y.flip(0)]), [0.3, 0.6], torch.rand(2, 21) + 0.1
    alpha[0, :15] = alpha[1, 10:18] = torch.inf
    base = rbf(torch.tensor(lengthscales, dtype=x.dtype).view(2, 1, 1), batch_shape=torch.Size([2]))
    batched = stock(x, targets, base)
    batched.covar_module.prior.alpha = alpha
    evidence, prediction = log_likelihood(batched), batched.eval()(2 * x[:5])
    for i, lengthscale in enumerate(lengthscales):
        single = stock(x, targets[i], rbf(lengthscale))
        single.covar_module.prior.alpha = alpha[i]
        assert_near(evidence[i], log_likelihood(single))
        assert_near(prediction.mean[i], single.eval()(2 * x[:5]).mean)
        assert_each_near(prediction.variance[i], single(2 * x[:5]).variance)
        assert_near(batched.covar_module[i](x).to_dense(), single.covar_module(x).to_dense())


def test_a_stock_adam_loop_ends_sparse_and_its_checkpoints_predict_the_same(device):
    x, y = (part.float().to(device) for part in sinc())
    model, grid = train(stock(x, y, RBFKernel()), 80), x + 0.05
    expected = model(grid)
    assert len(model.covar_module.relevance_index) <= 10
    assert rms(expected.mean - torch.sinc(grid[:, 0] / torch.pi)) < 0.05
    assert 0.07 < model.likelihood.noise.sqrt() < 0.13

    torch.save(model.state_dict(), file := io.BytesIO())
    fresh = stock(x, y, RBFKernel())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for clone in (fresh.eval(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(grid).mean, expected.mean)
        assert torch.equal(clone(grid).variance, expected.variance)


def test_the_mask_moves_only_with_an_optimiser_and_recovers_from_empty():
    model = stock(*sinc(), rbf(2.0))
    assert len({log_likelihood(model).item() for _ in range(12)}) == 1
    assert train(stock(*sinc(), rbf(2.0), prune_every=None), 12).covar_module.prior.active.all()
    model.covar_module.prior.alpha = torch.inf
    assert len(train(model, 30).covar_module.relevance_index) >= 2


@pytest.mark.parametrize("autocast", [False, True])
def test_a_feature_network_trains_with_centres_that_follow_it(autocast):
    x = torch.randn(500, 6)
    y = (x[:, 0] + x[:, 1]).sin() + 0.1 * torch.randn(500)
    kernel, network = gpyx.RVMKernel(RBFKernel(), range(0, 400, 4)), torch.nn.Linear(6, 2)
    model = StockGP(x[:400], y[:400], kernel, likelihood=gpyx.RVMLikelihood(), network=network)
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        prediction = train(model, 70)(x[400:])
    assert prediction.mean.dtype == torch.float32
    assert rms(prediction.mean - y[400:]) < 0.16
    assert len(kernel.relevance_index) < 25


def test_many_centres_need_no_square_matrix():
    x, y = wave(2000)
    model = stock(x, y, rbf(0.3))
    with LargestTensor() as largest:
        log_likelihood(model).backward()
        model.eval()(x[:10])
    assert largest.elements <= 2000 * 520


def test_no_tensor_is_made_on_the_default_device():
    x, y = sinc(n=40)
    model, regressor = stock(x, y, rbf(2.0)), gpyx.RVM(x, y)
    classifier = gpyx.RVM(x, (3 * y).round().clamp(0, 2), likelihood="categorical")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with torch.device("meta"):
        for _ in range(7):
            (-log_likelihood(model)).backward()
            optimizer.step()
        gpyx.ReestimationSolver(model).step()
        gpyx.SequentialSolver(model, max_entries=400).solve()
        outputs = [model.eval()(x + 1).variance]
        for ready in (regressor, classifier):
            gpyx.fit(ready)
            outputs.append(ready.predict(x).variance)
    assert all(output.isfinite().all() for output in outputs)


def test_refusals():
    x, y = wave(10)
    with pytest.raises(ValueError, match=r"centers=range"):
        log_likelihood(stock(x, y, rbf(1.0), x[:, :1]))
    with pytest.raises(ValueError, match="beyond the 10 training rows"):
        log_likelihood(stock(x, y, rbf(1.0), range(11)))
    with pytest.raises(ValueError, match="Row 3 of centers"):
        gpyx.RVMKernel(rbf(1.0), x.index_fill(0, torch.tensor([3]), torch.nan))
    with pytest.raises(ValueError, match="Row 2 of the targets"):
        gpyx.SequentialSolver(stock(x, y.index_fill(0, torch.tensor([2]), torch.nan), rbf(1.0))).solve()
    with pytest.raises(ValueError, match="Compose inside"):
        log_likelihood(StockGP(x, y, gpyx.RVMKernel(rbf(1.0), x) + rbf(1.0)))
    with pytest.raises(TypeError, match="RVMKernel"):
        gpyx.SequentialSolver(StockGP(x, y, rbf(1.0))).solve()


def test_a_profiled_trend_and_fit_work_with_the_kernel():
    x, y = sinc()
    slopes = []
    for slope in 0.0, 0.5:
        kernel = gpyx.RVMKernel(rbf(2.0), x[::4], bias=False)
        model = StockGP(x, y + slope * x[:, 0], kernel, mean=gpyx.BasisMean("linear"))
        assert gpyx.fit(model, tolerance=0.1).converged
        slopes.append(model.mean_module.beta[1])
    assert abs(slopes[1] - slopes[0] - 0.5) < 1e-4
    assert kernel.prior.active.all()
    gpyx.SequentialSolver(model).solve()
    assert len(kernel.relevance_index) <= 10
    assert rms(model(x[1:]).mean - model.train_targets[1:]) < 0.11


def test_a_ready_made_model_is_an_ordinary_one():
    x, y = sinc()
    model = gpyx.RVM(x, y + 2)
    result = gpyx.fit(model)
    expected, actual = model.predict(2 * x), model.likelihood(model(2 * x))
    assert_near(actual.mean, expected.mean)
    assert_each_near(actual.variance, expected.variance)
    assert_near(log_likelihood(model), x.new_tensor(result.log_likelihood))

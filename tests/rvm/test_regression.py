import copy
import io
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RQKernel, ScaleKernel
from sklearn.datasets import make_friedman1

import gpyx
from gpyx.fitting.optimizer import Optimizer
from gpyx.rvm.novelty import MIN_LANDMARKS
from gpyx.rvm.search.problems import Observations
from gpyx.rvm.search.tuning import ProfiledEvidence
from tests.draws import draw
from tests.rvm.helpers import coverage, dense_design, dense_evidence, fitted, rbf, rms, sinc
from tests.support import LargestTensor, assert_each_near, assert_near, wave


def sine(n, low, high, seed):
    generator = np.random.default_rng(seed)
    x = generator.uniform(low, high, n)
    return torch.from_numpy(x), torch.from_numpy(np.sin(x) + 0.1 * generator.normal(size=n))


def test_tippings_sinc_figures():
    grid = torch.linspace(-10, 10, 1000, dtype=torch.float64)
    models = [fitted(*sinc(seed)) for seed in range(100)]
    assert np.mean([rms(model.predict(grid).mean - torch.sinc(grid / np.pi)) for model in models]) <= 0.035
    assert np.mean([len(model.relevance_index) for model in models]) <= 8


def test_friedman_with_learned_input_scales():
    x_test, truth = make_friedman1(1000, random_state=1000)
    models = [fitted(*make_friedman1(240, noise=1.0, random_state=seed)) for seed in range(6)]
    assert np.mean([np.mean((model.predict(x_test).mean.numpy() - truth) ** 2) for model in models]) <= 0.4


def test_intervals_cover_inside_and_outside_the_data():
    models = [fitted(*sine(200, -5, 5, seed)) for seed in range(5)]
    for (low, high), (least, most) in {(-5, 5): (0.92, 0.98), (5, 7): (0.9, 1), (5, 25): (0.9, 1)}.items():
        x, y = sine(1000, low, high, 99)
        assert least <= np.mean([coverage(model.predict(x), y) for model in models]) <= most


def test_the_default_variance_is_the_textbook_one_among_the_data_and_grows_in_a_gap():
    x, y = sine(400, -20, 20, 0)
    x, y, gap = x[x.abs() > 8], y[x.abs() > 8], torch.tensor([0.0, 60.0])
    default, textbook = fitted(x, y), fitted(x, y, variance="textbook")
    inner = x[(x.abs() - 14).abs() < 5]
    assert_each_near(default.predict(inner).variance, textbook.predict(inner).variance)
    assert_near(default.predict(gap).mean, textbook.predict(gap).mean)
    assert (default.predict(gap, noise=False).variance > 0.4).all()
    assert textbook.predict(gap, noise=False).variance[1] < 0.1


def test_a_periodic_kernel_stays_sure_outside_the_data():
    kernel = PeriodicKernel()
    kernel.period_length = 2 * np.pi
    assert fitted(*sine(200, -5, 5, 0), kernel, learn_kernel=False).predict([40.0]).variance < 0.02


def test_attributes_reproduce_the_prediction_and_the_evidence(device):
    x, y = (part.to(device) for part in sinc())
    model = gpyx.RVM(x, y + 3)
    result = gpyx.fit(model)
    design = dense_design(model.covar_module, x)[:, [*model.relevance_index.tolist(), -1]]
    assert isinstance(model.likelihood, gpyx.RVMLikelihood)
    assert model.alpha.shape == model.weights.shape
    assert_near(design @ model.weights, model.predict(x).mean)
    assert abs(result.log_likelihood - dense_evidence(model)) < 1e-6


def test_the_gradient_by_the_kernel_is_that_of_the_profiled_evidence():
    x, y = wave(60)
    kernel = gpyx.RVMKernel(rbf([0.3, 0.5], ard_num_dims=2), x)
    with torch.no_grad():
        problem = Observations(x, y).problem(kernel.design(x, torch.arange(61)))
        start = problem.at(torch.arange(20), torch.ones(20).double())
    evidence = ProfiledEvidence(problem, lambda index: kernel.basis(index)(x), start)
    value, model = evidence(), gpyx.RVM(x, y, kernel.base_kernel)
    model.mean_module.constant = 0.0
    model.covar_module.prior.keep(evidence.best.index, 1 / evidence.best.variances)
    model.likelihood.precision = 1 / evidence.best.noise
    expected, raw = dense_evidence(model), kernel.base_kernel.raw_lengthscale
    assert_near(value, expected)
    assert_near(*torch.autograd.grad(value, raw), *torch.autograd.grad(expected, raw), 1e-7)


def test_prediction_touches_few_training_rows_and_is_differentiable():
    x, y = wave(400)
    model, points = fitted(x, y), (1.5 * x[:50]).requires_grad_()
    model.predict(x[:1])
    with LargestTensor() as largest:
        prediction = model.predict(points)
    assert largest.elements <= MIN_LANDMARKS**2 < 50 * len(x)
    assert prediction.sample(3).shape == (3, 50)
    assert torch.autograd.gradcheck(lambda at: model.predict(at).variance, points[:6], atol=1e-4)


@pytest.mark.parametrize(
    ("x_scale", "x_shift", "y_scale", "y_shift"),
    [(1, 0, 1e6, 0), (1, 0, 1e-6, 0), (1, 0, 1, 1e6), ([1e-6, 1e6], 0, 1, 0), (1e3, 1.7e9, 1, 0)],
)
def test_units_do_not_matter(x_scale, x_shift, y_scale, y_shift):
    (x, y), points = wave(80), wave(20, seed=1)[0] * 1.3
    expected, x_scale = fitted(x, y).predict(points), x.new_tensor(x_scale)
    actual = fitted(x * x_scale + x_shift, y * y_scale + y_shift).predict(points * x_scale + x_shift)
    assert_near((actual.mean - y_shift) / y_scale, expected.mean, 1e-3)
    assert_each_near(actual.variance / y_scale**2, expected.variance, 1e-3)


def test_input_as_users_hold_it():
    x, y = wave(60)
    expected = fitted(x, y)
    frame = pd.DataFrame(torch.cat([x[:1], x]).numpy(), columns=["a", "b"])
    with pytest.warns(UserWarning, match="Left out 1 of 61"):
        model = fitted(frame, [[np.nan], *y.unsqueeze(-1).tolist()])
    assert torch.equal(model.relevance_index, expected.relevance_index + 1)
    assert_near(model.predict(frame[["b", "a"]][1:]).mean, expected.predict(x).mean)
    assert model.predict(np.empty((0, 2))).variance.shape == (0,)
    with pytest.raises(ValueError, match="3 columns"):
        model.predict(np.ones((2, 3)))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("y", [[0.0] * 20, [7.0] * 20, [3.0], [1.0, 2.0]])
def test_degenerate_targets_give_a_finite_prediction(y, bias):
    prediction = fitted(np.arange(len(y)), y, bias=bias).predict([0.5, 100.0])
    assert prediction.variance.isfinite().all() and (prediction.variance > 0).all()
    assert not bias or (prediction.mean - np.mean(y)).abs().max() < 0.51


@pytest.mark.parametrize(("n", "d"), [(200, 2), (200, 1), (1500, 5)])
def test_pure_noise_is_not_fitted(n, d):
    x, _ = wave(n, d)
    model = fitted(x, torch.randn(n))
    assert model.predict(x).mean.std() < 0.1
    assert 0.85 < model.noise.sqrt() < 1.15


def test_noise_free_data_are_interpolated():
    x = torch.linspace(0, 6, 80, dtype=torch.float64)
    assert rms(fitted(x, x.sin()).predict(x[1:] - 0.03).mean - (x[1:] - 0.03).sin()) < 1e-3
    for noise in (1e-10, 0.0):
        assert rms(fitted(x, x.sin(), noise=noise).predict(x).mean - x.sin()) < 1e-3


def test_repeated_rows_and_a_constant_column():
    x, y = (torch.cat(parts) for parts in zip(sinc(0), sinc(1), strict=True))
    model = fitted(torch.cat([x, torch.ones_like(x)], -1), y)
    assert 0.085 < model.noise.sqrt() < 0.115
    assert len(x[model.relevance_index].unique()) == len(model.relevance_index)


@pytest.mark.parametrize("lengthscale", [2e-3, 2e3])
def test_fit_recovers_from_a_poor_lengthscale(lengthscale):
    assert 0.08 < fitted(*sinc(), rbf(lengthscale)).noise.sqrt() < 0.12


def test_a_fast_oscillation_is_found():
    assert fitted(*sine(600, -60, 60, 0)).noise.sqrt() < 0.12


@pytest.mark.parametrize("kernel", [ScaleKernel(MaternKernel(1.5)), RQKernel(), LinearKernel() + rbf(1.0)])
def test_other_kernels_and_centres(kernel):
    x, y = sinc()
    model = fitted(x, y, copy.deepcopy(kernel), centers=np.linspace(-10, 10, 31))
    assert model.relevance_index.max() < 31
    assert rms(model.predict(x).mean - torch.sinc(x[:, 0] / np.pi)) < 0.06


def test_a_prior_on_the_kernel_counts():
    kernel = rbf(1.0, lengthscale_prior=gpytorch.priors.NormalPrior(1.2, 0.01))
    fitted(*sinc(), kernel)
    assert abs(kernel.lengthscale - 1.2) < 0.05


def test_a_design_gives_sparse_linear_regression():
    design = torch.randn(150, 40, dtype=torch.float64)
    design[:, 39] = design[:, 3]
    model = fitted(design, 2 * design[:, 3] - design[:, 17] + 4 + 0.05 * torch.randn(150), "design")
    weights = torch.zeros(40).double().index_copy(0, model.relevance_index, model.weights[:-1])
    assert abs(weights[3] + weights[39] - 2) < 0.02 and abs(weights[17] + 1) < 0.02
    assert (weights.abs() > 0.02).sum() <= 3
    assert abs(model.weights[-1] - 4) < 0.02


def test_noise_follows_its_row():
    x, y = sinc()
    is_bad, order = torch.arange(100) % 3 == 0, torch.randperm(100)
    y, noise = y + 5 * is_bad * torch.randn(100), 0.01 + 25.0 * is_bad
    model = fitted(x[order], y[order], noise=noise[order])
    assert rms(model.predict(x, noise=False).mean - torch.sinc(x[:, 0] / np.pi)) < 0.07


def test_single_precision_and_casts():
    x, y = sinc()
    expected, model = fitted(x, y).predict(x), fitted((x / 20 + 500.5).float(), y.float())
    for dtype in (torch.float32, torch.float64):
        prediction = model.to(dtype).predict(x / 20 + 500.5)
        assert prediction.mean.dtype == dtype
        assert_near(prediction.mean.double(), expected.mean, 0.02)
        assert (prediction.variance > 0).all()


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli", "categorical"])
def test_checkpoints_predict_the_same(likelihood):
    x, y = wave(80)
    y = y if likelihood == "gaussian" else y > 0
    model, fresh = fitted(x, y, likelihood=likelihood), gpyx.RVM(x, y, likelihood=likelihood)
    expected = model.predict(2 * x)
    fresh.predict(x)
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for clone in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone.predict(2 * x).mean, expected.mean)
        assert torch.equal(clone.predict(2 * x).variance, expected.variance)


def test_new_training_data_leave_no_stale_cache():
    x, y = sinc()
    model = fitted(x, y)
    before = model.predict(x).mean
    model.set_train_data(x[::2], 1 - y[::2], strict=False)
    assert not torch.allclose(model.predict(x).mean, before)
    gpyx.fit(model)
    assert rms(model.predict(x).mean - 1 + before) < 0.06


@pytest.mark.parametrize("last_step", [1, 12, -1])
def test_an_interrupted_fit_leaves_a_usable_model(last_step, monkeypatch):
    x, y = wave(200)
    last_step %= gpyx.fit(gpyx.RVM(x, y)).num_steps

    def interrupt(optimizer, objective):
        optimizer.num_steps += 1
        if optimizer.num_steps > last_step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Optimizer, "count_step", interrupt)
    model = gpyx.RVM(x, y)
    with pytest.raises(KeyboardInterrupt):
        gpyx.fit(model)
    assert coverage(model.predict(x), y) > 0.9
    assert rms(model.predict(x).mean - y) < 0.15
    assert model.covar_module.prior.log_alpha.requires_grad


def test_many_rows_are_streamed():
    x, y = wave(5000)
    with LargestTensor() as largest:
        model = fitted(x, y, max_entries=400_000)
    assert largest.elements <= 800_000
    assert 0.095 < model.noise.sqrt() < 0.105


def test_the_default_cap_warns(monkeypatch):
    monkeypatch.setattr("gpyx.models.rvm.DEFAULT_MAX_VECTORS", 3)
    with pytest.warns(UserWarning, match="Raise max_vectors"):
        fitted(*wave(100))


def test_a_learned_kernel_does_not_spend_vectors_on_noise():
    counts, noises = [], []
    for seed in range(6):
        torch.manual_seed(seed)
        x = torch.rand(200, 6).double()
        gpyx.fit(
            model := gpyx.RVM(
                x, draw(MaternKernel(0.5), 1.5 * x) + torch.randn(200), MaternKernel(0.5, ard_num_dims=6)
            )
        )
        counts.append(len(model.relevance_index))
        noises.append(model.noise.item())
    assert np.mean(counts) < 25 and np.mean(noises) > 0.7

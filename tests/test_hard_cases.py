"""Ordinary but awkward input, through every ready-made model."""

import copy
import io
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from linear_operator.utils.warnings import NumericalWarning

import gpyx
from gpyx.models.fitting import Optimizer
from tests.support import StockGP, assert_near, log_likelihood, wave

MODELS = {
    "response": (gpyx.VecchiaGP, {"num_neighbors": 10}),
    "sgv": (gpyx.VecchiaGP, {"num_neighbors": 10, "variant": "sgv"}),
    "latent": (gpyx.VecchiaGP, {"num_neighbors": 10, "variant": "latent"}),
    "grouped": (gpyx.VecchiaGP, {"num_neighbors": 8, "neighbors": "grouped"}),
    "mra": (gpyx.VecchiaGP, {"num_neighbors": 25, "neighbors": "mra", "variant": "latent"}),
    "mesh": (gpyx.VecchiaGP, {"num_neighbors": 20, "neighbors": "mesh"}),
    "fic": (gpyx.FICGP, {"num_inducing": 30}),
    "rvm": (gpyx.RVM, {}),
}
X, Y = wave(120)
NEW_X, TRUTH = wave(40, noise=0, seed=1)


@pytest.fixture(params=MODELS, scope="module")
def build(request):
    kind, options = MODELS[request.param]
    return lambda *arguments, **more: kind(*arguments, **options, **more)


@pytest.fixture(scope="module")
def clean(build):
    """A fitted model that tests copy before they change it, and its result."""
    model = build(X, Y)
    return model, gpyx.fit(model)


def fitted(build, *arguments, **options):
    model = build(*arguments, **options)
    gpyx.fit(model)
    return model


def assert_same(actual, expected, tolerance=1e-6):
    assert_near(actual.mean, expected.mean, tolerance)
    assert_near(actual.variance, expected.variance, tolerance)


def error_of(model, new_x=NEW_X, truth=TRUTH):
    prediction = model.predict(new_x)
    assert prediction.variance.isfinite().all() and (prediction.variance >= 0).all()
    return (prediction.mean - truth).square().mean().sqrt()


@pytest.mark.parametrize(
    ("x_scale", "x_shift", "y_scale", "y_shift"),
    [(1e6, 0, 1e-6, 0), (1e-6, 0, 1e6, 0), ([1e-4, 1e4], 0, 1, 1e6), (1e3, [1.7e9, 5e6], 1, 0)],
)
def test_units_and_offsets_do_not_change_the_fit(build, clean, x_scale, x_shift, y_scale, y_shift):
    (reference, result), x_scale, x_shift = clean, *map(torch.from_numpy, map(np.array, (x_scale, x_shift)))
    model = build(X * x_scale + x_shift, Y * y_scale + y_shift)
    assert gpyx.fit(model).log_likelihood + len(Y) * np.log(y_scale) == pytest.approx(
        result.log_likelihood, abs=0.05
    )
    actual, expected = model.predict(NEW_X * x_scale + x_shift), reference.predict(NEW_X)
    assert_near((actual.mean - y_shift) / y_scale, expected.mean, 2e-3)
    assert_near(actual.variance / y_scale**2, expected.variance, 1e-2)


def test_single_precision_far_from_the_origin(build, clean):
    model = fitted(build, (X + 500).float(), Y.float())
    assert model.predict((NEW_X + 500).float()).mean.dtype == torch.float32
    assert error_of(model, (NEW_X + 500).float()) < 1.2 * error_of(clean[0])


def test_casting_after_the_fit(clean):
    model, expected = copy.deepcopy(clean[0]), clean[0].predict(NEW_X)
    assert_same(model.float().predict(NEW_X), expected, 1e-3)
    loss = gpyx.ProfiledMarginalLogLikelihood(model.likelihood, model)
    single = loss(model.train()(*model.train_inputs), model.train_targets)
    assert abs(single - loss(model.double()(*model.train_inputs), model.train_targets)) < 1e-3
    assert_same(model.to("cpu").predict(NEW_X), expected, 1e-3)


def test_every_site_seen_twice(build):
    x, truth = (part.repeat(2, *[1] * (part.dim() - 1)) for part in wave(100, noise=0))
    assert 0.08 < fitted(build, x, truth + 0.1 * torch.randn(200)).noise.sqrt() < 0.12


def test_prediction_at_training_repeated_single_and_no_points(clean):
    model = clean[0]
    assert_same(model.predict(X), model.predict(X + 1e-9), 1e-4)
    repeated = model.predict(NEW_X[[3, 1, 3]])
    assert_near(repeated.mean[0], repeated.mean[2], 1e-5)
    assert (repeated.mean[1] - model.predict(NEW_X[1:2]).mean).abs() < 0.03
    nothing = model.predict(NEW_X[:0])
    assert nothing.mean.shape == nothing.variance.shape == (0,) and nothing.sample(2).shape == (2, 0)


@pytest.mark.parametrize("layout", ["grid", "collinear", "constant column"])
def test_degenerate_layouts_work_and_repeat(build, layout):
    line = torch.linspace(0, 1, 100).double()
    x = {
        "grid": torch.cartesian_prod(line[::11], line[::11]),
        "collinear": torch.stack([line, 2 * line], 1),
        "constant column": torch.stack([line, 0 * line + 7], 1),
    }[layout]
    truth = (5 * x[:, 0]).sin()
    y = truth + 0.1 * torch.randn(100)
    first, second = fitted(build, x, y), fitted(build, x, y)
    assert error_of(first, x, truth) < 0.07
    assert torch.equal(first.predict(x).mean, second.predict(x).mean)


@pytest.mark.parametrize("n", [1, 2])
def test_one_or_two_rows(build, n):
    assert error_of(fitted(build, X[:n], Y[:n])) < 2


@pytest.mark.parametrize("form", ["lists", "frame", "column y", "read-only and strided"])
def test_containers_give_the_clean_result(build, clean, form):
    strided = np.asfortranarray(X.numpy()[::-1].copy())[::-1]
    strided.flags.writeable = False
    x, y = {
        "lists": (X.tolist(), Y.tolist()),
        "frame": (
            pd.DataFrame(X.numpy(), columns=["east", "north"], index=range(240, 0, -2)),
            pd.Series(Y.numpy()),
        ),
        "column y": (X.numpy(), Y.numpy()[:, None]),
        "read-only and strided": (strided, Y.numpy().repeat(2)[::2]),
    }[form]
    new_x = (
        pd.DataFrame(NEW_X.numpy()[:, ::-1], columns=["north", "east"]) if form == "frame" else NEW_X.numpy()
    )
    assert_same(fitted(build, x, y).predict(new_x), clean[0].predict(NEW_X))


def test_flat_integer_arrays(build):
    x = np.arange(40)
    y = (20 * np.sin(x / 5) + x % 3).astype(int)
    assert_same(
        fitted(build, x, y).predict([3, 50]),
        fitted(build, x[:, None] * 1.0, y * 1.0).predict([[3.0], [50.0]]),
    )


def test_missing_targets_are_left_out_and_counted(build, clean):
    with pytest.warns(UserWarning, match="3 of 123"):
        model = build(torch.cat([NEW_X[:3], X]), torch.cat([torch.full((3,), torch.nan), Y]))
    gpyx.fit(model)
    assert_same(model.predict(NEW_X), clean[0].predict(NEW_X))


def test_bad_input_is_refused_by_row(build, clean):
    for value in (torch.nan, torch.inf):
        bad = X.index_fill(0, torch.tensor([17, 90]), value)
        for attempt in lambda bad=bad: build(bad, Y), lambda bad=bad: clean[0].predict(bad):
            with pytest.raises(ValueError, match="Row 17"):
                attempt()
    with pytest.raises(ValueError, match="120 rows"):
        build(X, Y[:-1])
    with pytest.raises(ValueError, match="columns"):
        clean[0].predict(torch.rand(4, 3))


@pytest.mark.parametrize("level", [0.0, 3.5])
def test_constant_targets(build, level):
    with warnings.catch_warnings(action="ignore", category=NumericalWarning):
        assert error_of(fitted(build, X, torch.full_like(Y, level)), truth=level) < 1e-6


def test_pure_noise(build):
    model = fitted(build, X, torch.randn(120).double())
    assert error_of(model, truth=0) < 0.45 and 0.6 < model.predict(NEW_X).variance.mean() < 1.5


@pytest.mark.parametrize("noise", [None, 1e-10])
def test_noise_free_data_with_a_smooth_kernel_and_near_duplicates(build, noise):
    x = torch.cat([X[:80], X[:20] + 1e-9])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = fitted(build, x, x.sum(-1).sin(), ScaleKernel(RBFKernel()), noise=noise)
    assert len(caught) <= 1
    with warnings.catch_warnings(action="ignore", category=NumericalWarning):
        assert error_of(model, truth=NEW_X.sum(-1).sin()) < 0.01


@pytest.mark.parametrize("lengthscale", [3e-4, 300.0])
def test_a_far_starting_lengthscale_is_recovered_from(build, lengthscale):
    kernel = ScaleKernel(MaternKernel(2.5))
    kernel.base_kernel.lengthscale = lengthscale
    assert error_of(fitted(build, X, Y, kernel)) < 0.1


def test_row_noise_follows_its_row(build):
    noise, rows = torch.where(X[:, 0] > 0.5, 1.0, 0.01).double(), torch.randperm(120)
    y = Y + (X[:, 0] > 0.5) * torch.randn(120)
    is_quiet = NEW_X[:, 0] < 0.45
    for order in torch.arange(120), rows:
        prediction = fitted(build, X[order], y[order], noise=noise[order]).predict(
            NEW_X[is_quiet], noise=False
        )
        assert (prediction.mean - TRUTH[is_quiet]).square().mean().sqrt() < 0.1


def test_copies_and_checkpoints_predict_the_same(build, clean):
    model, expected = clean[0], clean[0].predict(NEW_X)
    file, fresh = io.BytesIO(), build(X, Y)
    torch.save(model.state_dict(), file)
    fresh.predict(NEW_X)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(other.predict(NEW_X), expected, 1e-9)


def test_new_targets_and_another_fit_leave_no_stale_cache(clean):
    model = copy.deepcopy(clean[0])
    model.predict(NEW_X)
    model.set_train_data(targets=-Y)
    assert error_of(model, truth=-TRUTH) < 0.12
    model.set_train_data(targets=3 * Y)
    gpyx.fit(model)
    assert error_of(model, truth=3 * TRUTH) < 0.3


def test_an_interrupted_fit_leaves_a_usable_model(build, monkeypatch):
    def interrupt(self, objective, count=Optimizer.count_step):
        count(self, objective)
        if self.num_steps == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Optimizer, "count_step", interrupt)
    model = build(X, Y)
    with pytest.raises(KeyboardInterrupt):
        gpyx.fit(model)
    assert len(model.train_targets) == 120 and error_of(model) < 0.2


def test_a_prediction_in_inference_mode_spoils_no_later_gradient_or_fit(clean):
    model, new_x = copy.deepcopy(clean[0]), NEW_X.clone().requires_grad_()
    with torch.inference_mode():
        expected = error_of(model)
    assert torch.autograd.grad(model.predict(new_x).mean.sum(), new_x)[0].abs().max() > 1
    gpyx.fit(model)
    assert error_of(model) < 1.2 * expected


def test_a_changed_option_leaves_no_stale_cache():
    model = gpyx.VecchiaGP(X, Y, num_neighbors=2)
    model.predict(NEW_X)
    model.covar_module.num_neighbors = 10
    assert_same(model.predict(NEW_X), gpyx.VecchiaGP(X, Y, num_neighbors=10).predict(NEW_X))


def test_a_checkpoint_of_other_columns_leaves_the_inducing_points():
    kernel, other = (gpyx.FICKernel(RBFKernel(), torch.ones(shape)) for shape in [(5, 2), (7, 3)])
    with pytest.raises(RuntimeError, match="size mismatch"):
        kernel.load_state_dict(other.state_dict())
    assert torch.equal(kernel.inducing_points, torch.ones(5, 2))


@pytest.mark.parametrize(
    "wrap", [lambda base: gpyx.VecchiaKernel(base, 119), lambda base: gpyx.FICKernel(base, X)]
)
def test_a_kernel_with_a_distance_of_its_own_keeps_it(wrap):
    class CityBlock(MaternKernel):
        def covar_dist(self, x1, x2, diag=False, **params):
            return (x1 - x2).abs().sum(-1) if diag else torch.cdist(x1, x2, p=1)

    base = CityBlock(0.5, ard_num_dims=2)
    assert_near(log_likelihood(StockGP(X, Y, wrap(base))), log_likelihood(StockGP(X, Y, base)), 1e-7)

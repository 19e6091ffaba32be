import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

from gpyx.fic.active_set import RULES
from gpyx.fitting.fit import fit
from gpyx.fitting.optimizer import Optimizer
from gpyx.kernels.lonlat import LonLatKernel
from gpyx.models.fic_gp import FICGP
from tests.fic import dense
from tests.support import assert_each_near, assert_near, wave

X, Y = wave(300)
X_NEW, Y_NEW = wave(2000, seed=1)


def fitted(x=X, y=Y, kernel=None, **options):
    model = FICGP(x, y, kernel, **{"num_inducing": 30} | options)
    assert fit(model).converged
    return model


def coverage(prediction, y):
    lower, upper = prediction.interval()
    return ((lower < y) & (y < upper)).double().mean()


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_fits_and_covers(rule, device):
    model = fitted(X.to(device), Y.to(device), active_set=rule)
    prediction, y = model.predict(X_NEW), Y_NEW.to(device)
    assert (prediction.mean - y).square().mean().sqrt() < 0.125
    assert 0.92 < coverage(prediction, y) < 0.98
    assert 0.075 < model.noise.sqrt() < 0.12


def test_the_default_takes_the_likelihood_rule_where_it_predicts_better():
    x = 2 * wave(3000, 3)[0] - 1
    y = (-4 * x.square().sum(-1)).exp() * (8 * x[:, 0]).sin() + 0.02 * torch.randn(3000)
    errors = [
        (fitted(x[:1000], y[:1000], active_set=rule, num_inducing=40).predict(x[1000:]).mean - y[1000:]).std()
        for rule in ("kmeans", "auto")
    ]
    assert errors[1] < 0.8 * errors[0]


def test_prediction_includes_the_uncertainty_of_beta():
    model, x_new = fitted(basis="linear"), 3 * X_NEW[:20]
    base, z = model.covar_module.base_kernel, model.inducing_points
    columns, new_columns = (torch.cat([x[:, :1] ** 0, x], -1) for x in (X, x_new))
    inverse = (dense.covariance(base, z, X, corrected=True) + model.noise * torch.eye(300)).inverse()
    beta_covariance = (columns.mT @ inverse @ columns).inverse()
    beta = beta_covariance @ columns.mT @ inverse @ Y
    mean, covariance = dense.posterior(base, z, X, Y - columns @ beta, model.noise[None], x_new)
    rest = new_columns - dense.nystrom(base, z, x_new, X) @ inverse @ columns
    prediction = model.predict(x_new, noise=False)
    assert_near(prediction.mean, new_columns @ beta + mean, 1e-7)
    assert_each_near(prediction.variance, (covariance + rest @ beta_covariance @ rest.mT).diagonal(), 1e-7)


def test_learned_inducing_points_keep_the_noise_and_the_coverage():
    (x, y), (x_new, y_new) = wave(200, noise=0.3), wave(2000, noise=0.3, seed=1)
    model = FICGP(x, y, num_inducing=15, active_set="random", learn_inducing_points=True)
    start = model.inducing_points.clone()
    fit(model)
    assert (model.inducing_points - start).abs().max() > 0.05
    assert 0.25 < model.noise.sqrt() < 0.35
    assert 0.92 < coverage(model.predict(x_new), y_new) < 0.98
    assert model.state_dict().keys() == FICGP(x, y).state_dict().keys()


@pytest.mark.parametrize(
    ("x_unit", "x_shift", "y_unit", "y_shift"),
    [
        (1e6, 0, 1e-6, 0),
        (1e-6, 0, 1e6, 0),
        (torch.tensor([1e4, 1e-4]).double(), 0, 1, 1e6),
        (1e3, 1.7e9, 1, 0),
    ],
)
def test_units_change_nothing(model, x_unit, x_shift, y_unit, y_shift):
    other = fitted(X * x_unit + x_shift, Y * y_unit + y_shift)
    actual, expected = other.predict(X_NEW * x_unit + x_shift), model.predict(X_NEW)
    assert_near((actual.mean - y_shift) / y_unit, expected.mean, 1e-4)
    assert_each_near(actual.variance / y_unit**2, expected.variance, 1e-4)


@pytest.mark.parametrize("num_inducing", [30, 150])
def test_every_site_seen_twice_gives_the_right_noise(num_inducing):
    x = X[:150].repeat(2, 1)
    y = wave(300, noise=0)[1][:150].repeat(2) + 0.1 * torch.randn(300).double()
    assert 0.08 < fitted(x, y, num_inducing=num_inducing).noise.sqrt() < 0.12


@pytest.mark.parametrize(("n", "num_inducing"), [(1, 500), (2, 500), (20, 0), (20, 1), (20, 25)])
def test_few_rows_or_points(n, num_inducing):
    model = FICGP(X[:n], Y[:n], num_inducing=num_inducing)
    fit(model)
    prediction = model.predict(X_NEW[:5])
    assert len(model.inducing_points) <= min(n, num_inducing)
    assert prediction.mean.abs().max() < 2 and 0 < prediction.variance.min() <= prediction.variance.max() < 10


@pytest.mark.filterwarnings("ignore:The noise is very small")
@pytest.mark.parametrize("level", [0.0, 3.5])
def test_constant_targets(level):
    model = FICGP(X, torch.full((300,), level), num_inducing=20)
    fit(model)
    prediction = model.predict(X_NEW)
    assert (prediction.mean - level).abs().max() < 1e-9 and prediction.variance.isfinite().all()


def test_pure_noise_gives_a_flat_prediction():
    model = FICGP(X, torch.randn(300).double(), num_inducing=30)
    fit(model)
    prediction = model.predict(X_NEW)
    assert prediction.mean.std() < 0.15
    assert 0.92 < coverage(prediction, torch.randn(2000)) < 0.98


@pytest.mark.filterwarnings("ignore:The noise is very small")
def test_noise_free_data_are_interpolated():
    model = FICGP(*wave(300, noise=0), num_inducing=150)
    fit(model)
    x_new, truth = wave(500, noise=0, seed=1)
    assert (model.predict(x_new).mean - truth).square().mean().sqrt() < 2e-3


def test_a_constant_column_and_a_collinear_basis_change_nothing():
    def widened(x):
        return torch.cat([x, torch.full_like(x[:, :1], 7.0)], -1)

    plain, wide = (FICGP(x, Y, basis="linear", active_set=range(30)) for x in (X, widened(X)))
    for each in (plain, wide):
        fit(each, tolerance=1e-6)
    assert_near(wide.predict(widened(X_NEW)).mean, plain.predict(X_NEW).mean, 1e-4)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_fit_recovers_from_a_bad_lengthscale(factor):
    kernel = ScaleKernel(MaternKernel(ard_num_dims=2))
    kernel.base_kernel.lengthscale = 0.5 * factor
    assert (fitted(kernel=kernel).predict(X_NEW).mean - Y_NEW).square().mean().sqrt() < 0.125


def test_frames_and_missing_targets():
    frame, y = pd.DataFrame(X.numpy(), columns=["a", "b"]), Y.numpy().copy()
    y[[0, 1]] = np.nan
    expected = FICGP(X[2:], Y[2:], active_set=X[[1, 5, 9]]).predict(X_NEW).mean
    for active_set in ([1, 5, 9], frame.iloc[[1, 5, 9], ::-1]):
        with pytest.warns(UserWarning, match="2 of 300"):
            model = FICGP(frame, y[:, None], active_set=active_set)
        assert_near(model.predict(X_NEW).mean, expected)


def test_unexplained_variance(model):
    base, z = model.covar_module.base_kernel, model.inducing_points
    expected = base(X, diag=True) - dense.nystrom(base, z, X, X).diagonal()
    actual, is_inducing = model.covar_module.unexplained_variance(X), (X.unsqueeze(1) == z).all(-1).any(-1)
    assert_each_near(actual[~is_inducing], expected[~is_inducing], 1e-8)
    assert (actual[is_inducing].abs() < 1e-12).all()


def test_row_noise():
    noise = 0.01 + (torch.arange(300) % 2).double()
    model = fitted(y=Y + (noise - 0.01).sqrt() * torch.randn(300), noise=noise)
    assert 0.92 < coverage(model.predict(X_NEW, noise=0.01), Y_NEW) < 0.98


def test_longitudes_in_either_convention():
    def model_at(shift):
        x = X * 60 + torch.tensor([150.0, 0.0])
        x[:, 0] = (x[:, 0] + shift) % 360 - shift
        return fitted(x, Y, LonLatKernel(ScaleKernel(MaternKernel())), active_set="kmeans")

    x_new = X_NEW * 60 + torch.tensor([150.0, 0.0])
    assert_near(model_at(180).predict(x_new).mean, model_at(0).predict(x_new).mean, 1e-6)


def test_checkpoints_and_casts(model):
    expected, file = model.predict(X_NEW), io.BytesIO()
    torch.save(model.state_dict(), file)
    fresh = FICGP(X, Y)
    fresh.predict(X_NEW)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).float()]
    for other, tolerance in zip(copies, [1e-9, 1e-9, 1e-9, 1e-4], strict=True):
        assert_near(other.predict(X_NEW).mean, expected.mean, tolerance)
        assert_each_near(other.predict(X_NEW).variance, expected.variance, tolerance)


def test_float32_data(model):
    prediction = fitted(X.float() + 500, Y.float()).predict(X_NEW.float() + 500)
    assert prediction.mean.dtype == torch.float32
    assert_near(prediction.mean, model.predict(X_NEW).mean, 0.05)


def test_ctrl_c_while_the_points_move_leaves_a_usable_model(monkeypatch):
    model, count_step = FICGP(X, Y, num_inducing=30, learn_inducing_points=True), Optimizer.count_step

    def interrupt(optimizer, objective):
        count_step(optimizer, objective)
        if model.covar_module.approximation == "variational" and optimizer.num_steps % 10 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Optimizer, "count_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(model)
    assert model.covar_module.approximation == "fic"
    assert (pickle.loads(pickle.dumps(model)).predict(X_NEW).mean - Y_NEW).std() < 0.15

"""Ordinary but awkward data, for every method through every interface."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import settings
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import gpyx
from tests.hard_cases.interfaces import (
    NEW_X,
    TRUTH,
    Estimator,
    ReadyMade,
    StockLoop,
    X,
    Y,
    assert_same,
    error_of,
    only,
)
from tests.support import assert_each_near, assert_near, log_likelihood, wave


@only("ready-made", "estimator")
@pytest.mark.parametrize(
    ("x_scale", "y_scale", "y_shift"), [([1e6], 1e-6, 0), ([1e-6], 1e6, 0), ([1e-4, 1e4], 1, 1e6)]
)
def test_units_do_not_change_the_fit(fit, clean, x_scale, y_scale, y_shift):
    x_scale = X.new_tensor(x_scale)
    fitted = fit(X * x_scale, Y * y_scale + y_shift)
    assert fitted.log_likelihood + len(Y) * np.log(y_scale) == pytest.approx(clean.log_likelihood, abs=0.05)
    actual, expected = fitted.predict(NEW_X * x_scale), clean.predict(NEW_X)
    assert_near((actual.mean - y_shift) / y_scale, expected.mean, 2e-3)
    assert_each_near(actual.variance / y_scale**2, expected.variance, 1e-2)


def test_time_stamps_and_map_metres(fit, clean):
    shift = X.new_tensor([1.7e9, 5e6])
    fitted = fit(X + shift, Y)
    assert fitted.log_likelihood == pytest.approx(clean.log_likelihood, abs=0.05)
    assert_same(fitted.predict(NEW_X + shift), clean.predict(NEW_X), 2e-3)


def test_single_precision_far_from_the_origin(interface, fit, clean):
    fitted, new_x = fit((X + 500).float(), Y.float()), (NEW_X + 500).float()
    assert fitted.predict(new_x).mean.dtype == (torch.float64 if interface is Estimator else torch.float32)
    assert error_of(fitted, new_x) < 1.2 * error_of(clean)


def test_every_site_seen_twice(fit):
    x, truth = (torch.cat([part, part]) for part in wave(100, noise=0))
    assert 0.08 < fit(x, truth + 0.1 * torch.randn(200)).model.likelihood.noise.sqrt() < 0.12


def test_prediction_at_training_repeated_and_single_points(clean):
    assert_same(clean.predict(X), clean.predict(X + 1e-9), 1e-4)
    repeated = clean.predict(NEW_X[[3, 1, 3]])
    assert_near(repeated.mean[0], repeated.mean[2], 1e-5)
    assert (repeated.mean[1] - clean.predict(NEW_X[1:2]).mean).abs() < 0.03


@only("ready-made", "stock")
def test_prediction_at_no_points(clean):
    nothing = clean.predict(NEW_X[:0])
    assert nothing.mean.shape == nothing.variance.shape == (0,)
    assert not isinstance(clean, ReadyMade) or nothing.sample(2).shape == (2, 0)


@pytest.mark.parametrize("layout", ["grid", "collinear", "constant column"])
def test_degenerate_layouts_work_and_repeat(fit, layout):
    line = torch.linspace(0, 1, 100).double()
    x = {
        "grid": torch.cartesian_prod(line[::11], line[::11]),
        "collinear": torch.stack([line, 2 * line], 1),
        "constant column": torch.stack([line, 0 * line + 7], 1),
    }[layout]
    truth = (5 * x[:, 0]).sin()
    y = truth + 0.1 * torch.randn(100)
    first, second = fit(x, y), fit(x, y)
    assert error_of(first, x, truth) < 0.07
    assert torch.equal(first.predict(x).mean, second.predict(x).mean)


@pytest.mark.parametrize("n", [1, 2])
def test_one_or_two_rows(fit, n):
    assert error_of(fit(X[:n], Y[:n])) < 2


@only("ready-made", "estimator")
@pytest.mark.parametrize("form", ["lists", "frame", "column y", "read-only and strided"])
@pytest.mark.filterwarnings("ignore:A column-vector y was passed")
def test_containers_give_the_clean_result(interface, fit, clean, form):
    strided = np.asfortranarray(X.numpy()[::-1].copy())[::-1]
    strided.flags.writeable = False
    frame = pd.DataFrame(X.numpy(), columns=["east", "north"], index=range(240, 0, -2))
    x, y = {
        "lists": (X.tolist(), Y.tolist()),
        "frame": (frame, pd.Series(Y.numpy())),
        "column y": (X.numpy(), Y.numpy()[:, None]),
        "read-only and strided": (strided, Y.numpy().repeat(2)[::2]),
    }[form]
    new_x = pd.DataFrame(NEW_X.numpy(), columns=frame.columns) if form == "frame" else NEW_X.numpy()
    if form == "frame" and interface is ReadyMade:
        new_x = new_x[["north", "east"]]
    assert_same(fit(x, y).predict(new_x), clean.predict(NEW_X))


@only("ready-made", "estimator")
def test_integer_arrays(interface, fit):
    x = np.arange(40)[:, None]
    y, new_x = (20 * np.sin(x / 5) + x % 3).astype(int)[:, 0], np.array([[3], [50]])
    columns = 0 if interface is ReadyMade else slice(None)
    assert_same(fit(x[:, columns], y).predict(new_x[:, columns]), fit(x * 1.0, y * 1.0).predict(new_x * 1.0))


def test_missing_targets_are_counted_or_refused(interface, fit, clean):
    x, y = torch.cat([NEW_X[:3], X]), torch.cat([torch.full((3,), torch.nan), Y])
    if interface is ReadyMade:
        with pytest.warns(UserWarning, match="3 of 123"):
            assert_same(fit(x, y).predict(NEW_X), clean.predict(NEW_X))
    else:
        with pytest.raises(ValueError, match="NaN|nan"):
            fit(x, y)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_inputs_that_are_not_finite_are_refused_by_row(fit, clean, value):
    bad, expected = X.index_fill(0, torch.tensor([17, 95]), value), clean.predict(NEW_X)
    # In debug mode GPyTorch stops first, since NaN inputs do not equal themselves.
    with settings.debug(False):
        for attempt in lambda: fit(bad, Y), lambda: clean.predict(bad):
            with pytest.raises(ValueError, match="Row 17"):
                attempt()
    assert_same(clean.predict(NEW_X), expected)


def test_wrong_shapes_are_refused(interface, fit, clean):
    # In the other two, scikit-learn or GPyTorch may meet them first.
    error, rows, columns = {
        ReadyMade: (ValueError, "120 rows", "columns"),
        Estimator: (ValueError, "inconsistent numbers of samples", "has 3 features"),
        StockLoop: ((ValueError, RuntimeError), "120", "3"),
    }[interface]
    with pytest.raises(error, match=rows):
        fit(X, Y[:-1])
    with pytest.raises(error, match=columns):
        clean.predict(torch.rand(4, 3).double())


@pytest.mark.parametrize("level", [0.0, 3.5])
def test_constant_targets(interface, fit, level):
    error = error_of(fit(X, torch.full_like(Y, level)), truth=level)
    # Adam stops short of the optimum.
    assert error < (0.05 if interface is StockLoop and level else 1e-6)


@only("ready-made", "estimator")
def test_pure_noise(fit):
    fitted = fit(X, torch.randn(120).double())
    assert error_of(fitted, truth=0) < 0.45 and 0.6 < fitted.predict(NEW_X).variance.mean() < 1.5


@pytest.mark.parametrize("noise", [None, 1e-10])
def test_noise_free_data_with_a_smooth_kernel_and_near_duplicates(interface, fit, noise):
    x = torch.cat([X[:80], X[:20] + 1e-9])
    # In the user's own loop, it is Python's default filter that shows a warning once.
    action = "default" if interface is StockLoop else "always"
    with warnings.catch_warnings(record=True, action=action) as caught:
        fitted = fit(x, x.sum(-1).sin(), ScaleKernel(RBFKernel()), noise=noise)
    assert len(caught) <= 1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The noise is very small")
        # GPyTorch says this of any variance below 1e-10, and hides its sign.
        warnings.filterwarnings("ignore", "Negative variance values")
        assert error_of(fitted, truth=NEW_X.sum(-1).sin()) < 0.01
        if interface is StockLoop:
            assert (fitted.predict(NEW_X, noise=False).lazy_covariance_matrix.diagonal() >= 0).all()


@only("ready-made", "estimator")
@pytest.mark.parametrize("lengthscale", [3e-4, 300.0])
def test_a_far_starting_lengthscale_is_recovered_from(fit, lengthscale):
    kernel = ScaleKernel(MaternKernel(2.5))
    kernel.base_kernel.lengthscale = lengthscale
    assert error_of(fit(X, Y, kernel)) < 0.1


def test_row_noise_follows_its_row(fit):
    noise = torch.where(X[:, 0] > 0.5, 1.0, 0.01).double()
    y, is_quiet = Y + (X[:, 0] > 0.5) * torch.randn(120), NEW_X[:, 0] < 0.45
    for rows in torch.arange(120), torch.randperm(120):
        assert error_of(fit(X[rows], y[rows], noise=noise[rows]), NEW_X[is_quiet], TRUTH[is_quiet]) < 0.1


@only("ready-made", "estimator")
@pytest.mark.parametrize("method", ["response", "sgv", "latent", "grouped", "mra", "mesh", "fic"])
def test_collinear_basis_columns_predict_as_the_reduced_basis(fit):
    fits = [fit(X, Y, basis=basis) for basis in (lambda x: x, lambda x: torch.cat([x, x[:, :1] - x], 1))]
    assert_same(*(fitted.predict(NEW_X) for fitted in fits), 1e-4)


def test_both_ranges_of_longitude_across_the_date_line_and_up_to_a_pole(fit):
    east, new_east = (x * x.new_tensor([60, 60]) + x.new_tensor([150, 30]) for x in (X, NEW_X))
    east[0, 1] = 90
    west, new_west = (x - x.new_tensor([360, 0]) * (x[:, :1] > 180) for x in (east, new_east))
    first, second = (fit(x, Y, ScaleKernel(gpyx.LonLatKernel(MaternKernel(2.5)))) for x in (east, west))
    assert_same(first.predict(new_east), second.predict(new_west), 1e-4)


def test_a_batch_equals_separate_models(method):
    x, y = map(torch.stack, zip((X, Y), wave(120, seed=2), strict=True))
    together = StockLoop.build(method, x, y, points=X[:30])
    values, joint = log_likelihood(together), together.eval()(NEW_X)
    for member in range(2):
        alone = StockLoop.build(method, x[member], y[member], points=X[:30])
        assert_near(values[member], log_likelihood(alone))
        assert_same(joint[member], alone.eval()(NEW_X))

"""Judging a fitted model by pictures, and using a prediction's covariance and the prior."""

from copy import deepcopy
from functools import partial
from itertools import permutations

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpyx
import gpyx.plot
from tests.support import assert_covariance_near, assert_near, wave
from tests.test_covariates import COVARIATES, houses
from tests.test_groups import build, survey


@pytest.fixture(autouse=True)
def figures():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


def simulated(n, kind=gpyx.VecchiaGP, **options):
    """A model whose targets are a draw from its own prior."""
    x, y = wave(n)
    model = kind(x, y, ScaleKernel(MaternKernel(1.5)), **options)
    model.covar_module.base_kernel.base_kernel.lengthscale = 0.05
    torch.manual_seed(0)
    model.set_train_data(targets=model.prior(x, noise=True).sample()[0])
    return model


def test_left_out_rows_of_a_right_model_are_calibrated():
    model = simulated(1500)
    prediction, y = gpyx.leave_one_out(model), model.train_targets
    assert gpyx.scores(prediction, y)["coverage"] == pytest.approx(0.95, abs=0.015)
    promised, observed = gpyx.plot.calibration(prediction, y).lines[1].get_data()
    assert np.abs(promised - observed).max() < 0.04
    expected, scores = gpyx.plot.residuals(prediction, y)[1].lines[0].get_data()
    assert_near(scores, (y - prediction.mean) / prediction.variance.sqrt(), 1e-6)
    assert np.abs(expected - scores).mean() < 0.05


def test_residuals_of_counts_are_standard_normal_too():
    x, y = wave(500)
    counts = np.random.default_rng(0).poisson(y.exp())
    model = gpyx.FICGP(x, counts, ScaleKernel(MaternKernel(2.5)), likelihood="poisson", num_inducing=20)
    _, scores = gpyx.plot.residuals(gpyx.leave_one_out(model), counts)[0].lines[0].get_data()
    assert abs(scores.mean()) < 0.1
    assert abs(scores.std() - 1) < 0.1


def test_a_variogram_tells_a_right_kernel_from_a_wrong_one():
    model = simulated(1000)

    def misfit():
        data, curve = gpyx.plot.variogram(model, max_distance=0.2, num_bins=6).lines
        return np.abs(np.log(data.get_ydata() / curve.get_ydata())).max()

    assert misfit() < 0.3
    model.covar_module.base_kernel.base_kernel.lengthscale = 0.3
    assert misfit() > 1


def test_maps_hold_covariates_at_typical_or_given_values():
    frame, y = houses()
    model = gpyx.VecchiaGP(frame, y, covariates=COVARIATES)
    corner = frame[:1].assign(east=frame.east.min(), north=frame.north.min())
    typical = {"wall": frame.wall.mode()[0], "year": frame.year.sort_values().iloc[44]}
    for at in {}, {"wall": "stone", "year": 1990}:
        left, _ = gpyx.plot.maps(model, resolution=3, at=at)
        expected = model.predict(corner.assign(**typical | at)).mean.item()
        assert left.collections[0].get_array()[0, 0] == pytest.approx(expected)
    assert (left.get_xlabel(), left.get_ylabel()) == ("east", "north")
    with pytest.raises(ValueError, match="'straw'"):
        gpyx.plot.maps(model, at={"wall": "straw"})
    grouped = build(gpyx.VecchiaGP, *survey(), covariates=["age", "north"])
    assert gpyx.plot.band(grouped).get_xlabel() == "east"


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, gpyx.FICGP, gpyx.ConjugateGP])
@pytest.mark.parametrize("joint", [True, False])
def test_the_variance_of_a_regional_mean_is_that_of_its_samples(kind, joint):
    model, weights = kind(*wave(100)), torch.full((200,), 1 / 200).double()
    region = 0.9 + 0.2 * wave(200, seed=1)[0]
    prediction, whole = model.predict(region, noise=False, joint=joint), model.predict(region, noise=False)
    variance = weights @ whole.covariance @ weights
    torch.manual_seed(0)
    assert_near(prediction.covariance.diagonal(), prediction.variance, 1e-6)
    assert_near((prediction.sample(2000) @ weights).var(), variance, 0.1)
    assert variance > 10 * prediction.variance.mean() / 200


def test_draws_from_the_prior_have_the_kernel_and_the_groups():
    frame, y = survey()
    model = build(gpyx.VecchiaGP, frame, y)
    prior, x = model.prior(frame[:12]), model.train_inputs[0][:12]
    torch.manual_seed(0)
    assert_near(prior.mean, model.mean_module(x))
    assert_covariance_near(prior.sample(20_000).T.cov(), model.prior_kernel(x).to_dense(), 0.04)
    x, y = wave(30)
    assert gpyx.MultiOutputGP(x, torch.stack([y, -y], 1)).prior(x[:4]).sample(3).shape == (3, 4, 2)
    counts = gpyx.FICGP(x, y.exp().round(), likelihood="poisson").prior(x, noise=True).sample()
    assert torch.equal(counts, counts.round())


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, partial(gpyx.FICGP, num_inducing=20), gpyx.RVM])
def test_results_do_not_depend_on_what_was_asked_before(kind):
    x, y = wave(80)
    gpyx.fit(fitted := kind(x, y))
    questions = [
        lambda model: model.predict(x[:5]).variance,
        lambda model: model.prior(x[:5]).variance,
        lambda model: gpyx.leave_one_out(model).mean,
        lambda model: model(x[:5]).mean,
        lambda model: torch.tensor([value for value, _ in model.summary(standard_errors=False).values()]),
    ]
    for first, second in permutations(questions, 2):
        first(model := deepcopy(fitted))
        assert_near(second(model), second(deepcopy(fitted)))


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, partial(gpyx.FICGP, num_inducing=20)])
def test_the_prior_of_several_classes_has_a_function_for_each(kind):
    x, y = wave(60)
    model = kind(x, torch.bucketize(y, y.quantile(y.new_tensor([0.3, 0.6]))), likelihood="categorical")
    prior = model.prior(x[:4])
    assert_near(prior.variance, model.covar_module(x[:4], diag=True).expand(3, 4), 1e-5)
    assert prior.sample(2).shape == (2, 3, 4)
    assert_near(model.prior(x[:4], noise=True).mean.sum(-1), torch.ones(4).double(), 1e-6)


def test_fic_with_groups_has_no_approximation_error():
    x, y = wave(60)
    model = gpyx.FICGP(torch.column_stack([x, torch.arange(60) % 3]), y, groups=[2], num_inducing=10)
    with pytest.raises(TypeError, match="VecchiaKernel"):
        gpyx.approximation_error(model)

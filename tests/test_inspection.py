"""Summaries, scores and plots."""

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from linear_operator.operators import DiagLinearOperator
from scipy import integrate, stats

import gpyx
import gpyx.plot
from gpyx.observations.families import Poisson
from gpyx.results.response import ClassPrediction, ResponsePrediction
from gpyx.results.student import StudentPrediction
from tests.support import StockGP, assert_each_near, assert_near, wave

X, Y = wave(120)
FRAME = pd.DataFrame(X.numpy(), columns=["east", "cost in $_$"])
MODELS = {
    "vecchia": lambda x: gpyx.VecchiaGP(x, Y, basis="linear", num_neighbors=8),
    "bernoulli": lambda x: gpyx.VecchiaGP(x, Y > 0, likelihood="bernoulli", num_neighbors=8),
    "gamma": lambda x: gpyx.VecchiaGP(x, Y.exp(), likelihood="gamma", num_neighbors=8),
    "conjugate": lambda x: gpyx.ConjugateGP(x, Y, lengthscale=0.4, noise_ratio=0.05, num_neighbors=8),
    "outputs": lambda x: gpyx.MultiOutputGP(x, torch.stack([Y, Y.flip(0)], 1), num_neighbors=8),
    "fic": lambda x: gpyx.FICGP(x, Y, num_inducing=20),
    "rvm": lambda x: gpyx.RVM(x, Y),
    "rvm classes": lambda x: gpyx.RVM(x, Y > 0, likelihood="bernoulli"),
}


@pytest.fixture(autouse=True)
def figures():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


@pytest.fixture(params=MODELS, scope="module")
def model(request):
    return fitted(MODELS[request.param](FRAME))


def fitted(model):
    gpyx.fit(model)
    return model


def normal(mean, variance):
    return gpyx.Prediction(mean, [DiagLinearOperator(variance)])


def test_a_summary_lists_the_fit_and_leaves_it_alone(model):
    before, summary = model.predict(X[:5]).mean, model.summary()
    assert_near(model.predict(X[:5]).mean, before, 1e-5)
    table = pd.DataFrame.from_dict(summary, "index")
    assert table.value.notna().all() and "lengthscale[east]" in table.index
    assert (table.standard_error.dropna() >= 0).all() and table.standard_error.notna().any()
    assert len(str(summary).splitlines()) == len(summary) + 2


def test_every_model_gives_the_same_kind_of_prediction(model):
    prediction = model.predict(X[:6])
    y, (lower, upper) = prediction.sample()[0], prediction.interval(0.9)
    assert isinstance(prediction, gpyx.Prediction) and (lower <= upper).all()
    for result in prediction.variance, lower, prediction.log_density(y), prediction.crps(y), y:
        assert result.shape == prediction.mean.shape and result.isfinite().all()
    assert np.isfinite(list(gpyx.scores(prediction, y).values())).all()
    assert model.predict(X[:0]).interval()[0].shape == (0, *prediction.mean.shape[1:])


def test_a_summary_is_in_the_units_of_the_data():
    plain = gpyx.VecchiaGP(X, Y, basis="linear", num_neighbors=8)
    errors, summary = gpyx.fit(plain, standard_errors=True).standard_errors, plain.summary()
    assert summary["noise"] == pytest.approx(
        (plain.noise.item(), errors["likelihood.noise_covar.noise"].item()), rel=1e-4
    )
    scaled = fitted(gpyx.VecchiaGP(1000 * X, 10 * Y, basis="linear", num_neighbors=8)).summary()
    for name, factor in {"noise": 100, "lengthscale[1]": 1000, "beta[1]": 10, "beta[x0]": 0.01}.items():
        assert scaled[name] == pytest.approx(factor * np.array(summary[name]), rel=0.02)


def test_a_summary_tells_the_parts_of_a_sum_apart():
    kernel = ScaleKernel(RBFKernel(active_dims=[1])) + ScaleKernel(
        MaternKernel(ard_num_dims=2, active_dims=[1, 0])
    )
    kernel.kernels[1].base_kernel.lengthscale = torch.tensor([2.0, 3.0])
    summary = gpyx.VecchiaGP(FRAME, Y, kernel).summary(standard_errors=False)
    assert summary["kernels.1.lengthscale[east]"].value == pytest.approx(3)
    assert "kernels.0.lengthscale[cost in $_$]" in summary


def test_scores_of_normal_predictions_match_their_definitions():
    mean, sd, y = np.array([0.0, 1.0, 5.0]), np.array([1.0, 0.5, 2.0]), np.array([0.3, 3.0, 4.0])
    result = gpyx.scores(normal(torch.tensor([*mean, 0]), torch.tensor([*sd**2, 1])), [*y, np.nan], level=0.9)
    crps = [
        integrate.quad(
            lambda z, a=a, b=b, c=c: (stats.norm.cdf(z, a, b) - (z > c)) ** 2, -30, 30, points=[c]
        )[0]
        for a, b, c in zip(mean, sd, y, strict=True)
    ]
    lower, upper = stats.norm.interval(0.9, mean, sd)
    assert result == pytest.approx(
        {
            "rmse": np.sqrt(np.mean((y - mean) ** 2)),
            "log_loss": -stats.norm.logpdf(y, mean, sd).mean(),
            "crps": np.mean(crps),
            "interval_score": np.mean(
                upper - lower + 20 * (np.maximum(lower - y, 0) + np.maximum(y - upper, 0))
            ),
            "coverage": 2 / 3,
        }
    )


def test_scores_of_other_predictions():
    mean, variance = torch.randn(500).double(), torch.full((500,), 0.3).double()
    y = mean + 0.5 * torch.randn(500)
    nearly_normal = StudentPrediction(normal(mean, variance), 1e6)
    assert gpyx.scores(nearly_normal, y) == pytest.approx(gpyx.scores(normal(mean, variance), y), rel=0.01)
    assert gpyx.scores(nearly_normal, y) == gpyx.scores(nearly_normal, y)
    counts = ResponsePrediction(normal(mean[:1] * 0 + 3, variance[:1]), Poisson())
    mass = integrate.quad(lambda f: stats.poisson.pmf(40, np.exp(f)) * stats.norm.pdf(f, 3, 0.3**0.5), 0, 7)[
        0
    ]
    assert gpyx.scores(counts, [40])["log_loss"] == pytest.approx(-np.log(mass))


def test_scores_take_the_output_of_a_stock_model():
    model = StockGP(X[:100], Y[:100], gpyx.VecchiaKernel(RBFKernel(), 5)).eval()
    prediction = model.likelihood(model(X[100:]))
    expected = gpytorch.metrics.mean_standardized_log_loss(prediction, Y[100:]).item()
    assert gpyx.scores(prediction, Y[100:, None])["log_loss"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="shape"):
        gpyx.scores(prediction, Y)


def test_maps_put_each_prediction_in_its_place(model):
    options = {"output": 0} if hasattr(model, "num_outputs") else {}
    left, right = gpyx.plot.maps(model, extent=(0, 1, 0.2, 0.6), resolution=3, **options)
    left.figure.canvas.draw()
    grid = torch.cartesian_prod(torch.linspace(0, 1, 3), torch.linspace(0.2, 0.6, 3))
    prediction = model.predict(grid, **options)
    assert left.collections[0].get_array()[0, 2] == pytest.approx(prediction.mean[6].item(), abs=0.02)
    spread = (
        prediction.latent.sample(20_000).sigmoid().var(0) if prediction.is_binary else prediction.variance
    )
    assert right.collections[0].get_array()[2, 0] == pytest.approx(spread[2].sqrt().item(), abs=0.02)
    assert left.get_ylabel() == "cost in $_$"


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, gpyx.RVM])
def test_a_map_shows_that_a_probability_of_one_half_is_well_known(kind):
    x, labels = wave(400)[0], torch.arange(400) % 2
    left, right = gpyx.plot.maps(fitted(kind(x, labels, likelihood="bernoulli")), resolution=5)
    assert np.median(left.collections[0].get_array().data) == pytest.approx(0.5, abs=0.05)
    assert np.median(right.collections[0].get_array().data) < 0.15


def test_counts_are_drawn_for_an_exposure_of_one():
    exposure = 50 + 100 * X[:, 1]
    counts = torch.poisson(3 * exposure)
    line, plane = (
        fitted(gpyx.VecchiaGP(x, counts, likelihood="poisson", exposure=exposure, num_neighbors=5))
        for x in (X[:, 0], X)
    )
    for drawn in gpyx.plot.band(line, [0.2, 0.7]).lines:
        assert drawn.get_ydata().mean() == pytest.approx(3, rel=0.05)
    assert gpyx.plot.maps(plane, resolution=3)[0].collections[0].get_array().mean() == pytest.approx(
        3, rel=0.05
    )


def test_dates_are_drawn_as_dates():
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta(100 * X[:, 0].numpy(), "D")
    span = pd.to_datetime(["2024-03-05", "2024-04-05"])
    ax = gpyx.plot.band(gpyx.FICGP(times, Y, num_inducing=10), span)
    np.testing.assert_array_equal(ax.lines[1].get_xdata(), span)
    model = gpyx.FICGP(pd.DataFrame({"depth": X[:, 1].numpy(), "time": times}), Y, num_inducing=10)
    left, _ = gpyx.plot.maps(model, extent=(0, 1, *span), resolution=4)
    left.figure.canvas.draw()
    assert "Apr" in [label.get_text() for label in left.get_yticklabels()]


def test_a_band_shows_the_mean_and_the_interval():
    model = fitted(gpyx.FICGP(X[:, 0], Y, num_inducing=10))
    ax, prediction = gpyx.plot.band(model, [0.9, 0.1], level=0.5), model.predict([0.1, 0.9])
    assert_near(ax.lines[1].get_ydata(), prediction.mean)
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        prediction.interval(0.5)[1].max()
    )
    with pytest.raises(ValueError, match="maps show two"):
        gpyx.plot.maps(model)


@pytest.mark.parametrize(("spread", "gap"), [(1.0, 0.0), (2.0, 0.31)])
def test_calibration_shows_overconfidence(spread, gap):
    ax = gpyx.plot.calibration(normal(torch.zeros(5000), torch.ones(5000)), spread * torch.randn(5000))
    promised, observed = ax.lines[1].get_data()
    assert np.max(promised - observed) == pytest.approx(gap, abs=0.025)


def test_calibration_of_two_classes():
    probability = torch.rand(50_000)
    ax = gpyx.plot.calibration(ClassPrediction(probability), torch.rand(50_000) < probability)
    np.testing.assert_allclose(*ax.lines[1].get_data(), atol=0.03)


def test_calibration_refuses_several_classes_with_the_way_out():
    with pytest.raises(TypeError, match="sklearn.metrics"):
        gpyx.plot.calibration(ClassPrediction(torch.full((2, 3), 1 / 3)), [0, 2])


def test_scores_refuse_targets_that_the_family_cannot_give():
    counts = ResponsePrediction(normal(torch.zeros(2), torch.ones(2)), Poisson())
    with pytest.raises(ValueError, match="whole numbers"):
        gpyx.scores(counts, [1.5, 2])


def test_a_numpy_boolean_is_no_noise_variance():
    model = MODELS["vecchia"](X)
    assert_each_near(model.predict(X[:3], noise=np.True_).variance, model.predict(X[:3]).variance)

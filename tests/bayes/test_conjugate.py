"""The conjugate model against spNNGP and dense algebra."""

import pickle

import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy import integrate, stats

import gpyx
from gpyx.results.prediction import normal_crps
from gpyx.vecchia.graph.points import PointSet
from tests.support import assert_near, load_reference, wave


@pytest.mark.parametrize("name", ["spnngp_matern05", "spnngp_matern15"])
def test_it_matches_spnngp(name, device):
    ref = {key: value.to(device) for key, value in load_reference(name).items() if not isinstance(value, str)}
    m = ref["neighbors"].shape[1]
    model = gpyx.ConjugateGP(
        torch.cat([ref["x"], ref["design"]], -1),
        ref["y"],
        MaternKernel(ref["nu"].item(), active_dims=[0, 1]),
        basis=lambda x: x[..., 2:],
        **{key: ref[key].item() for key in ("lengthscale", "noise_ratio", "prior_shape", "prior_scale")},
        num_neighbors=m,
        num_prediction_neighbors=m,
        ordering=ref["order"],
    )
    gpyx.fit(model)
    prediction = model.predict(torch.cat([ref["x_test"], ref["design_test"]], -1), joint=False)
    ours = {
        "beta": model.mean_module.beta,
        "beta_cov": model.mean_module.beta_covariance,
        "post_shape": model.posterior_shape,
        "post_scale": model.posterior_scale,
        "outputscale_mean": model.outputscale,
        "outputscale_var": model.outputscale_variance,
        "test_mean": prediction.mean,
        "test_var": prediction.variance,
    }
    points = PointSet(ref["x"][ref["order"]])
    assert torch.equal(points.nearest(ref["x_test"], m).long(), ref["test_neighbors"])
    for key, value in ours.items():
        assert_near(torch.as_tensor(value).double().flatten(), ref[key].flatten(), 1e-8)


def test_intervals_and_samples_are_student_t():
    x, y = wave(5)
    model = gpyx.ConjugateGP(x, y, lengthscale=0.3, noise_ratio=0.1, prior_shape=0.5)
    gpyx.fit(model)
    prediction = model.predict(x[:3] + 0.1)
    lower, upper = prediction.interval(0.99)
    expected = stats.t(6, prediction.mean.numpy(), (prediction.variance * 4 / 6).sqrt().numpy())
    assert_near(upper, expected.ppf(0.995))
    samples = prediction.sample(40_000)
    assert ((samples < lower) | (samples > upper)).double().mean() == pytest.approx(0.01, abs=0.002)


def test_crps_is_its_integral():
    below = integrate.quad(lambda value: stats.norm.cdf(value, 0, 2) ** 2, -40, 0.7)[0]
    above = integrate.quad(lambda value: stats.norm.sf(value, 0, 2) ** 2, 0.7, 40)[0]
    assert normal_crps(torch.tensor(0.7), torch.tensor(2.0)).item() == pytest.approx(below + above, rel=1e-5)


@pytest.mark.parametrize("score", ["crps", "rmspe"])
def test_cross_validation_finds_the_pair_that_made_the_data(score):
    x, kernel = wave(300)[0], MaternKernel(1.5).double()
    kernel.lengthscale = 0.2
    y = (
        torch.linalg.cholesky(kernel(x).to_dense().detach() + 0.05 * torch.eye(300))
        @ torch.randn(300).double()
    )
    grid = {"lengthscale": [0.01, 0.2, 20], "noise_ratio": [5.0, 0.05], "num_neighbors": 10, "num_folds": 3}
    model = gpyx.ConjugateGP(x, y, score=score, **grid)
    gpyx.fit(model)
    assert model.scores.shape == (3, 2)
    assert (model.lengthscale[0].item(), model.noise_ratio.item()) == pytest.approx((0.2, 0.05))
    fresh = gpyx.ConjugateGP(x, y, **grid)
    fresh.load_state_dict(model.state_dict())
    for other in fresh, pickle.loads(pickle.dumps(model)):
        assert_near(other.predict(x[:4]).interval()[0], model.predict(x[:4]).interval()[0])


def test_the_default_grid_follows_the_units():
    (x, y), results = wave(50), []
    for factor in 1, 1e6:
        model = gpyx.ConjugateGP(x / factor, y * factor, num_neighbors=5, num_folds=2)
        gpyx.fit(model)
        results.append(model.predict((x[:5] + 0.01) / factor).interval()[1] / factor)
    assert_near(*results, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengthscale": [0.1, -1]}, "lengthscale must be positive"),
        ({"noise_ratio": []}, "noise_ratio must be positive"),
        ({"kernel": ScaleKernel(MaternKernel())}, "without a ScaleKernel"),
        ({"num_folds": 1}, "at least 2"),
        ({"ordering": torch.arange(20)}, "fit no fold"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gpyx.ConjugateGP(*wave(20), **options)

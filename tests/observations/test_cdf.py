"""Probabilities and quantiles of observations and of their means, against SciPy's quadrature."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from gpyx.observations.families import Beta, Binomial, Gamma, NegativeBinomial, Poisson, StudentT
from gpyx.results.response import ClassPrediction, ResponsePrediction
from gpyx.results.student import StudentPrediction
from tests.test_predictions import mixture, normal

FOUR = torch.tensor(4.0).double()
CASES = {
    "poisson": (Poisson(), 1.0, lambda f: stats.poisson(np.exp(f))),
    "sharp poisson": (Poisson(), 9.0, lambda f: stats.poisson(np.exp(f))),
    "binomial": (Binomial(10 * FOUR.expand(2)), -1.0, lambda f: stats.binom(40, special.expit(f))),
    "negative_binomial": (NegativeBinomial(FOUR), 2.0, lambda f: stats.nbinom(4, 4 / (4 + np.exp(f)))),
    "gamma": (Gamma(FOUR), -3.0, lambda f: stats.gamma(4, scale=np.exp(f) / 4)),
    "beta": (Beta(FOUR), 0.5, lambda f: stats.beta(4 * special.expit(f), 4 * special.expit(-f))),
    "student_t": (StudentT(FOUR / 100, FOUR), 7.0, lambda f: stats.t(4, f, 0.04)),
}
GRID = np.linspace(-8, 8, 8001)
WEIGHTS = special.softmax(-(GRID**2) / 2)


@pytest.mark.parametrize("name", CASES)
def test_intervals_probabilities_and_densities_of_observations(name):
    family, centre, given = CASES[name]
    prediction, exact = ResponsePrediction(normal(centre, 0.64, 2), family), given(centre + 0.8 * GRID)
    for probability, (end, _) in zip((0.05, 0.95), prediction.interval(0.9), strict=True):
        end = end.item()
        below = exact.cdf(end) @ WEIGHTS
        assert prediction.cdf(end)[0].item() == pytest.approx(below, abs=1e-5)
        if family.is_discrete:
            assert exact.cdf(end - 1) @ WEIGHTS < probability <= below
        else:
            assert below == pytest.approx(probability, abs=1e-5)
        density = (exact.pmf if family.is_discrete else exact.pdf)(end) @ WEIGHTS
        assert prediction.log_density([end, end])[0].item() == pytest.approx(np.log(density), abs=1e-4)
    assert prediction.cdf([-np.inf, np.inf]).tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize("name", CASES)
def test_the_mean_of_an_observation_has_its_own_distribution(name):
    family, centre, given = CASES[name]
    prediction = ResponsePrediction(normal(centre, 0.64, 2), family).expectation
    means, (lower, upper) = given(centre + 0.8 * GRID).mean(), prediction.interval(0.9)
    assert prediction.mean[0].item() == pytest.approx(means @ WEIGHTS, rel=1e-5)
    assert prediction.variance[0].item() == pytest.approx(np.cov(means, aweights=WEIGHTS, ddof=0), rel=1e-4)
    assert upper[0].item() == pytest.approx(given(centre + 0.8 * stats.norm.ppf(0.95)).mean())
    assert prediction.cdf(lower)[0].item() == pytest.approx(0.05)
    step = 1e-6 * (upper - lower)
    slope = (prediction.cdf(upper + step) - prediction.cdf(upper)) / step
    assert prediction.log_density(upper).exp().tolist() == pytest.approx(slope.tolist(), rel=1e-4)


@pytest.mark.parametrize("prediction", [normal(1.0, 0.5), StudentPrediction(normal(1.0, 0.5), 5)])
def test_the_cdf_of_a_continuous_prediction_inverts_its_interval(prediction):
    assert [prediction.cdf(end)[0].item() for end in prediction.interval(0.8)] == pytest.approx([0.1, 0.9])


def test_certain_values_classes_and_mixtures_have_a_cdf():
    assert normal(1.0, 0.0, 3).cdf([0.9, 1.0, np.nan]).tolist() == pytest.approx([0, 1, np.nan], nan_ok=True)
    assert ClassPrediction(torch.full((3,), 0.25)).cdf([-1, 0.5, 1]).tolist() == [0, 0.75, 1]
    counts = mixture()
    step = counts.cdf(3) - counts.cdf(2.5)
    assert step.tolist() == pytest.approx(counts.log_density(torch.full((8,), 3)).exp().tolist(), rel=1e-4)
    assert counts.expectation.cdf(counts.expectation.interval(0.8)[1]).tolist() == pytest.approx(
        [0.9] * 8, abs=0.03
    )

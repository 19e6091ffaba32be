"""Intervals and scores that rest on draws: against exact values, and from several threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from linear_operator.operators import DiagLinearOperator
from scipy import integrate, special, stats

import gpyx
from gpyx.observations.families import Bernoulli, Beta, Gamma, NegativeBinomial, Poisson
from gpyx.results.response import ClassPrediction, ResponsePrediction
from gpyx.results.student import StudentPrediction
from tests.support import assert_each_near, wave

SHAPE, RATE, SHARE = torch.tensor(4.0), np.exp(1.5), special.expit(1.5)
FAMILIES = {
    "bernoulli": (Bernoulli(), stats.bernoulli(SHARE)),
    "beta": (Beta(SHAPE), stats.beta(4 * SHARE, 4 * (1 - SHARE))),
    "poisson": (Poisson(), stats.poisson(RATE)),
    "negative_binomial": (NegativeBinomial(SHAPE), stats.nbinom(4, 4 / (4 + RATE))),
    "gamma": (Gamma(SHAPE), stats.gamma(4, scale=RATE / 4)),
}


def normal(mean, variance, rows=200):
    mean, variance = (torch.full((rows,), value, dtype=torch.float64) for value in (mean, variance))
    return gpyx.Prediction(mean, [DiagLinearOperator(variance)])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_known_latent_value_gives_the_intervals_and_the_score_of_the_family(name):
    family, exact = FAMILIES[name]
    prediction, y = ResponsePrediction(normal(1.5, 0.0), family), exact.median()
    assert [end.median().item() for end in prediction.interval(0.8)] == pytest.approx(
        exact.interval(0.8), rel=0.01
    )
    grid = np.linspace(0, 60, 60_001)
    crps = np.trapezoid((exact.cdf(grid) - (grid >= y)) ** 2, grid)
    assert prediction.crps(np.full(200, y)).mean().item() == pytest.approx(crps, rel=0.03)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_vague_latent_value_still_has_an_interval(name):
    lower, upper = ResponsePrediction(normal(0.0, 1e5, rows=2), FAMILIES[name][0]).interval()
    assert (lower >= 0).all() and (upper > lower).all()


@pytest.mark.parametrize(("mean", "sd"), [(0.0, 0.01), (3.0, 0.5), (-1.0, 1.6), (2.0, 8.0)])
def test_the_variance_of_a_probability(mean, sd):
    def moment(power):
        return integrate.quad(lambda z: special.expit(mean + sd * z) ** power * stats.norm.pdf(z), -9, 9)[0]

    actual = Bernoulli().variance_of_mean(*torch.tensor([[mean], [sd**2]], dtype=torch.float64))
    assert_each_near(actual[0], moment(2) - moment(1) ** 2, 1e-3)


def test_two_classes_score_alike_with_and_without_a_latent_prediction():
    response, y = ResponsePrediction(normal(1.0, 2.0), Bernoulli()), torch.arange(200) % 4 > 0
    assert gpyx.scores(ClassPrediction(response.mean), y) == pytest.approx(gpyx.scores(response, y), rel=1e-5)


def test_several_classes_are_refused_with_the_way_out():
    with pytest.raises(TypeError, match="sklearn.metrics"):
        gpyx.scores(ClassPrediction(torch.full((2, 3), 1 / 3)), [0, 2])


def mixture():
    x, y = wave(30)
    model = gpyx.VecchiaGP(x, (5 * y.exp()).round(), likelihood="poisson", num_neighbors=4)
    return gpyx.sample_posterior(model, 4, num_warmup=2).predict(x[:8], num_draws=3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ResponsePrediction(normal(1.0, 0.5), Poisson()),
        lambda: StudentPrediction(normal(1.0, 0.5), 5),
        mixture,
    ],
    ids=["counts", "student", "mixture"],
)
def test_threads_get_the_serial_results_and_only_samples_use_the_global_generator(build):
    prediction = build()

    def results(_):
        return [
            *gpyx.scores(prediction, torch.full_like(prediction.mean, 3)).values(),
            *prediction.interval()[1].tolist(),
        ]

    torch.manual_seed(7)
    state, first = torch.get_rng_state(), prediction.sample(2)
    torch.set_rng_state(state)
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(results, range(6)))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(prediction.sample(2), first) and not torch.equal(prediction.sample(2), first)
    np.testing.assert_allclose(threaded, [results(None)] * 6, rtol=1e-6)

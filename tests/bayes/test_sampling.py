"""NUTS against closed forms, and on each kind of model."""

import pickle
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.priors import GammaPrior, LKJPrior
from linear_operator.operators import DiagLinearOperator
from scipy import stats

import gpyx
from gpyx.bayes.posterior_density import PosteriorDensity
from tests.support import StockGP, assert_each_near, assert_near, wave

SHORT = {"num_draws": 8, "num_warmup": 8}


class TiedNoiseGP(StockGP):
    """The conjugate model in stock parts: the noise is a tenth of the output scale."""

    def __init__(self, x, y):
        kernel = ScaleKernel(MaternKernel(1.5).requires_grad_(False)).double()
        kernel.base_kernel.lengthscale = 0.3
        kernel.register_prior("precision_prior", GammaPrior(2.0, 1.0), lambda module: 1 / module.outputscale)
        likelihood = GaussianLikelihood()
        likelihood.noise_covar = TiedNoise(kernel)
        super().__init__(
            x,
            y,
            gpyx.VecchiaKernel(kernel, 8, neighbors="nearest"),
            likelihood=likelihood,
            mean=gpyx.BasisMean("linear"),
        )


class TiedNoise(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernels = [kernel]

    def forward(self, *params, shape):
        return DiagLinearOperator(0.1 * self.kernels[0].outputscale.expand(shape))


def test_nuts_matches_the_conjugate_posterior():
    x, y = wave(30)
    # A flat prior on beta takes p / 2 from the shape; the conjugate model's prior does not.
    exact = gpyx.ConjugateGP(
        x,
        y,
        basis="linear",
        lengthscale=0.3,
        noise_ratio=0.1,
        prior_shape=2 - 3 / 2,
        prior_scale=1,
        num_neighbors=8,
    )
    gpyx.fit(exact)
    draws = gpyx.sample_posterior(TiedNoiseGP(x, y), 500)
    scales = draws.values["covar_module.base_kernel.outputscale"]
    law = stats.invgamma(exact.posterior_shape, scale=exact.posterior_scale.item())
    size = draws.effective_size["covar_module.base_kernel.outputscale"].item()
    assert size > 100 and stats.kstest(scales, law.cdf).statistic < 1.63 / size**0.5
    deviations = exact.mean_module.beta_covariance.diagonal().sqrt()
    assert ((draws.beta.mean(0) - exact.mean_module.beta) / deviations).abs().max() < 0.15
    assert (draws.beta.std(0) / deviations).log().abs().max() < 0.12
    new_x = torch.tensor([[0.5, 0.5], [1.5, 1.5]]).double()
    ours, theirs = draws.predict(new_x, num_draws=150), exact.predict(new_x)
    assert (ours.variance / theirs.variance).log().abs().max() < 0.2
    for end, expected in zip(ours.interval(0.9), theirs.interval(0.9), strict=True):
        assert ((end - expected) / theirs.variance.sqrt()).abs().max() < 0.25


def test_the_density_is_the_conjugate_one():
    x, y = wave(30)
    exact = gpyx.ConjugateGP(
        x,
        y,
        basis="linear",
        lengthscale=0.3,
        noise_ratio=0.1,
        prior_shape=0.5,
        prior_scale=1,
        num_neighbors=8,
    )
    gpyx.fit(exact)
    law, density, gaps = (
        stats.invgamma(15.5, scale=exact.posterior_scale.item()),
        PosteriorDensity(TiedNoiseGP(x, y)),
        [],
    )
    for log_scale in -2.0, 0.0, 1.0:
        density.set(np.array([log_scale]))
        gaps.append(density().item() - law.logpdf(np.exp(log_scale)) - log_scale)
    assert np.ptp(gaps) < 1e-5


def test_the_gradient_of_the_density():
    x, y = wave(30)
    base = MaternKernel(lengthscale_prior=GammaPrior(2.0, 4.0), lengthscale_constraint=Interval(0.01, 3))
    kernel = gpyx.CoregionalizationKernel(base, 3, correlation_prior=LKJPrior(3, 2.0))
    model = gpyx.MultiOutputGP(x, torch.stack([y, y.flip(0), y.square()], -1), kernel, num_neighbors=6)
    model.covar_module.freeze_plan()
    density = PosteriorDensity(model)
    centre = density.get() + 0.3

    def value(position):
        density.set(position)
        return density()

    slopes = [
        (value(centre + step) - value(centre - step)).item() / 2e-5 for step in 1e-5 * np.eye(len(centre))
    ]
    assert_near(density.gradient(value(centre)), np.array(slopes), 1e-6)


def test_the_mixture_agrees_with_its_samples(device):
    x, y = (part.to(device) for part in wave(25))
    model = gpyx.VecchiaGP(x, y, num_neighbors=6)
    prediction = gpyx.sample_posterior(model, **SHORT).predict(x[:3] + 0.2)
    samples, (lower, upper) = prediction.sample(40_000), prediction.interval(0.8)
    assert ((samples.mean(0) - prediction.mean) / prediction.variance.sqrt()).abs().max() < 0.03
    assert_each_near(samples.var(0), prediction.variance, 0.05)
    for share in (samples < lower).double().mean(0), (samples > upper).double().mean(0):
        assert (share - 0.1).abs().max() < 0.01


def test_default_priors_follow_the_units():
    (x, y), results = wave(40), []
    for factor in 1, 1e6:
        density = PosteriorDensity(gpyx.VecchiaGP(x / factor, y * factor, num_neighbors=6))
        density.set(density.get() + 1)
        results.append(density.gradient(density()))
    assert_near(*results, 1e-6)


MODELS = {
    "fic": lambda x, y: gpyx.FICGP(x, y, num_inducing=15),
    "conjugate": lambda x, y: gpyx.ConjugateGP(x, y, lengthscale=0.5, noise_ratio=0.1, num_neighbors=6),
    "rvm": lambda x, y: gpyx.RVM(x, y),
    "latent mesh": lambda x, y: gpyx.VecchiaGP(x, y, num_neighbors=12, neighbors="mesh", variant="latent"),
    "float32": lambda x, y: gpyx.VecchiaGP(x.float(), y.float(), basis="none", num_neighbors=8),
    "stock": lambda x, y: StockGP(
        x, y, gpyx.VecchiaKernel(ScaleKernel(MaternKernel()), 8), mean=ConstantMean()
    ),
    "counts": lambda x, y: gpyx.VecchiaGP(x, (30 * y.exp()).round(), likelihood="poisson", num_neighbors=6),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_model_is_sampled_and_left_as_it_was(name):
    x, y = wave(50)
    model = MODELS[name](x, y)
    gpyx.fit(model)
    before = deepcopy(model.state_dict())
    draws = gpyx.sample_posterior(model, **SHORT)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(len(values.unique()) > 1 for values in draws.values.values())
    prediction, targets = pickle.loads(pickle.dumps(draws)).predict(x, num_draws=4), model.train_targets
    lower, upper = prediction.interval(0.99)
    assert prediction.mean.dtype == targets.dtype and prediction.sample(2).shape == (2, 50)
    assert ((lower <= targets) & (targets <= upper)).double().mean() > 0.9
    assert (prediction.mean - targets).std() < 0.4 * targets.std()


def test_two_outputs_in_two_chains():
    x, y = wave(30)
    table = torch.stack([y, 100 - 20 * y + torch.randn(30)], -1)
    table[15:, 1] = torch.nan
    model = gpyx.MultiOutputGP(x, table, neighbors="mesh", num_neighbors=12)
    draws = gpyx.sample_posterior(model, 4, num_warmup=4, num_chains=2)
    assert draws.beta.shape == (8, 2)
    assert (draws.values["covar_module.base_kernel.correlation"][:, 0, 1] < -0.5).all()
    prediction = draws.predict(x[15:], num_draws=3)
    assert prediction.sample(4).shape == (4, 15, 2) and prediction.interval()[0].shape == (15, 2)
    assert (prediction.mean[:, 1] - 100 + 20 * y[15:]).std() < 10 * y.std()


def test_known_noise_and_no_warning_from_trial_steps():
    x, y = wave(60)
    model = gpyx.VecchiaGP(x, y, noise=torch.full((60,), 0.01), num_neighbors=8)
    draws = gpyx.sample_posterior(model, **SHORT)
    noisy, latent = (draws.predict(x[:2], noise=noise, num_draws=2) for noise in (0.5, False))
    assert_each_near(noisy.variance, latent.variance + 0.5)


def test_ctrl_c_leaves_the_model_as_it_was():
    calls = []

    def basis(x):
        calls.append(1)
        if len(calls) == 150:
            raise KeyboardInterrupt
        return x

    model = gpyx.VecchiaGP(*wave(20), basis=basis, num_neighbors=5).eval()
    before = deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt):
        gpyx.sample_posterior(model)
    assert not model.training
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_refusals(monkeypatch):
    x, y = wave(20)
    with pytest.raises(ValueError, match="at least 4 draws"):
        gpyx.sample_posterior(gpyx.VecchiaGP(x, y), 1)
    with pytest.raises(ValueError, match="the model has 0"):
        gpyx.sample_posterior(gpyx.VecchiaGP(x, y).requires_grad_(False))
    with pytest.raises(ValueError, match="batch of models"):
        gpyx.sample_posterior(StockGP(x, y.expand(2, -1), gpyx.VecchiaKernel(MaternKernel())))
    monkeypatch.setitem(sys.modules, "pyro.infer", None)
    with pytest.raises(ImportError, match=r"gpyx\[bayes\]"):
        gpyx.sample_posterior(gpyx.VecchiaGP(x, y))

"""Non-Gaussian data."""

import gpytorch
import numpy as np
import pytest
import torch

import gpyx
from gpyx.observations import working
from gpyx.vecchia.factor.batch import Batch
from tests.support import StockGP, assert_each_near, assert_near, load_reference, log_likelihood, wave
from tests.vecchia.oracles import gradients, matern, reference_kernel

FAMILIES = ["bernoulli", "poisson", "gamma", "negative_binomial", "beta"]


def simulate(family, n, seed=0):
    x, latent = wave(n, noise=0, seed=seed)
    likelihood = gpyx.LaplaceLikelihood(family).double()
    if hasattr(likelihood, "raw_shape"):
        likelihood.shape = 6.0
    return x, likelihood(1.5 * latent + 0.5).sample(), likelihood


@pytest.mark.parametrize("variant", ["latent", "sgv", "response_first"])
@pytest.mark.parametrize(
    ("name", "family"), [("logistic", "bernoulli"), ("poisson", "poisson"), ("gamma", "gamma")]
)
def test_modes_and_likelihoods_match_gpvecchia(name, family, variant, backend):
    case = load_reference(f"gpvecchia_laplace_{name}")
    likelihood, mean = gpyx.LaplaceLikelihood(family).double(), gpytorch.means.ConstantMean().double()
    mean.constant = case["prior_mean"]
    if family == "gamma":
        likelihood.shape = case["shape"]
    x, y, options = case["x"], case["y"].double(), {"ordering": case["order"], "neighbors": case["neighbors"]}
    if variant == "response_first":
        kernel = gpyx.VecchiaKernel(reference_kernel(case), **options)
        (prior,) = kernel._priors_under(Batch(kernel.base_kernel, x, y, y.new_ones(())), variant)
        data = y[None, prior.plan.rows], mean(x)[None], x[None, :, :0]
        problem = working.Problem([prior], likelihood.family, *data, is_variational=False)
        with torch.no_grad():
            moments = mean(x).expand(2, 1, -1)
            for _ in range(40):
                moments = working.working_model(problem, moments).moments
        assert_near(moments[0, 0, prior.plan.slots], case["zy_mode"], 1e-7)
        return
    kernel = gpyx.VecchiaKernel(reference_kernel(case), variant=variant, **options)
    assert_near(
        log_likelihood(StockGP(x, y, kernel, likelihood=likelihood, mean=mean)),
        case[f"{variant}_loglik"],
        1e-7,
    )
    assert_near(likelihood.last_moments[0][1][0, 0], case[f"{variant}_mode"], 1e-7)


@pytest.mark.parametrize("variant", ["latent", "sgv"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_include_the_movement_of_the_mode(family, variant, device):
    x, y, likelihood = simulate(family, 60)
    kernel = gpyx.VecchiaKernel(matern(), 4, variant=variant).freeze_plan()
    model = StockGP(x.to(device), y.to(device), kernel, likelihood=likelihood, mean=gpyx.BasisMean("linear"))
    centre = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def value_at(position):
        torch.nn.utils.vector_to_parameters(position, model.parameters())
        return log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood)

    steps = 1e-3 * torch.eye(len(centre)).to(centre)
    differences = torch.stack([value_at(centre + step) - value_at(centre - step) for step in steps]) / 2e-3
    assert_near(gradients(value_at(centre), model), differences, 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_families_agree_with_their_distributions(family):
    _, y, likelihood = simulate(family, 20)
    latent, definition = torch.randn(20).double().requires_grad_(), likelihood.family
    _, gradient, weight = definition.expected(y, latent, torch.zeros_like(y))
    assert_near(gradient, torch.autograd.grad(definition.distribution(latent).log_prob(y).sum(), latent)[0])
    if family != "beta":
        assert_near(weight, -torch.autograd.grad(gradient.sum(), latent)[0])
    mean, variance = torch.tensor([[0.7], [0.3]]).double()
    draws = definition.distribution(mean + variance.sqrt() * torch.randn(400_000)).sample()
    assert_near(definition.predictive_mean(mean, variance)[0], draws.mean(), 0.01)
    assert_each_near(definition.predictive_variance(mean, variance)[0], draws.var(), 0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ready_made_model_recovers_the_field_and_covers(family):
    (x, y, truth), (new_x, new_y, _) = simulate(family, 1500), simulate(family, 400, seed=1)
    model = gpyx.VecchiaGP(x.numpy(), y.numpy(), likelihood=family, num_neighbors=12)
    assert isinstance(model, gpyx.VecchiaGP) and gpyx.fit(model).converged
    latent, prediction = 1.5 * wave(400, noise=0, seed=1)[1] + 0.5, model.predict(new_x)
    assert (model.predict(new_x, noise=False).mean - latent).square().mean().sqrt() < 0.3
    assert ((prediction.mean - truth(latent).mean) ** 2).mean() < 0.1 * truth(latent).variance.mean()
    lower, upper = prediction.interval(0.9)
    assert ((lower <= new_y) & (new_y <= upper)).double().mean() > 0.86
    assert prediction.sample(3).shape == (3, 400)
    if hasattr(truth, "raw_shape"):
        assert 4 < model.likelihood.shape < 9


def test_exposure_scales_the_rate():
    x, latent = wave(200, noise=0)
    exposure = 10 ** (4 * torch.rand(200).double())
    model = gpyx.VecchiaGP(
        x, torch.poisson(exposure * latent.exp()), likelihood="poisson", exposure=exposure, num_neighbors=10
    )
    assert gpyx.fit(model).converged
    rate = model.predict(x, exposure=1).mean
    assert (rate.log() - latent).abs().mean() < 0.05
    assert_near(model.predict(x, exposure=exposure).mean, exposure * rate)


def test_separable_classes_with_names_give_finite_probabilities():
    x, _ = wave(80)
    labels = np.where(x[:, 0] > 0.5, "wet", "dry")
    for basis in ("constant", "linear"):
        model = gpyx.VecchiaGP(x, labels, likelihood="bernoulli", basis=basis, num_neighbors=8)
        gpyx.fit(model)
        probability = model.predict([[0.05, 0.5], [0.95, 0.5]]).mean
        assert (
            model.classes.tolist() == ["dry", "wet"]
            and 0 <= probability[0] < 0.2
            and 0.8 < probability[1] <= 1
        )


def test_a_stock_loop_trains_and_predicts():
    x, y, _ = simulate("poisson", 150)
    likelihood = gpyx.LaplaceLikelihood("poisson")
    model = StockGP(
        x.float(),
        y.float(),
        gpyx.VecchiaKernel(matern(lengthscale=2.0), 8),
        likelihood=likelihood,
        mean=gpytorch.means.ConstantMean(),
    )
    optimizer, before = torch.optim.Adam(model.parameters(), 0.3), log_likelihood(model).item()
    for _ in range(12):
        optimizer.zero_grad()
        (-log_likelihood(model)).backward()
        optimizer.step()
    assert log_likelihood(model) > before + 5
    prediction = likelihood(model.eval()(x[:30].float()))
    assert (prediction.variance > prediction.mean).all() and prediction.sample((2,)).shape == (2, 30)


@pytest.mark.parametrize(
    ("family", "y", "message"),
    [
        ("poisson", [1, 2, 0.5], "Row 2"),
        ("gamma", [1, 0, 3], "Row 1"),
        ("beta", [1, 0.5, 0.5], "Row 0"),
        ("bernoulli", [1, 1, 1], "two classes"),
        ("bernoulli", [1, 2, 3], "two classes"),
        ("probit", [0, 1, 1], "must be one of"),
    ],
)
def test_impossible_observations_are_refused(family, y, message):
    with pytest.raises(ValueError, match=message):
        gpyx.VecchiaGP([0, 1, 2], y, likelihood=family)


def test_a_stock_model_fitted_with_exposures_refuses_counts_without_them():
    x, y = wave(30)
    likelihood = gpyx.LaplaceLikelihood("poisson", exposure=torch.full_like(y, 50.0))
    model = StockGP(x, (50 * y.exp()).round(), gpyx.VecchiaKernel(matern(), 5), likelihood=likelihood)
    latent = model.eval()(x[:3] + 0.01)
    assert_near(likelihood(latent, exposure=50.0).mean, 50 * likelihood(latent, exposure=1.0).mean)
    for use in lambda counts: counts.mean, lambda counts: counts.sample():
        with pytest.raises(ValueError, match="Pass exposure="):
            use(likelihood(latent))


@pytest.mark.parametrize(("n", "variant"), [(100, "latent"), (900, "sgv")])
def test_repr_shows_the_variant_in_use(n, variant):
    (x, y), kernel = wave(n), gpyx.VecchiaKernel(matern(), 5)
    log_likelihood(StockGP(x, (y > 0).double(), kernel, likelihood=gpyx.LaplaceLikelihood("bernoulli")))
    assert f"variant={variant!r}, prediction='multiscale'" in repr(kernel)

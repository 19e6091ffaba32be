"""Variational sites, for every family and both approximations."""

import numpy as np
import pytest
import torch
from gpytorch.means import ConstantMean

import gpyx
from gpyx.observations import working
from gpyx.observations.families import StudentT
from gpyx.observations.families.logit_link import expected_logistic
from gpyx.sklearn import FICClassifier, VecchiaClassifier
from tests.support import StockGP, assert_near, log_likelihood, wave
from tests.vecchia.oracles import gradients, matern

FAMILIES = [
    "bernoulli",
    "binomial",
    "categorical",
    "poisson",
    "negative_binomial",
    "gamma",
    "beta",
    "student_t",
]
PROFILED = gpyx.ProfiledMarginalLogLikelihood


def stock(family, n, kernel, mean=None, network=None):
    """A stock model on simulated data, and the call's arguments for new rows."""
    x, latent = wave(n, noise=0)
    per_row = {"trials": 5} if family == "binomial" else {}
    batch = (3,) if family == "categorical" else ()
    options = {"num_classes": 3} if batch else {name: torch.full((n,), 5.0) for name in per_row}
    likelihood = gpyx.VariationalLikelihood(family, **options).double()
    if hasattr(likelihood, "raw_shape"):
        likelihood.shape = 4.0
    latent = torch.stack([latent, -latent, x[:, 0]]) if batch else latent
    y = likelihood(2 * latent, **per_row).sample().double()
    mean = mean or ConstantMean(batch_shape=torch.Size(batch))
    return StockGP(x, y, kernel, likelihood=likelihood, mean=mean, network=network), per_row


@pytest.mark.parametrize("family", FAMILIES)
def test_the_posterior_and_the_bound_are_near_those_of_importance_sampling(family):
    model, per_row = stock(family, 8, gpyx.VecchiaKernel(matern()))
    (x,), y, bound = model.train_inputs, model.train_targets, log_likelihood(model).item()
    with torch.no_grad():
        root = torch.linalg.cholesky(model.covar_module.base_kernel(x).to_dense())
        draws = torch.randn(60_000, *model.mean_module(x).shape).double() @ root.T
        logs = model.likelihood(draws, **per_row).log_prob(y).sum(-1)
        fitted = model.eval()(x + 1e-9).mean
    mean = torch.tensordot(logs.softmax(0), draws, 1)
    sd = torch.tensordot(logs.softmax(0), (draws - mean).square(), 1).sqrt()
    assert ((fitted - mean).abs() < 0.15 * sd).all()
    assert -0.05 < logs.logsumexp(0) - np.log(len(logs)) - bound < 1.0


@pytest.mark.parametrize("approximation", ["fic", "sr", "variational"])
def test_fic_reaches_the_maximum_of_the_dense_bound(approximation):
    kernel = gpyx.FICKernel(matern(), wave(6, seed=1)[0], approximation=approximation)
    model, _ = stock("poisson", 20, kernel)
    (x,), y = model.train_inputs, model.train_targets
    with torch.no_grad():
        cross = kernel.base_kernel(x, kernel.inducing_points).to_dense()
        covariance = cross @ kernel.base_kernel(kernel.inducing_points).to_dense().inverse() @ cross.T
        rest = kernel.base_kernel(x, diag=True) - covariance.diagonal()
    root = torch.linalg.cholesky(covariance + (rest * (approximation == "fic") + 1e-10).diag())
    mean, factor = torch.zeros_like(y).requires_grad_(), torch.eye(20).double().div(2).requires_grad_()
    optimizer = torch.optim.LBFGS([mean, factor], max_iter=500, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        variance = (root @ factor.tril()).square().sum(1) + rest * (approximation == "variational")
        fit = y * (root @ mean) - (root @ mean + variance / 2).exp() - (y + 1).lgamma()
        divergence = (
            factor.tril().square().sum() + mean @ mean - 20
        ) / 2 - factor.diagonal().abs().log().sum()
        (value := divergence - fit.sum()).backward()
        return value

    optimizer.step(loss)
    kernel.eval()
    assert_near(log_likelihood(model), -loss(), 1e-5)


KERNELS = {
    "sgv": lambda: gpyx.VecchiaKernel(matern(), 4, variant="sgv", neighbors="nearest").freeze_plan(),
    "knots": lambda: gpyx.VecchiaKernel(matern(), 3, rank=5).freeze_plan(),
    "fic": lambda: gpyx.FICKernel(matern(), wave(8, seed=1)[0]),
}


@pytest.mark.parametrize(
    ("family", "kernel"), [*((family, "sgv") for family in FAMILIES), ("poisson", "knots"), ("beta", "fic")]
)
def test_gradients_include_the_movement_of_the_sites(family, kernel, device):
    model, _ = stock(family, 40, KERNELS[kernel](), gpyx.BasisMean("linear"))
    (x,), y = model.to(device).train_inputs, model.train_targets
    centre = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def value_at(position):
        torch.nn.utils.vector_to_parameters(position, model.parameters())
        # In eval mode the kernel asks for the sites to full accuracy.
        model.train().covar_module.eval()
        return PROFILED(model.likelihood, model)(model(x), y)

    step = 1e-3 * torch.randn_like(centre)
    slope = (value_at(centre + step) - value_at(centre - step)) / 2
    assert_near(gradients(value_at(centre), model) @ step, slope, 1e-3)


def test_knots_bring_the_bound_near_the_exact_one():
    def bound(*args, **options):
        torch.manual_seed(0)
        return log_likelihood(stock("bernoulli", 150, gpyx.VecchiaKernel(matern(), *args, **options))[0])

    exact = bound()
    assert (bound(2, rank=60) - exact).abs() < (bound(2, neighbors="nearest") - exact).abs() / 5


@pytest.mark.parametrize("sd", [0.01, 1.0, 30.0])
def test_logistic_expectations_hold_at_any_variance(sd):
    mean, grid = torch.tensor([-12.0, -1.0, 0.0, 4.0]).double(), torch.linspace(-9, 9, 4001).double()
    at_nodes = expected_logistic(2.0 + 0 * mean, 3.0 + 0 * mean, mean + sd * grid[:, None], torch.zeros(()))
    actual = expected_logistic(2.0 + 0 * mean, 3.0 + 0 * mean, mean, torch.full_like(mean, sd))
    for part, values in zip(actual, at_nodes, strict=True):
        torch.testing.assert_close(part, (-grid.square() / 2).softmax(0) @ values, rtol=1e-4, atol=1e-8)


def test_sparse_counts_keep_their_total_and_their_zeros():
    x, _ = wave(300)
    root = torch.linalg.cholesky(matern(lengthscale=0.03).double()(x).to_dense().detach())
    latent = root @ torch.randn(300).double()
    y = torch.poisson((3 * latent / latent.std() - 4).exp())
    model = gpyx.VecchiaGP(x, y, likelihood="poisson", num_neighbors=8, neighbors="nearest")
    assert gpyx.fit(model).converged
    assert abs(model.predict(wave(300, seed=1)[0]).cdf(0).mean() - (y == 0).double().mean()) < 0.03
    assert model.predict(x).mean.sum().item() == pytest.approx(y.sum().item(), rel=0.1)


def test_a_level_without_counts_is_predicted_to_have_none():
    x, latent = wave(100, noise=0)
    level = torch.arange(100) < 5
    x = torch.cat([x, level[:, None]], 1)
    model = gpyx.VecchiaGP(x, torch.poisson(latent.exp()) * ~level, likelihood="poisson", covariates=[2])
    gpyx.fit(model)
    assert model.predict(x[:5]).mean.max() < 0.1


@pytest.mark.parametrize(("kind", "options"), [(gpyx.VecchiaGP, {}), (gpyx.FICGP, {"active_set": range(12)})])
def test_trials_and_sorted_rows_give_one_fit(kind, options):
    x, latent = wave(30, noise=0)
    trials = torch.randint(5, 30, (30,))
    y = torch.distributions.Binomial(trials, logits=2 * latent - 1).sample().long()
    options = {name: x[rows] for name, rows in options.items()}
    rows = torch.cat([x.repeat_interleave(y, 0), x.repeat_interleave(trials - y, 0)])
    counted = kind(x, y, likelihood="binomial", trials=trials, **options)
    listed = kind(rows, torch.arange(len(rows)) < y.sum(), likelihood="bernoulli", **options)
    assert gpyx.fit(counted, tolerance=1e-3).converged and gpyx.fit(listed, tolerance=1e-3).converged
    new_x = wave(20, seed=1)[0]
    assert_near(listed.predict(new_x).mean, counted.predict(new_x, trials=1).mean, 0.02)
    assert_near(
        counted.predict(new_x, trials=range(20)).mean,
        torch.arange(20) * counted.predict(new_x, trials=1).mean,
    )
    with pytest.raises(ValueError, match="trials="):
        counted.predict(new_x)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_student_t_ignores_outliers_in_any_unit(unit):
    (x, y), (new_x, truth) = wave(150), wave(100, noise=0, seed=1)
    y[:3] = torch.tensor([5.0, -4.0, -9999.0])
    model = gpyx.VecchiaGP(x, unit * y, likelihood="student_t")
    assert gpyx.fit(model).converged and model.likelihood.degrees_of_freedom < 5
    assert (model.predict(new_x).mean / unit - truth).square().mean().sqrt() < 0.08


@pytest.mark.parametrize(
    "classifier", [VecchiaClassifier(), FICClassifier(num_inducing=15)], ids=["vecchia", "fic"]
)
def test_classifiers_take_several_classes(classifier):
    def labelled(n, seed):
        x, _ = wave(n, seed=seed)
        return x.numpy(), np.array(["low", "mid", "top"])[(3 * x[:, 0]).long()]

    new_x, new_y = labelled(100, 1)
    probabilities = classifier.fit(*labelled(60, 0)).predict_proba(new_x)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert classifier.score(new_x, new_y) > 0.9 and np.median(probabilities.max(1)) > 0.9
    assert len(classifier.model_.summary(standard_errors=False).coefficients()) == 3


@pytest.mark.parametrize("family", ["binomial", "categorical"])
@pytest.mark.parametrize("kernel", ["sgv", "fic"])
def test_a_stock_loop_trains_a_network(family, kernel):
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    model, per_row = stock(family, 50, KERNELS[kernel](), network=network)
    optimizer, before = torch.optim.Adam(model.parameters(), 0.1), log_likelihood(model).item()
    for _ in range(5):
        optimizer.zero_grad()
        (-log_likelihood(model)).backward()
        optimizer.step()
    assert log_likelihood(model) > before + 1 and network[0].weight.grad.any()
    prediction = model.likelihood(model.eval()(wave(7, seed=1)[0]), **per_row)
    assert prediction.mean.shape == model.mean_module(torch.zeros(7, 2)).shape
    assert prediction.sample((2,)).shape == (2, 7)


@pytest.mark.parametrize("inference", ["variational", "laplace"])
def test_a_checkpoint_restores_its_method(inference):
    x, y = wave(30)
    other = {"variational": "laplace", "laplace": "variational"}[inference]
    source, model = (
        gpyx.VecchiaGP(x, y > 0, likelihood="bernoulli", inference=each) for each in (inference, other)
    )
    expected = source.predict(x).mean
    assert (model.predict(x).mean - expected).abs().max() > 1e-3
    model.load_state_dict(source.state_dict())
    assert_near(model.predict(x).mean, expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": "binomial"}, "need their trials="),
        ({"likelihood": "binomial", "trials": [3, 3, 1]}, "Row 2 of y"),
        ({"likelihood": "binomial", "trials": 2.5}, "whole numbers"),
        ({"likelihood": "poisson", "trials": 3}, "Only binomial"),
        ({"likelihood": "student_t", "inference": "laplace"}, "does not cover"),
        ({"noise": "changing"}, "varying"),
    ],
)
def test_mismatched_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gpyx.FICGP([0, 1, 2], [0, 1, 2], **options)


def test_weights_act_as_repeats_under_a_wide_posterior():
    (x, y), repeats = wave(30, noise=0.3), 1 + torch.arange(30) % 3
    weighted = gpyx.VecchiaGP(x, y > 0, matern(), likelihood="bernoulli", sample_weight=repeats)
    rows = torch.arange(30).repeat_interleave(repeats)
    repeated = gpyx.VecchiaGP(x[rows], y[rows] > 0, matern(), likelihood="bernoulli")
    assert_near(weighted.predict(x).mean, repeated.predict(x).mean, 1e-3)


def test_students_expected_density_is_the_average_and_no_loose_bound():
    y, sd = torch.tensor([0.0, 0.5, 2.0, 30.0]).double(), torch.tensor([0.3, 0.3, 0.5, 2.0]).double()
    family, grid = StudentT(y.new_tensor(0.3), y.new_tensor(3.0)), torch.linspace(-8, 8, 4001).double()
    densities = family.log_density(y.unsqueeze(-1), sd.unsqueeze(-1) * grid)
    average = densities @ (-grid.square() / 2).softmax(0)
    value, gradient, _ = family.expected(y, mean := torch.zeros_like(y).requires_grad_(), sd)
    assert (value - average).abs().max() < 2e-3
    assert_near(gradient, torch.autograd.grad(value.sum(), mean)[0])


def test_a_named_rule_predicts_classes_as_the_exact_gp_does_from_the_same_sites():
    (x, f), (new_x, _) = wave(1200), wave(50, seed=1)
    y = torch.rand(1200) < (2 * f).sigmoid()
    model = gpyx.VecchiaGP(
        x, y, matern(1.5, 0.5), neighbors="nearest", num_neighbors=10, likelihood="bernoulli"
    )
    ours = model.predict(new_x, noise=False)
    model.covar_module.prediction = "exact"
    assert ((model.predict(new_x, noise=False).mean - ours.mean).abs() < 0.05 * ours.variance.sqrt()).all()


@pytest.mark.parametrize(
    ("family", "inference"),
    [("bernoulli", "variational"), ("poisson", "laplace"), ("categorical", "variational")],
)
def test_merging_equal_rows_changes_nothing(family, inference, monkeypatch):
    x = torch.rand(30, 2).double()[torch.randint(30, (300,))]
    y, weights = torch.randint(2 if family == "bernoulli" else 3, (300,)), 0.5 + torch.rand(300)
    monkeypatch.setattr(working, "TRAINING_TOLERANCE", 1e-6)

    def results():
        options = {"likelihood": family, "inference": inference, "sample_weight": weights}
        model = gpyx.VecchiaGP(x, y, basis="linear", **options)
        value = gpyx.ProfiledMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets)
        slopes, prediction = torch.autograd.grad(value, list(model.parameters())), model.predict(x[:9] + 0.01)
        return value, *slopes, prediction.mean, prediction.variance

    sizes, iterate = set(), working._iterate
    monkeypatch.setattr(
        working, "_iterate", lambda own, *rest: sizes.add(own.y.shape[-1]) or iterate(own, *rest)
    )
    merged = results()
    assert max(sizes) <= 90
    monkeypatch.setattr(working, "_equal_rows", lambda problem: None)
    for pair in zip(merged, results(), strict=True):
        assert_near(*pair, 1e-4)

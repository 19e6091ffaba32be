"""The variants that condition on latent values, against GPvecchia and dense algebra."""

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood

import gpyx
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor.batch import Batch
from gpyx.vecchia.factor.conditionals import conditional_weights
from gpyx.vecchia.latent import fill_in
from tests.support import (
    LargestTensor,
    StockGP,
    assert_covariance_near,
    assert_each_near,
    assert_near,
    load_reference,
    log_likelihood,
    wave,
)
from tests.vecchia.oracles import dense_factor, gradients, log_density, matern, reference_kernel

pytestmark = pytest.mark.filterwarnings("ignore:The input matches the stored training data")
VARIANTS = ["latent", "sgv"]


def gpvecchia_model(case, **options):
    n = len(case["y"])
    kernel = gpyx.VecchiaKernel(
        reference_kernel(case), ordering=case["order"][:n], neighbors=case["neighbors"][:n], **options
    )
    return StockGP(
        case["x"], case["y"], kernel, likelihood=FixedNoiseGaussianLikelihood(case["noise"].expand(n))
    )


def system_of(model, variant):
    (x,) = model.train_inputs
    batch = Batch(model.covar_module.base_kernel, x, model.likelihood.noise.expand(len(x)), x.new_ones(()))
    (prior,) = model.covar_module._priors_under(batch, variant)
    return prior.given_noise(batch.noise[prior.plan.rows]), batch.kernels[0]


def dense_joint(model, variant):
    """The covariance of (f, y) that the model's graph defines, in the caller's order."""
    plan, (x,) = system_of(model, variant)[0].plan, model.train_inputs
    n, twice = len(x), torch.cat([x[plan.rows]] * 2)
    covariance = model.covar_module.base_kernel(twice, twice + 0).to_dense()
    covariance = covariance + torch.cat([x.new_zeros(n), model.likelihood.noise.expand(n)[plan.rows]]).diag()
    factor = dense_factor(covariance, plan.pattern.indices.where(plan.pattern.is_entry, -1))
    back = torch.cat([plan.slots, n + plan.slots])
    return (factor.T @ factor).inverse()[back][:, back]


@pytest.mark.parametrize("variant", ["response", *VARIANTS])
@pytest.mark.parametrize("name", ["matern05", "matern15", "hetero"])
def test_likelihoods_match_gpvecchia(name, variant, backend):
    case = load_reference(f"gpvecchia_loglik_{name}")
    assert_near(log_likelihood(gpvecchia_model(case, variant=variant)), case[f"{variant}_loglik"], 1e-8)


def test_nested_sets_match_gpvecchia_without_fill_in(backend):
    case = load_reference("gpvecchia_mra")
    model = gpvecchia_model(case, variant="latent")
    assert_near(log_likelihood(model), case["latent_loglik"], 1e-8)
    assert not system_of(model, "latent")[0].plan.has_fill
    posterior = model.eval()(case["x"])
    assert_near(posterior.mean, case["latent_train_mean"], 1e-6)
    # A test point that repeats a training point gets a floor on its variance, so this error is absolute.
    assert_near(posterior.variance, case["latent_train_var"], 1e-6)


@pytest.mark.parametrize(("variant", "key"), [("latent", "latent"), ("sgv", "sgv"), ("response_first", "zy")])
@torch.no_grad()
def test_posteriors_match_gpvecchia_on_its_own_test_sets(variant, key, backend):
    case = load_reference("gpvecchia_predict")
    (n, t), order = (400, 60), case["order"]
    model = gpvecchia_model(case)
    system, kernel = system_of(model, variant)
    means = system.means(case["y"][system.plan.rows, None])[system.plan.slots]
    assert_near(means[:, 0], case[f"{key}_train_mean"], 1e-8)

    # Variables: the test points by position, then the training rows' latent values, then their observations.
    neighbors = case["neighbors"][n:]
    is_observed = ~case["sgv_is_latent"][n:].bool() if key == "sgv" else neighbors < 0
    variables = torch.where(neighbors >= n, neighbors - n, t + order[neighbors] + n * is_observed)
    rows = torch.cat([torch.arange(t)[:, None], variables], 1)
    x = torch.cat([case["x_test"][order[n:] - n], case["x"], case["x"]])
    noise = torch.cat([torch.zeros(t + n), case["noise"].expand(n)])
    weights = conditional_weights(kernel, x, noise, Pattern.from_padded(rows))
    factor = weights.new_zeros(t, len(x)).scatter_add(1, rows, weights)
    link = -torch.linalg.solve(factor[:, :t], factor[:, t:])
    assert_near(
        (link @ torch.cat([means[:, 0], case["y"]]))[order[n:].argsort()], case[f"{key}_test_mean"], 1e-8
    )
    on_latent = link[:, :n][:, system.plan.rows]
    variances = factor[:, :t].inverse().square().sum(1) + (
        on_latent * system.covariance_product(on_latent.T).T
    ).sum(1)
    assert_each_near(variances[order[n:].argsort()], case[f"{key}_test_var"], 1e-8)

    at_data = gpvecchia_model(case, prediction=variant).eval()(case["x"])
    assert_near(at_data.mean, case[f"{key}_train_mean"], 1e-6)
    assert_each_near(at_data.variance, case[f"{key}_train_var"], 1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_operator_and_its_gradients_equal_dense_algebra(variant, backend, device, monkeypatch):
    monkeypatch.setattr(fill_in, "_MAX_PANEL_COLUMNS", 7)
    x, y = (part.to(device) for part in wave(60))
    model = StockGP(x.requires_grad_(), y, gpyx.VecchiaKernel(matern(1.5, [0.2, 0.3]), 5, variant=variant))
    dense, columns = dense_joint(model, variant)[60:, 60:], torch.randn(60, 2).to(x)
    operator = model.likelihood(model(x)).lazy_covariance_matrix
    root, inv_root = operator.root_decomposition().root, operator.root_inv_decomposition().root
    for actual, expected in [
        (log_likelihood(model), log_density(dense, y)),
        (operator.solve(columns), dense.inverse() @ columns),
        (operator @ columns, dense @ columns),
        (operator.diagonal(), dense.diagonal()),
        (root @ (root.mT @ columns), dense @ columns),
        (inv_root @ (inv_root.mT @ columns), dense.inverse() @ columns),
    ]:
        assert_near(actual, expected, 1e-8)
        assert_near(gradients(actual.square(), model, x), gradients(expected.square(), model, x), 1e-6)


@pytest.mark.parametrize(
    "options", [{"variant": "latent"}, {"variant": "sgv"}, {"prediction": "response_first"}]
)
def test_predictions_are_consistent_and_near_the_exact_ones(options, backend, device):
    (x, y), new_x = (part.to(device) for part in wave(300)), wave(80, seed=1)[0].to(device).requires_grad_()
    model = StockGP(x, y, gpyx.VecchiaKernel(matern(), 25, **options), noise=0.01).eval()
    prediction, exact = model(new_x), StockGP(x, y, matern(), noise=0.01).eval()(new_x)
    covariance = prediction.covariance_matrix
    assert_near(prediction.mean, exact.mean, 0.02)
    assert_covariance_near(covariance, exact.covariance_matrix, 0.05)
    assert_each_near(model(new_x).variance, covariance.diagonal())
    slopes = [
        torch.autograd.grad(v.log().sum(), new_x)[0] for v in (model(new_x).variance, covariance.diagonal())
    ]
    assert_near(*slopes, 1e-6)
    assert_covariance_near(
        model.likelihood(model(new_x)).sample(torch.Size([4000])).T.cov(),
        covariance + 0.01 * torch.eye(80).to(x),
        0.1,
    )
    sets = new_x.view(10, 8, 2)[:2]
    assert_covariance_near(model(sets).covariance_matrix[1], model(sets[1]).covariance_matrix, 1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_neighbors_give_the_exact_gp(variant, backend):
    previous = (torch.arange(40)[:, None] - torch.arange(1, 40)).clamp_min(-1)
    exact = log_likelihood(StockGP(*wave(40), matern()))
    for options in {"num_neighbors": 39}, {"neighbors": previous}:
        assert_near(
            log_likelihood(StockGP(*wave(40), gpyx.VecchiaKernel(matern(), variant=variant, **options))),
            exact,
        )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_repeated_sites_and_a_smooth_kernel_stay_near_the_exact_gp(variant, dtype, backend):
    x = wave(150, dtype=dtype)[0].repeat(2, 1)
    y = x.sum(-1).sin() + 0.3 * torch.randn(300)
    models = [
        StockGP(x, y, kernel)
        for kernel in (
            gpyx.VecchiaKernel(ScaleKernel(RBFKernel()), variant=variant),
            ScaleKernel(RBFKernel()),
        )
    ]
    actual, expected = map(log_likelihood, models)
    assert actual.dtype == dtype and abs(actual - expected) < 0.5
    assert_near(*(model.eval()(x[:20] + 0.01).mean for model in models), 0.02)


@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_of_size_n_by_n_is_allocated(variant):
    n = 5000
    model = gpyx.VecchiaGP(*wave(n), variant=variant, neighbors="nearest", num_neighbors=6)
    with LargestTensor() as largest:
        log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood).backward()
        prediction = model.predict(wave(n, seed=1)[0])
        assert prediction.variance.min() > 0 and prediction.sample(2).isfinite().all()
    assert largest.elements < n * n / 20


def test_too_much_fill_in_is_refused(monkeypatch):
    monkeypatch.setattr(fill_in, "MAX_FACTOR_ENTRIES", 1000)
    with pytest.raises(ValueError, match="sgv"):
        log_likelihood(StockGP(*wave(600), gpyx.VecchiaKernel(matern(), 10, variant="latent")))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gap_is_predicted_like_the_exact_gp(variant):
    x, y = wave(700, noise=0.3)
    is_hidden = (x - 0.6).norm(dim=1) < 0.2
    ours, exact = (
        StockGP(x[~is_hidden], y[~is_hidden], kernel).eval()(x[is_hidden])
        for kernel in (gpyx.VecchiaKernel(matern(), 20, variant=variant), matern())
    )
    assert_each_near(ours.variance, exact.variance, 0.1)
    assert ((ours.mean - exact.mean).abs() < 0.5 * exact.stddev).all()

"""Knots, selected neighbours and merged rows, against dense algebra on their own graph."""

import pytest
import torch
from gpytorch import kernels
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood

import gpyx
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.covariance import MemberKernel
from gpyx.vecchia.graph.outputs import OutputPointSet
from gpyx.vecchia.scheme import knots, likelihood, selection
from tests.support import StockGP, assert_covariance_near, assert_each_near, assert_near, log_likelihood, wave
from tests.vecchia.oracles import dense_factor, gradients, log_density, matern

BASE_KERNELS = {
    "matern": lambda: matern(1.5, [0.3, 0.6]),
    "any": lambda: kernels.ScaleKernel(kernels.RQKernel()) + kernels.LinearKernel(active_dims=[1]),
}


def repeated(n):
    """Two rows in three repeat an earlier one, each with its own noise."""
    x, y = wave(n)
    return x[torch.randint(n // 3, (n,), generator=torch.Generator().manual_seed(0))], y


def model_of(name, x, y, **options):
    noise = FixedNoiseGaussianLikelihood(0.05 + y.detach().square(), learn_additional_noise=True)
    kernel = kernels.ScaleKernel(gpyx.VecchiaKernel(BASE_KERNELS[name](), 4, **options))
    return StockGP(x, y, kernel, likelihood=noise)


def dense_covariance(model):
    """By the definition, from the scheme that the model last used."""
    (x,), kernel, noise = model.train_inputs, model.covar_module.base_kernel, model.likelihood.noise
    (scheme,) = kernel.plans.latest
    rows = torch.arange(len(x), device=x.device)
    first, of_row = scheme.sites or (rows, rows)
    members = (of_row[:, None] == rows[: len(first)]).to(x)
    site_noise = 1 / (members.T @ (1 / noise))
    prior = model.covar_module.outputscale * kernel.base_kernel(x[first], x[first] + 0).to_dense()
    at_knots = prior[scheme.knots][:, scheme.knots]
    at_knots = at_knots + knots.NUGGET * at_knots.diag().diag()
    low_rank = prior[:, scheme.knots] @ torch.linalg.solve(at_knots, prior[scheme.knots])
    sites = rows[: len(first)]
    table = torch.cat([sites[:, None], scheme.plan.neighbors_of(sites)], 1)
    factor = dense_factor(prior - low_rank + site_noise.diag(), table)
    return members @ (low_rank + (factor.T @ factor).inverse() - site_noise.diag()) @ members.T + noise.diag()


@pytest.mark.parametrize("neighbors", ["nearest", "informative", "grouped"])
@pytest.mark.parametrize("name", BASE_KERNELS)
def test_knots_give_the_dense_likelihood_and_its_gradients(name, neighbors, backend, device):
    x, y = (part.to(device) for part in wave(40))
    model = model_of(name, x.requires_grad_(), y, neighbors=neighbors, rank=5)
    actual, expected = log_likelihood(model), log_density(dense_covariance(model), y)
    assert "rank=5" in repr(model)
    assert_near(actual, expected)
    assert_near(gradients(actual, model, x), gradients(expected, model, x), 1e-7)


@pytest.mark.parametrize("rank", [0, 5])
def test_the_operator_of_merged_rows_and_knots_equals_dense_algebra(rank, device):
    x, y = (part.to(device) for part in repeated(60))
    model, columns = model_of("matern", x, y, neighbors="informative", rank=rank), torch.randn(2, 60, 3).to(x)
    value, operator = (
        log_likelihood(model),
        model.likelihood(model(x)).lazy_covariance_matrix.evaluate_kernel(),
    )
    dense = dense_covariance(model)
    root, inv_root = operator.root_decomposition().root, operator.root_inv_decomposition().root
    for actual, expected in [
        (value, log_density(dense, y)),
        (operator._whole.logdet(), dense.logdet()),
        (operator.diagonal(), dense.diag()),
        (operator @ columns, dense @ columns),
        (operator.solve(columns), torch.linalg.solve(dense, columns)),
        (root @ (root.mT @ columns), dense @ columns),
        (inv_root @ (inv_root.mT @ columns), torch.linalg.solve(dense, columns)),
    ]:
        assert_near(actual, expected)
        assert_near(gradients(actual.sin(), model), gradients(expected.sin(), model), 1e-7)


def test_knots_without_neighbours_are_fic():
    x, y = wave(50)
    model = StockGP(x, y, gpyx.VecchiaKernel(matern(), 0, neighbors="nearest", rank=7))
    value, points = log_likelihood(model), x[model.covar_module.plans.latest[0].knots]
    assert_near(value, log_likelihood(StockGP(x, y, gpyx.FICKernel(matern(), points))), 1e-6)


def test_knots_stop_when_they_explain_everything():
    x, y = wave(600, 5)
    ours, exact = (
        StockGP(x, y, k)
        for k in (gpyx.VecchiaKernel(kernels.LinearKernel(), 3, rank=100), kernels.LinearKernel())
    )
    assert_near(log_likelihood(ours), log_likelihood(exact), 1e-6)
    assert len(ours.covar_module.plans.latest[0].knots) < 20


def test_chunks_give_the_result_of_one_pass(monkeypatch):
    model = model_of("matern", *wave(200), neighbors="nearest", rank=8)
    expected = log_likelihood(model)
    monkeypatch.setattr(likelihood, "MAX_KEPT_FEATURES", 0)
    monkeypatch.setattr(likelihood, "FEATURES_PER_CHUNK", 300)
    actual = log_likelihood(model)
    assert_near(actual, expected)
    assert_near(gradients(actual, model), gradients(expected, model))


@pytest.mark.parametrize("name", BASE_KERNELS)
def test_selection_takes_the_row_that_lowers_the_variance_most(name, backend, monkeypatch):
    monkeypatch.setattr(selection, "NEAREST_CANDIDATES", 10)
    model = model_of(name, *wave(40), neighbors="informative")
    log_likelihood(model)
    kernel, (x,) = model.covar_module.base_kernel, model.train_inputs
    dense = (
        model.covar_module.outputscale * kernel.base_kernel(x, x + 0).to_dense()
        + model.likelihood.noise.diag()
    )
    (scheme,) = kernel.plans.latest

    def variance(row, given):
        return 1 / dense[[row, *given]][:, [row, *given]].inverse()[0, 0]

    for position in 2, 17, 39:
        row, chosen, earlier = int(scheme.order[position]), [], scheme.order[:position].tolist()
        for _ in range(min(4, position)):
            chosen.append(min(set(earlier) - set(chosen), key=lambda other: variance(row, [*chosen, other])))
        assert scheme.plan.neighbors_of(torch.tensor([row]))[0, : len(chosen)].tolist() == chosen


def test_few_sites_with_many_readings_are_the_exact_gp():
    x, y = wave(720)
    x, new_x = x[:12].repeat(60, 1), wave(9, seed=1)[0]
    models = StockGP(x, y, gpyx.VecchiaKernel(matern())), StockGP(x, y, matern())
    assert_near(*map(log_likelihood, models))
    assert_near(*(gradients(log_likelihood(model), model) for model in models), 1e-8)
    actual, expected = (model.eval()(new_x) for model in models)
    assert_near(actual.mean, expected.mean, 1e-8)
    assert_covariance_near(actual.covariance_matrix, expected.covariance_matrix, 1e-7)


def test_the_order_of_the_rows_does_not_matter():
    (x, y), shuffled, results = repeated(2100), torch.randperm(2100), []
    for rows in slice(None), shuffled:
        model = StockGP(x[rows], y[rows], gpyx.VecchiaKernel(matern(2.5), 8), noise=1.0)
        results.append((log_likelihood(model), model.eval()(x[:9] + 0.01).variance))
    assert len(model.covar_module.plans.latest[0].knots)
    for pair in zip(*results, strict=True):
        assert_each_near(*pair, 1e-7)


def test_a_group_effect_does_not_count_as_several_outputs():
    x, y = wave(60)
    x[:, 1] = torch.arange(60) % 20
    index = kernels.IndexKernel(20, active_dims=[1])
    for kernel, is_by_output in (
        (matern(active_dims=[0]) + index, False),
        (matern(active_dims=[0]) * index, True),
    ):
        member = gpyx.vecchia.factor.covariance.MemberKernel(kernel, (), ())
        assert isinstance(member.point_set(x), OutputPointSet) == is_by_output


def test_the_remedy_follows_the_noise_while_training():
    model = StockGP(*wave(1500), gpyx.VecchiaKernel(matern(0.5, 0.3), 15), noise=3.0)
    ranks = []
    for noise in 3.0, 2.9, 0.001:
        model.likelihood.noise = noise
        log_likelihood(model)
        ranks.append((model.covar_module.plans.latest[0].remedy, model.covar_module.plans.num_builds))
    assert ranks[0] == ranks[1] and ranks[0][0] != (0, False) == ranks[2][0]


def test_a_smooth_term_gets_its_knots_before_a_rough_one_of_more_variance():
    x = torch.linspace(0, 1, 2000).double().unsqueeze(-1)
    smooth = kernels.ScaleKernel(kernels.RBFKernel().initialize(lengthscale=0.1)).initialize(outputscale=0.01)
    kernel = MemberKernel((smooth + kernels.MaternKernel(0.5).initialize(lengthscale=1e-3)).double(), (), ())
    problem = Problem(kernel, x, torch.full_like(x[:, 0], 0.1), x.new_ones(()))
    codes = knots.KnotSequence(problem, torch.arange(2000), 64, by_term=True).first(64)
    with torch.no_grad():
        explained = knots.Knots.at(problem, codes[codes // 2000 == 1]).features(x).square().sum(1)
    assert (1 - explained / 0.01).mean() < 1e-3

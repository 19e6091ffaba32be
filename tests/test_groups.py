"""Random intercepts and leave-one-out, against dense algebra."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import gpyx
from gpyx.groups import kernel as grouped
from gpyx.groups import posterior
from gpyx.observations import working
from gpyx.sklearn import VecchiaRegressor
from tests.support import LargestTensor, assert_covariance_near, assert_each_near, assert_near, log_likelihood

GROUPS = ["village", "team"]
PROFILED = gpyx.ProfiledMarginalLogLikelihood


def survey(n=70, levels=9, seed=0, places=None):
    generator, fixed = np.random.default_rng(seed), np.random.default_rng(99)
    village, team = generator.integers(levels, size=n), generator.integers(4, size=n)
    east, north = generator.random((2, places or n))[:, np.arange(n) % (places or n)]
    frame = pd.DataFrame(
        {"village": [f"v{k}" for k in village], "east": east, "north": north, "team": 10 * team}
    )
    frame["age"] = generator.standard_normal(n)
    effects = 0.7 * fixed.standard_normal(10_000)[village] + 0.1 * team
    y = np.sin(5 * east) * north + effects + 0.5 * frame.age + 0.2 * generator.standard_normal(n)
    return frame, y.to_numpy()


def build(kind, frame, y, **options):
    model = kind(
        frame, y, ScaleKernel(MaternKernel(1.5)), **{"covariates": "age", "groups": GROUPS} | options
    )
    if model.groups is not None:
        model.groups.variance = [0.5, 0.05]
    return model


def shared(model, first, second):
    same = torch.tensor(first[GROUPS].to_numpy()[:, None] == second[GROUPS].to_numpy())
    return same.double() @ model.groups.variance


def places(frame):
    return torch.tensor(frame[["east", "north"]].to_numpy())


def design(frame):
    return torch.tensor(np.c_[np.ones(len(frame)), frame.age])


def covariance(model, frame):
    """The model's own approximation of the process, made dense, plus the intercepts."""
    process = model.covar_module(*model.train_inputs).add_diagonal(model.likelihood.noise)
    return process.to_dense() + (0 if model.groups is None else shared(model, frame, frame))


def kriging(whole, columns, y, train, test):
    precision, cross = whole[train][:, train].inverse(), whole[test][:, train]
    spread = (columns[train].T @ precision @ columns[train]).inverse()
    rest = columns[test] - cross @ precision @ columns[train]
    mean = (cross + rest @ spread @ columns[train].T) @ precision @ y[train]
    return mean, whole[test][:, test] - cross @ precision @ cross.T + rest @ spread @ rest.T


APPROXIMATIONS = {
    "plain": (gpyx.VecchiaGP, {"num_neighbors": 5, "neighbors": "nearest"}),
    "knots": (gpyx.VecchiaGP, {"num_neighbors": 5, "neighbors": "nearest", "rank": 6}),
    "auto": (gpyx.VecchiaGP, {}),
    "fic": (gpyx.FICGP, {"num_inducing": 9}),
}


@pytest.mark.parametrize("num_places", [None, 25])
@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_the_likelihood_its_gradient_and_leave_one_out_equal_dense_algebra(name, num_places):
    (kind, options), (frame, y) = APPROXIMATIONS[name], survey(places=num_places)
    model = build(kind, frame, y, **options)
    actual, whole, y = log_likelihood(model, PROFILED), covariance(model, frame), model.train_targets
    expected = torch.distributions.MultivariateNormal(design(frame) @ model.mean_module.beta, whole).log_prob(
        y
    )
    assert_near(actual, expected)
    for pair in zip(
        *(torch.autograd.grad(each, list(model.parameters())) for each in (actual, expected)), strict=True
    ):
        assert_near(*pair, 1e-7)

    for each in model, build(kind, frame, y, groups=None, covariates=["age", *GROUPS], **options):
        prediction, rows = gpyx.leave_one_out(each), torch.arange(len(y))
        whole, columns = covariance(each, frame), each.mean_module.columns(each.train_inputs[0])
        means, variances = zip(*(kriging(whole, columns, y, rows != k, rows == k) for k in rows), strict=True)
        assert_near(prediction.mean, torch.cat(means), 1e-7)
        assert_each_near(prediction.variance, torch.cat(variances)[:, 0], 1e-7)


def exact_case(n, levels):
    (frame, y), (new, _) = survey(n, levels), survey(30, levels + 3, seed=1)
    model, both = build(gpyx.VecchiaGP, frame, y, num_neighbors=n), pd.concat([frame, new])
    is_old = torch.arange(len(both)) < n
    whole = model.covar_module.base_kernel(places(both)).to_dense() + shared(model, both, both)
    whole = (whole + (model.noise * is_old).diag()).detach()
    return model, new, kriging(whole, design(both), torch.tensor(np.r_[y, np.zeros(30)]), is_old, ~is_old)


def test_predictions_are_exact_and_a_new_level_gets_the_prior():
    model, new, (mean, expected) = exact_case(70, 9)
    prediction = model.predict(new, noise=False)
    assert {"v10", "v11"} <= set(new.village)
    assert_near(prediction.mean, mean, 1e-7)
    assert_covariance_near(prediction.covariance.to_dense(), expected, 1e-6)
    assert_each_near(model.predict(new, noise=False, joint=False).variance, expected.diagonal(), 1e-6)
    torch.manual_seed(0)
    assert_covariance_near(prediction.sample(20_000).T.cov(), expected, 0.05)


def test_with_more_levels_than_the_rank_variances_stay_near(monkeypatch):
    monkeypatch.setattr(posterior, "MAX_RANK", 64)
    model, new, (mean, expected) = exact_case(300, 100)
    prediction = model.predict(new, noise=False)
    assert_near(prediction.mean, mean, 1e-7)
    ratios = prediction.variance / expected.diagonal()
    assert abs(ratios.mean() - 1) < 0.03
    assert ratios.std() < 0.1


def test_effects_and_variances_can_be_read_by_name(tmp_path):
    frame, y = survey()
    gpyx.save(build(gpyx.VecchiaGP, frame, y, num_neighbors=70), tmp_path / "model")
    model, y = gpyx.load(tmp_path / "model"), torch.tensor(y)
    assert model.summary(standard_errors=False)["groups.variance[village]"].value == pytest.approx(0.5)
    effects = model.group_effects()
    assert list(effects["team"]) == [0, 10, 20, 30]
    precision, columns = covariance(model, frame).detach().inverse(), design(frame)
    rest = (
        precision - precision @ columns @ (columns.T @ precision @ columns).inverse() @ columns.T @ precision
    )
    cross = 0.5 * torch.tensor((frame.village == "v3").to_numpy()).double()
    assert effects["village"]["v3"] == pytest.approx(
        [(cross @ rest @ y).item(), (0.5 - cross @ rest @ cross).sqrt().item()]
    )


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_no_table_of_rows_by_levels_is_built(likelihood):
    frame, y = survey(12_000, 600)
    y = y if likelihood == "gaussian" else y > 0
    model = build(
        gpyx.VecchiaGP, frame, y, likelihood=likelihood, num_neighbors=3, neighbors="nearest", rank=0
    )
    with LargestTensor() as largest:
        log_likelihood(model, PROFILED).backward()
        assert model.predict(frame[:100]).variance.isfinite().all()
    assert largest.elements < 12_000 * 600 / 3


def test_a_fit_recovers_the_variances():
    frame, y = survey(600, 60)
    estimator = VecchiaRegressor(
        ScaleKernel(MaternKernel(1.5)), covariates="age", groups=GROUPS, num_neighbors=10
    )
    new, truth = survey(200, 60, seed=1)
    assert estimator.fit(frame, y).score(new, truth) > 0.92
    assert 0.3 < estimator.model_.groups.variance[0] < 0.7
    assert 0.03 < estimator.model_.noise < 0.05


def test_counts_agree_with_the_same_groups_as_terms_of_the_kernel():
    (frame, y), (new, _) = survey(50, places=20), survey(10, 11, seed=1)
    counts, exposure = np.random.default_rng(0).poisson(2 * np.exp(y)), np.full(50, 2.0)
    options = {"likelihood": "poisson", "exposure": exposure, "num_neighbors": 50}
    model = build(gpyx.VecchiaGP, frame, counts, **options)
    terms = [
        ScaleKernel(MaternKernel(1.5, active_dims=[1, 2])),
        *(ScaleKernel(RBFKernel(active_dims=[k])) for k in (0, 3)),
    ]
    frame_of_numbers, new_numbers = (
        each.assign(village=each.village.str[1:].astype(int)) for each in (frame, new)
    )
    twin = gpyx.VecchiaGP(
        frame_of_numbers, counts, terms[0] + terms[1] + terms[2], covariates="age", **options
    )
    terms[0].outputscale = model.covar_module.base_kernel.outputscale
    terms[0].base_kernel.lengthscale = model.covar_module.base_kernel.base_kernel.lengthscale
    for term, variance in zip(terms[1:], model.groups.variance, strict=True):
        term.outputscale, term.base_kernel.lengthscale = variance, 0.01
    assert_near(*(log_likelihood(each, PROFILED) for each in (model, twin)), 1e-5)
    pairs = [(model.predict(new, noise=False), twin.predict(new_numbers, noise=False))]
    for actual, expected in [*pairs, (gpyx.leave_one_out(model), gpyx.leave_one_out(twin))]:
        assert_near(actual.mean, expected.mean, 1e-4)
        assert_each_near(actual.variance, expected.variance, 1e-4)


def counted(kind, **options):
    frame, y = survey(200, 40)
    counts = np.random.default_rng(0).poisson(np.exp(y))
    return build(kind, frame, counts, likelihood="poisson", **options)


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, partial(gpyx.FICGP, num_inducing=30)])
def test_independent_effects_stay_near_correlated_ones(kind, monkeypatch):
    new, results = survey(30, 45, seed=1)[0], []
    for limit in 1000, 0:
        monkeypatch.setattr(grouped, "MAX_LOW_RANK_LEVELS", limit)
        model = counted(kind)
        results.append((log_likelihood(model, PROFILED), model.predict(new, noise=False)))
    (exact_value, exact), (value, ours) = results
    assert exact_value - 5 < value < exact_value
    assert ((ours.mean - exact.mean).abs() < 0.1 * exact.variance.sqrt()).all()
    assert_each_near(ours.variance.sqrt(), exact.variance.sqrt(), 0.25)


@pytest.mark.parametrize("inference", ["variational", "laplace"])
def test_the_gradient_with_independent_effects_equals_differences(inference, monkeypatch):
    monkeypatch.setattr(grouped, "MAX_LOW_RANK_LEVELS", 0)
    monkeypatch.setattr(working, "TRAINING_TOLERANCE", 1e-7)
    model = counted(gpyx.VecchiaGP, inference=inference)
    raws = list(model.parameters())
    slope = sum(part.sum() for part in torch.autograd.grad(log_likelihood(model, PROFILED), raws))
    values = []
    for step in 1e-4, -2e-4:
        for raw in raws:
            raw.data += step
        values.append(log_likelihood(model, PROFILED))
    assert_near(slope, (values[0] - values[1]) / 2e-4, 1e-4)


def test_left_out_counts_match_a_model_without_the_row():
    frame, y = survey(60)
    counts = np.random.default_rng(0).poisson(np.exp(y + 1))
    model = build(gpyx.VecchiaGP, frame, counts, likelihood="poisson", num_neighbors=60)
    left_out = gpyx.leave_one_out(model).latent
    with model.on_rows(torch.arange(1, 60)):
        expected = model.predict(frame[:1], noise=False)
    assert abs(left_out.mean[0] - expected.mean) < 0.05 * expected.variance.sqrt()
    assert_each_near(left_out.variance[:1], expected.variance, 0.05)


def test_several_classes_take_groups():
    frame, y = survey()
    model = build(
        gpyx.VecchiaGP, frame, np.digitize(y, [-0.3, 0.5]), likelihood="categorical", num_neighbors=8
    )
    for prediction in model.predict(survey(5, 12, seed=1)[0]), gpyx.leave_one_out(model):
        assert_near(prediction.mean.sum(1), torch.ones(len(prediction.mean)).double(), 1e-6)
    assert len(model.group_effects()["team"]) == 3 * 4


def test_a_row_that_alone_sets_a_coefficient_is_scored_but_not_trusted():
    frame, y = survey()
    frame.loc[0, "village"] = "lone"
    prediction = gpyx.leave_one_out(build(gpyx.VecchiaGP, frame, y, groups=None, covariates=["age", *GROUPS]))
    assert prediction.variance[0] > 10 * y.var() > 10 * prediction.variance[1:].max()
    assert np.isfinite(list(gpyx.scores(prediction, y).values())).all()
    with pytest.raises(ValueError, match="one by one"):
        prediction.sample()

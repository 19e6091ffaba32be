"""Columns that enter the trend only, from a data frame to a table of coefficients."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from sklearn.model_selection import cross_val_score

import gpyx
from gpyx.fitting.criteria import information_criteria
from gpyx.sklearn import FICRegressor, VecchiaRegressor
from tests.support import assert_each_near, assert_near

COVARIATES = ["wall", "year"]


def houses(n=90, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "wall": generator.choice(["wood", "brick", "stone"], n),
            "east": generator.random(n),
            "year": generator.integers(1990, 2000, n),
            "north": generator.random(n),
        }
    )
    signal = np.sin(5 * frame.east) * frame.north + 0.1 * (frame.year - 1995) + (frame.wall == "wood")
    return frame, signal + 0.1 * generator.standard_normal(n)


def design(frame):
    columns = [np.ones(len(frame)), frame.wall == "stone", frame.wall == "wood", frame.year]
    return torch.tensor(np.array(columns, dtype=float).T)


def places(frame):
    return torch.tensor(frame[["east", "north"]].to_numpy())


def dense(model, frame):
    kernel = model.covar_module.base_kernel
    return kernel(places(frame)).to_dense().detach() + model.noise * torch.eye(len(frame))


def exact(kind, frame, y, **options):
    size = {"active_set": np.arange(len(frame))} if kind is gpyx.FICGP else {"num_neighbors": len(frame)}
    return kind(frame, y, ScaleKernel(MaternKernel(1.5)), **{"covariates": COVARIATES} | size | options)


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, gpyx.FICGP])
def test_coefficients_and_predictions_are_those_of_universal_kriging(kind):
    (frame, y), (new, _) = houses(), houses(7, seed=1)
    model = pickle.loads(pickle.dumps(exact(kind, frame, y)))
    kernel, columns, y = model.covar_module.base_kernel, design(frame), torch.tensor(y.to_numpy())
    precision = dense(model, frame).inverse()
    covariance = (columns.T @ precision @ columns).inverse()
    beta, errors = covariance @ columns.T @ precision @ y, covariance.diagonal().sqrt()
    table = pd.DataFrame.from_dict(model.summary(standard_errors=False).coefficients(0.9), "index")
    assert list(table.index) == ["1", "wall=stone", "wall=wood", "year"]
    assert_each_near(table.value.to_numpy(copy=True), beta, 1e-6)
    assert_each_near(table.upper.to_numpy(copy=True), beta + scipy.stats.norm.ppf(0.95) * errors, 1e-6)
    np.testing.assert_allclose(table.p_value, 2 * scipy.stats.norm.sf(beta.abs() / errors), 1e-4)

    cross = kernel(places(new), places(frame)).to_dense().detach()
    rest = design(new) - cross @ precision @ columns
    variance = kernel.outputscale - (cross @ precision @ cross.T - rest @ covariance @ rest.T).diagonal()
    prediction = model.predict(new[new.columns[::-1]], noise=False)
    assert_near(prediction.mean, cross @ precision @ y + rest @ beta, 1e-6)
    assert_each_near(prediction.variance, variance, 1e-5)


def test_every_container_gives_the_same_model():
    (frame, y), (new, _) = houses(), houses(4, seed=1)
    expected = exact(gpyx.VecchiaGP, frame, y, basis="quadratic").predict(new).mean
    forms = [
        lambda each: each.astype({"wall": pd.CategoricalDtype(["wood", "straw", "stone", "brick"])}),
        lambda each: each.astype({"wall": object}),
        lambda each: each.to_numpy(),
        lambda each: each.to_numpy().tolist(),
    ]
    for form in forms:
        model = exact(gpyx.VecchiaGP, form(frame), y, basis="quadratic", covariates=[0, -2])
        assert_near(model.predict(form(new)).mean, expected, 1e-8)
        assert_near(model.predict(form(new[:1])).mean, expected[:1], 1e-8)


def test_categories_keep_their_order_and_may_be_numbers_or_intervals():
    frame, y = houses()
    frame["wall"] = pd.Categorical(frame.wall, ["wood", "stone", "brick"])
    frame["year"] = pd.Categorical(frame.year // 5 * 5)
    frame["side"] = pd.cut(frame.east, [0, 0.5, 1])
    model = exact(gpyx.VecchiaGP, frame, y, covariates=[*COVARIATES, "side"], basis="none")
    names = ["wall=wood", "wall=stone", "wall=brick", "year=1995", "side=(0.5, 1.0]"]
    assert list(model.summary(standard_errors=False).coefficients()) == names
    assert_near(model.predict(frame.astype({"year": int})).mean, model.predict(frame).mean)


def test_refusals_name_the_column_and_the_way_out():
    frame, y = houses()
    with pytest.raises(ValueError, match="'wall' .* covariates="):
        gpyx.VecchiaGP(frame, y)
    with pytest.raises(ValueError, match="'roof', but the columns"):
        gpyx.VecchiaGP(frame, y, covariates="roof")
    with pytest.raises(ValueError, match="Leave at least one"):
        gpyx.VecchiaGP(frame, y, covariates=frame.columns)
    with pytest.raises(ValueError, match="Row 3 .* 'wall'"):
        gpyx.VecchiaGP(frame.assign(wall=frame.wall.mask(frame.index == 3)), y, covariates=COVARIATES)
    with pytest.warns(UserWarning, match="Left out"):
        model = gpyx.VecchiaGP(frame, y.mask(frame.wall == "stone"), covariates=COVARIATES)
    with pytest.raises(ValueError, match=r"'wall' .* \['stone'\].* groups=\['wall'\]"):
        model.predict(frame)
    with pytest.raises(TypeError, match="'wall' of x holds numbers"):
        model.predict(frame.assign(wall=0))


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y, **options: gpyx.ConjugateGP(x, y, lengthscale=0.5, noise_ratio=[0.01, 0.1], **options),
        lambda x, y, **options: gpyx.MultiOutputGP(x, np.c_[y, y + np.sin(99 * x.east) / 9], **options),
        lambda x, y, **options: gpyx.FICGP(x, y, num_inducing=15, **options),
        lambda x, y, **options: gpyx.VecchiaGP(x, np.exp(y), likelihood="gamma", num_neighbors=8, **options),
    ],
    ids=["conjugate", "outputs", "fic", "gamma"],
)
def test_each_model_recovers_the_effects(build):
    frame, y = houses()
    model = build(frame, y, covariates=COVARIATES)
    gpyx.fit(model, tolerance=0.5)
    found = {
        name.split()[-1]: row for name, row in model.summary(standard_errors=False).coefficients().items()
    }
    assert abs(found["wall=wood"].value - 1) < 0.1
    assert abs(found["year"].value - 0.1) < 0.02
    assert len(model.predict(frame[:3]).mean) == 3


@pytest.mark.parametrize("estimator", [VecchiaRegressor(), FICRegressor(num_inducing=15)], ids=["v", "f"])
def test_estimators_take_text_inside_cross_validation(estimator):
    assert cross_val_score(estimator.set_params(covariates=COVARIATES), *houses(), cv=2).min() > 0.9


def test_the_restricted_likelihood_and_the_criteria_follow_their_formulas():
    frame, y = houses()
    model, columns = exact(gpyx.VecchiaGP, frame, y), design(frame)
    plain, restricted = (
        gpyx.ProfiledMarginalLogLikelihood(model.likelihood, model, restricted=flag).log_likelihood(
            model(*model.train_inputs), model.train_targets
        )
        for flag in (False, True)
    )
    noise = model.likelihood.noise
    covariance = model.covar_module.base_kernel(places(frame)).to_dense() + noise * torch.eye(len(y))
    expected = -(columns.T @ covariance.inverse() @ columns / (2 * torch.pi)).logdet() / 2
    assert_near(restricted - plain, expected, 1e-7)
    for parameter in model.parameters():
        slopes = [
            torch.autograd.grad(each, parameter, retain_graph=True)[0]
            for each in (restricted - plain, expected)
        ]
        assert_near(*slopes, 1e-5)
    assert information_criteria(model, -10.0, False) == {"aic": 34, "bic": pytest.approx(20 + 7 * np.log(90))}


def test_slowly_varying_covariates_get_nearly_the_exact_coefficients():
    generator = np.random.default_rng(0)
    x = (generator.random((40, 1, 2)) + 0.01 * generator.standard_normal((40, 30, 2))).reshape(-1, 2)
    kernel, columns = ScaleKernel(MaternKernel(1.5)).double(), torch.tensor(np.c_[np.ones(1200), x])
    kernel.outputscale, kernel.base_kernel.lengthscale = 1.0, 0.05
    covariance = kernel(columns[:, 1:]).to_dense().detach() + 0.3 * torch.eye(1200)
    y = torch.linalg.cholesky(covariance) @ torch.tensor(generator.standard_normal(1200))
    solved = torch.linalg.solve(covariance, columns)
    spread, errors = (columns.T @ solved).inverse(), []
    for neighbors in "auto", "nearest":
        model = gpyx.VecchiaGP(
            np.c_[x, x], y, kernel, covariates=[2, 3], noise=0.3, neighbors=neighbors, rank=0
        )
        model.predict(np.c_[x, x][:1])
        errors.append(
            ((model.mean_module.beta - spread @ solved.T @ y) / spread.diagonal().sqrt()).abs().max()
        )
    assert errors[0] < errors[1] / 2

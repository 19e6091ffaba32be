"""What the ready-made models share: active columns, exposures, fantasies and summaries."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

import gpyx
from gpyx import sklearn as estimators
from gpyx.fitting import fit as fitting
from gpyx.fitting import optimizer, warm_start
from tests.support import assert_near, wave

VECCHIA_MODELS = {
    "gaussian": gpyx.VecchiaGP,
    "poisson": lambda x, y, **options: gpyx.VecchiaGP(
        x, (3 * y.exp()).round(), likelihood="poisson", **options
    ),
    "conjugate": lambda x, y, **options: gpyx.ConjugateGP(x, y, noise_ratio=0.1, num_folds=2, **options),
    "multi_output": lambda x, y, **options: gpyx.MultiOutputGP(
        x, torch.stack([y, y.flip(0) / 4 + y], 1), **options
    ),
}


@pytest.mark.parametrize("name", VECCHIA_MODELS)
@pytest.mark.parametrize("columns", [[1, 0], [2, 0]])
def test_active_columns_give_the_model_of_those_columns(name, columns, monkeypatch):
    monkeypatch.setattr(warm_start, "SUBSET_SIZES", (40,))
    (x, y), (new_x, _) = wave(120, max(columns) + 1), wave(7, max(columns) + 1, seed=1)
    units = x.new_tensor([1.0, 1e3, 1e-3])[: x.shape[-1]]
    x, new_x = x * units, new_x * units
    model = VECCHIA_MODELS[name](x, y, active_dims=columns, num_neighbors=6)
    plain = VECCHIA_MODELS[name](x[:, columns], y, num_neighbors=6)
    assert gpyx.fit(model).log_likelihood == pytest.approx(gpyx.fit(plain).log_likelihood, abs=1e-6)
    for joint in True, False:
        actual, expected = model.predict(new_x, joint=joint), plain.predict(new_x[:, columns], joint=joint)
        torch.testing.assert_close(actual.mean, expected.mean)
        torch.testing.assert_close(actual.variance, expected.variance)
    if name == "gaussian":
        assert_near(model.predict(new_x).mean, model(new_x).mean)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_a_model_fitted_with_exposures_needs_them_for_new_counts(family):
    x, y = wave(40)
    model = gpyx.VecchiaGP(x, (50 * y.exp()).round(), likelihood=family, exposure=[50.0] * 40)
    with pytest.raises(ValueError, match="exposure=1"):
        model.predict(x)
    log_rate = model.predict(x, noise=False)
    expected = 50 * (log_rate.mean + log_rate.variance / 2).exp()
    for exposure in 50, [50.0] * 40:
        torch.testing.assert_close(model.predict(x, exposure=exposure).mean, expected)


def test_gaussian_data_have_no_exposure():
    x, y = wave(10)
    with pytest.raises(TypeError, match="exposure"):
        gpyx.VecchiaGP(x, y, exposure=[1.0] * 10)
    with pytest.raises(TypeError, match="exposure"):
        gpyx.VecchiaGP(x, y).predict(x, exposure=1.0)


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, gpyx.FICGP, gpyx.RVM])
@pytest.mark.parametrize("has_row_noise", [False, True])
def test_a_fantasy_after_predict_is_the_model_with_those_rows(kind, has_row_noise):
    (x, y), (new_x, _) = wave(50), wave(5, seed=1)
    noise = torch.linspace(0.01, 0.05, 50).double()
    model = kind(x[:40], y[:40], noise=noise[:40] if has_row_noise else None)
    gpyx.fit(model)
    model.predict(new_x, noise=False)
    fantasy = model.get_fantasy_model(x[40:], y[40:], **({"noise": noise[40:]} if has_row_noise else {}))
    model.set_train_data(x, y, strict=False)
    if has_row_noise:
        model.likelihood.noise = noise
    actual, expected = fantasy.predict(new_x, noise=False), model.predict(new_x, noise=False)
    torch.testing.assert_close(actual.mean, expected.mean)
    torch.testing.assert_close(actual.variance, expected.variance)


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, gpyx.FICGP, gpyx.RVM])
def test_a_thread_predicts_undisturbed_in_the_middle_of_a_summary(kind, monkeypatch):
    (x, y), (new_x, _) = wave(50, dtype=torch.float32), wave(5, seed=1)
    model = kind(x, y)
    gpyx.fit(model)
    expected, filters, checks = model.predict(new_x).mean, warnings.filters, []

    def predict():
        return torch.equal(model.predict(new_x).mean, expected) and warnings.filters is filters

    def evaluate_beside_a_prediction(*arguments, evaluate=fitting.evaluate):
        point = evaluate(*arguments)
        with ThreadPoolExecutor(1) as pool:
            checks.append(pool.submit(predict).result())
        return point

    alone = model.summary()
    monkeypatch.setattr(fitting, "evaluate", evaluate_beside_a_prediction)
    assert model.summary() == alone and checks and all(checks)


def test_a_classifier_has_no_noise_parameter():
    x, y = wave(30)
    for model in gpyx.RVM(x, y > 0, likelihood="bernoulli"), gpyx.VecchiaGP(x, y > 0, likelihood="bernoulli"):
        assert not list(model.likelihood.parameters()) and not model.observations.is_gaussian
        assert model.classes.tolist() == [False, True]


def test_the_variant_in_use_shows_before_any_fit():
    x, y = wave(30)
    model = gpyx.VecchiaGP(x, y > 0, likelihood="bernoulli", num_neighbors=5)
    assert "variant='latent'" in repr(model)
    assert "variant='latent'" in model.summary(standard_errors=False).title


@pytest.mark.parametrize("name", ["VecchiaRegressor", "VecchiaClassifier", "FICRegressor"])
def test_an_estimator_that_does_not_converge_warns_once(name, monkeypatch):
    monkeypatch.setattr(optimizer, "minimize", lambda _, start, *args, **options: (start, False))
    x, y = wave(30)
    with pytest.warns(ConvergenceWarning) as caught:
        getattr(estimators, name)().fit(x.numpy(), (y > 0).numpy())
    assert len(caught) == 1

import pickle

import numpy as np
import pandas as pd
import pytest
from gpytorch.kernels import RBFKernel, ScaleKernel
from sklearn.base import clone, is_regressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpyx
import gpyx.sklearn
from gpyx.sklearn import FICRegressor, RVMClassifier, RVMRegressor, VecchiaClassifier, VecchiaRegressor
from tests.support import LargestTensor, wave

X, Y = (part.numpy() for part in wave(150))
NEW_X, TRUTH = (part.numpy() for part in wave(60, noise=0, seed=1))
REGRESSORS = [VecchiaRegressor(num_neighbors=10), FICRegressor(num_inducing=25), RVMRegressor()]
CLASSIFIERS = [VecchiaClassifier(num_neighbors=10), RVMClassifier()]


def frame(x):
    return pd.DataFrame(x, columns=["east", "north"])


def expected_failures(estimator):
    reason = (
        "a weight divides the noise variance" if is_regressor(estimator) else "fits end only near each other"
    )
    return {"check_sample_weight_equivalence_on_dense_data": reason}


@parametrize_with_checks(REGRESSORS + CLASSIFIERS, expected_failed_checks=expected_failures)
def test_the_contract_of_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", REGRESSORS, ids=repr)
def test_a_regressor_with_frames_deviations_and_pickling(estimator, monkeypatch):
    fitted = clone(estimator).fit(frame(X), pd.Series(Y))
    mean, deviation = fitted.predict(frame(NEW_X), return_std=True)
    assert np.std(mean - TRUTH) < 0.08 and 0.08 < np.median(deviation) < 0.14
    latent = fitted.predict(frame(NEW_X), return_std=True, noise=False)[1]
    np.testing.assert_allclose(deviation**2 - latent**2, fitted.model_.noise.item())
    assert "lengthscale[north]" in fitted.model_.summary(standard_errors=False)
    monkeypatch.setattr(gpyx.sklearn, "ROWS_PER_PREDICTION", 7)
    again = pickle.loads(pickle.dumps(fitted)).predict(frame(NEW_X), return_std=True)
    np.testing.assert_allclose(again, (mean, deviation), atol=1e-9)


@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=repr)
def test_a_classifier_with_text_labels_in_a_pipeline(estimator):
    labels, truth = (np.where(values > 0, "wet", "dry") for values in (Y, TRUTH))
    pipeline = make_pipeline(StandardScaler(), clone(estimator)).fit(frame(X), pd.Series(labels))
    assert pipeline.classes_.tolist() == ["dry", "wet"] and pipeline.score(frame(NEW_X), truth) > 0.8
    probabilities = pipeline.predict_proba(frame(NEW_X))
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_allclose(pipeline.predict_proba(frame(NEW_X[3:4])), probabilities[3:4], atol=1e-9)


def test_a_grid_search_prefers_enough_inducing_points():
    search = GridSearchCV(FICRegressor(), {"num_inducing": [2, 30]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"num_inducing": 30}


def test_the_given_kernel_is_left_alone_and_options_reach_the_model():
    kernel = ScaleKernel(RBFKernel())
    fitted = VecchiaRegressor(kernel, num_neighbors=10, options={"noise": 0.02}).fit(X, Y)
    assert not any(parameter.any() for parameter in kernel.parameters())
    assert fitted.model_.noise.item() == pytest.approx(0.02)


def test_an_estimator_is_its_ready_made_model():
    model, fitted = gpyx.RVM(X, Y), RVMRegressor().fit(X, Y)
    assert fitted.log_marginal_likelihood_value_ == pytest.approx(gpyx.fit(model).log_likelihood)
    assert fitted.relevance_.tolist() == model.relevance_index.tolist()


def test_a_bare_kernel_gets_an_output_scale():
    assert FICRegressor(RBFKernel(), num_inducing=25).fit(X, 100 * Y).score(NEW_X, 100 * TRUTH) > 0.95


def test_counts_are_predicted_on_their_own_scale():
    counts = np.exp(2 + Y).round()
    fitted = VecchiaRegressor(num_neighbors=10, options={"likelihood": "poisson"}).fit(X, counts)
    assert fitted.score(NEW_X, np.exp(2 + TRUTH)) > 0.8


def test_counts_are_predicted_for_their_exposures(monkeypatch):
    exposure, new_exposure = 10 + 90 * X[:, 1], 10 + 90 * NEW_X[:, 1]
    options = {"likelihood": "poisson", "exposure": exposure}
    fitted = VecchiaRegressor(num_neighbors=10, options=options).fit(X, (exposure * np.exp(Y)).round())
    monkeypatch.setattr(gpyx.sklearn, "ROWS_PER_PREDICTION", 7)
    assert np.std(np.log(fitted.predict(NEW_X, exposure=new_exposure) / new_exposure) - TRUTH) < 0.15
    with pytest.raises(ValueError, match="exposure"):
        fitted.predict(NEW_X)


def test_many_predictions_from_few_rows_factor_them_once():
    fitted = VecchiaRegressor().fit(X, Y)
    with LargestTensor() as largest:
        fitted.predict(np.tile(NEW_X, (20, 1)), return_std=True)
    assert largest.elements < 2 * 150 * 1200

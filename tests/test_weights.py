"""`sample_weight`: it divides a Gaussian noise variance, and counts any other row that many times."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from sklearn.base import clone
from sklearn.model_selection import cross_val_predict

import gpyx
from gpyx.sklearn import FICClassifier, FICRegressor, RVMClassifier, RVMRegressor, VecchiaRegressor
from tests.support import assert_each_near, assert_near, wave

X, Y = wave(60, noise=0.3)
WEIGHTS = 1 + torch.arange(60) % 3


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, gpyx.FICGP, gpyx.RVM])
def test_a_weight_divides_the_noise_variance(kind, tmp_path):
    model = kind(X, Y, ScaleKernel(RBFKernel()), sample_weight=WEIGHTS)
    result = gpyx.fit(model)
    twin = kind(X, Y, ScaleKernel(RBFKernel()), noise=model.noise / WEIGHTS)
    state = {
        key: value
        for key, value in model.state_dict().items()
        if "likelihood" not in key and "_record" not in key
    }
    twin.load_state_dict(state, strict=False)
    gpyx.save(model, tmp_path / "model")
    actual, expected = gpyx.load(tmp_path / "model").predict(X[:9]), twin.predict(X[:9], noise=model.noise)
    assert_near(actual.mean, expected.mean, 1e-6)
    assert_each_near(actual.variance, expected.variance, 1e-6)
    value = gpyx.ProfiledMarginalLogLikelihood(twin.likelihood, twin.train()).log_likelihood(twin(X), Y)
    assert result.log_likelihood == pytest.approx(value.item())


@pytest.mark.parametrize("num_classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [
        FICClassifier(ScaleKernel(RBFKernel()).requires_grad_(False), active_set=X[:10].numpy()),
        RVMClassifier(RBFKernel(), learn_kernel=False, options={"centers": X[:20], "variance": "textbook"}),
    ],
    ids=["fic", "rvm"],
)
def test_a_classifier_counts_a_row_as_often_as_its_weight(estimator, num_classes):
    estimator = clone(estimator)
    next(part for part in estimator.kernel.modules() if isinstance(part, RBFKernel)).lengthscale = 0.3
    labels, counts = np.digitize(Y, [0.0, 0.5][: num_classes - 1]), WEIGHTS.numpy() - 1
    weighted = clone(estimator).fit(X.numpy(), labels, sample_weight=counts)
    repeated = estimator.fit(X.numpy().repeat(counts, 0), labels.repeat(counts))
    assert_near(weighted.predict_proba(X.numpy()), repeated.predict_proba(X.numpy()), 0.02)


@pytest.mark.parametrize(
    "estimator", [VecchiaRegressor(), FICRegressor(num_inducing=20), RVMRegressor()], ids=repr
)
def test_weights_follow_their_rows_through_cross_validation(estimator):
    (x, y), truth = (part.numpy() for part in wave(160)), wave(160, noise=0)[1].numpy()
    is_poor = np.arange(160) % 3 == 0
    y = y + is_poor * 3 * np.random.default_rng(0).standard_normal(160)
    predicted = cross_val_predict(estimator, x, y, cv=2, params={"sample_weight": np.where(is_poor, 1e-3, 1)})
    assert np.std(predicted - truth) < 0.17


def test_bad_weights_are_refused():
    with pytest.raises(ValueError, match="not positive in row 4"):
        gpyx.VecchiaGP(X, Y, sample_weight=WEIGHTS.where(torch.arange(60) != 4, -1))
    with pytest.raises(ValueError, match="each of 60 rows"):
        VecchiaRegressor().fit(X.numpy(), Y.numpy(), sample_weight=np.ones(5))


def test_the_unit_of_the_weights_does_not_matter():
    models = [
        gpyx.VecchiaGP(X, Y, ScaleKernel(RBFKernel()), sample_weight=unit * WEIGHTS) for unit in (1e-9, 1e9)
    ]
    small, large = (gpyx.fit(model).log_likelihood for model in models)
    assert small == pytest.approx(large, abs=0.05)

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris, make_moons

import gpyx
from tests.rvm.helpers import dense_design, fitted, rbf
from tests.support import assert_near


def dense_laplace(model):
    """The design, the weights' covariance and the log-likelihood at the model's weights, by autograd."""
    (x,), labels = model.train_inputs, model.train_targets.long()
    columns = [*model.relevance_index.tolist(), -1]
    design, is_active = dense_design(model.covar_module, x).detach()[:, columns], model.alpha.isfinite()

    def latent(weights, rows=slice(None)):
        values = design[rows] @ torch.zeros_like(model.weights).masked_scatter(is_active, weights)
        return values if values.dim() == 2 else torch.stack([0 * values, values], -1)

    def loss(weights):
        misfit = torch.nn.functional.cross_entropy(latent(weights), labels, reduction="sum")
        return misfit + model.alpha[is_active] @ weights.square() / 2

    return latent, loss, model.weights[is_active], model.alpha[is_active]


@pytest.mark.parametrize("likelihood", ["bernoulli", "categorical"])
def test_the_fit_is_a_stationary_laplace_approximation(likelihood, device):
    x, y = (
        make_moons(150, noise=0.3, random_state=0)
        if likelihood == "bernoulli"
        else load_iris(return_X_y=True)
    )
    x = torch.from_numpy(x).to(device)
    model = gpyx.RVM(x, y, rbf(1.0), likelihood=likelihood, learn_kernel=False)
    result = gpyx.fit(model)
    latent, loss, mode, alpha = dense_laplace(model)
    covariance = torch.autograd.functional.hessian(loss, mode).inverse()
    assert result.converged
    assert torch.autograd.functional.jacobian(loss, mode).abs().max() < 1e-6
    assert_near(alpha * (mode.square() + covariance.diagonal()), torch.ones_like(alpha), 1e-3)
    assert abs(result.log_likelihood + loss(mode) - (covariance.logdet() + alpha.log().sum()) / 2) < 1e-3

    draws = torch.distributions.MultivariateNormal(mode, covariance).sample((4000,))
    expected = torch.stack([latent(weights, slice(0, 150, 5)).softmax(-1) for weights in draws]).mean(0)
    assert_near(model.predict(x[::5]).mean, expected[:, 1] if likelihood == "bernoulli" else expected, 0.015)
    assert (latent(mode, slice(0, 150, 5)).softmax(-1) - expected).abs().max() > 0.02


def test_defaults_find_a_sparse_boundary_and_grow_unsure_far_away():
    x, y = make_moons(1250, noise=0.25, random_state=0)
    model = fitted(x[:250], np.array(["no", "yes"])[y[:250]], likelihood="bernoulli")
    assert model.classes.tolist() == ["no", "yes"]
    assert np.mean((model.predict(x[250:]).mean.numpy() > 0.5) != y[250:]) < 0.08
    assert len(model.relevance_index) <= 8
    assert abs(model.predict([[50.0, 50.0]]).mean - 0.5) < 0.35


def test_categorical_probabilities_sum_to_one_and_do_not_depend_on_other_rows():
    x, y = load_iris(return_X_y=True)
    model = fitted(x[::2], y[::2], likelihood="categorical")
    prediction = model.predict(x[1::2])
    assert model.weights.shape == (len(model.relevance_index) + 1, 3)
    assert_near(prediction.mean.sum(-1), torch.ones(75).double())
    assert_near(model.predict(x[41:42]).mean[0], prediction.mean[20])
    assert np.mean(prediction.mean.argmax(-1).numpy() != y[1::2]) < 0.07
    assert prediction.sample(2).shape == (2, 75)
    assert model.predict(x[:0]).mean.shape == (0, 3)


@pytest.mark.parametrize("likelihood", ["bernoulli", "categorical"])
@pytest.mark.parametrize("ones", [30, 2])
def test_separable_and_unequal_classes(likelihood, ones):
    y = np.arange(60) < ones
    x = np.random.default_rng(0).normal(size=(60, 2)) + 20 * y[:, None]
    probability = fitted(x, y, likelihood=likelihood).predict(x).mean.view(60, -1)[:, -1]
    assert ((probability > 0) & (probability < 1)).all()
    assert np.array_equal(probability > 0.5, y)


@pytest.mark.parametrize("likelihood", ["bernoulli", "categorical"])
def test_two_rows_and_inputs_without_information(likelihood):
    for x, y in (([0, 1], [0, 1]), (np.ones(20), np.arange(20) % 2)):
        assert (fitted(x, y, likelihood=likelihood).predict([0.5]).mean - 0.5).abs().max() < 0.05


def test_streaming_agrees_with_a_stored_design():
    x, y = make_moons(200, noise=0.3, random_state=0)
    stored, streamed = (
        fitted(x, y, rbf(0.7), likelihood="bernoulli", learn_kernel=False, max_entries=limit).predict(x).mean
        for limit in (10**6, 10**4)
    )
    assert_near(streamed, stored, 1e-3)


def test_refusals():
    x = np.arange(6.0)
    with pytest.raises(ValueError, match="at least two classes"):
        gpyx.RVM(x, ["a"] * 6, likelihood="bernoulli")
    with pytest.raises(ValueError, match="categorical"):
        gpyx.RVM(x, x % 3, likelihood="bernoulli")
    with pytest.raises(ValueError, match="no noise"):
        gpyx.RVM(x, x % 2, likelihood="bernoulli", noise=0.1)
    with pytest.raises(ValueError, match="Use fit and predict"):
        gpyx.RVM(x, x % 2, likelihood="bernoulli").eval()(torch.ones(2, 1))

"""Casts, copies, new data and interruptions leave a model that is whole, and no stale cache."""

import copy
import io
import pickle

import pytest
import torch
from gpytorch.kernels import RBFKernel

import gpyx
from gpyx.fitting.optimizer import Optimizer
from gpyx.vecchia.latent.precision import MAX_DENSE_ROWS
from tests.hard_cases.interfaces import NEW_X, TRUTH, ReadyMade, StockLoop, X, Y, assert_same, error_of, only
from tests.support import log_likelihood, wave


@only("ready-made", "stock")
@torch.no_grad()
def test_casting_after_the_fit(interface, clean):
    model, expected = clean.model, clean.predict(NEW_X)
    model.float()
    assert_same(clean.predict(NEW_X if interface is ReadyMade else NEW_X.float()), expected, 1e-3)
    single = log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood)
    assert abs(single - log_likelihood(model.double(), gpyx.ProfiledMarginalLogLikelihood)) < 1e-3 * len(Y)
    model.to("cpu")
    assert_same(clean.predict(NEW_X), expected, 1e-3)


def test_copies_predict_the_same(clean):
    expected = clean.predict(NEW_X)
    for other in copy.deepcopy(clean), pickle.loads(pickle.dumps(clean)):
        assert_same(other.predict(NEW_X), expected, 1e-9)


def test_a_stock_model_that_holds_a_sparse_factorisation_can_be_pickled():
    model = StockLoop.build("latent", *wave(MAX_DENSE_ROWS + 1)).eval()
    expected = model(NEW_X)
    assert_same(pickle.loads(pickle.dumps(model))(NEW_X), expected, 1e-9)


@only("ready-made", "stock")
def test_a_checkpoint_loads_into_a_model_that_has_predicted(interface, method, clean):
    expected, file = clean.predict(NEW_X), io.BytesIO()
    torch.save(clean.model.state_dict(), file)
    clean.model = interface.build(method, X, Y)
    clean.predict(NEW_X)
    clean.model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(clean.predict(NEW_X), expected, 1e-9)


def test_new_targets_and_another_fit_leave_no_stale_cache(clean):
    clean.predict(NEW_X)
    clean.model.set_train_data(targets=-Y)
    assert error_of(clean, truth=-TRUTH) < 0.12
    clean.model.set_train_data(targets=3 * Y)
    gpyx.fit(clean.model)
    assert error_of(clean, truth=3 * TRUTH) < 0.3


@only("ready-made", "stock")
def test_an_interrupted_fit_leaves_a_usable_model(interface, method, clean, monkeypatch):
    def interrupt(self, objective, count=Optimizer.count_step):
        count(self, objective)
        if self.num_steps == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Optimizer, "count_step", interrupt)
    clean.model = interface.build(method, X, Y)
    with pytest.raises(KeyboardInterrupt):
        gpyx.fit(clean.model)
    assert len(clean.model.train_targets) == 120 and error_of(clean) < 0.2


@only("ready-made", "stock")
def test_a_prediction_in_inference_mode_spoils_no_later_gradient_or_fit(interface, clean):
    with torch.inference_mode():
        expected = error_of(clean)
    new_x, predict = NEW_X.clone().requires_grad_(), clean.predict if interface is ReadyMade else clean.model
    assert torch.autograd.grad(predict(new_x).mean.sum(), new_x)[0].abs().max() > 1
    gpyx.fit(clean.model)
    assert error_of(clean) < 1.2 * expected


def test_a_changed_option_leaves_no_stale_cache():
    model = gpyx.VecchiaGP(X, Y, num_neighbors=2)
    model.predict(NEW_X)
    model.covar_module.num_neighbors = 10
    assert_same(model.predict(NEW_X), gpyx.VecchiaGP(X, Y, num_neighbors=10).predict(NEW_X))


def test_a_checkpoint_of_other_columns_leaves_the_inducing_points():
    kernel, other = (gpyx.FICKernel(RBFKernel(), torch.ones(shape)) for shape in [(5, 2), (7, 3)])
    with pytest.raises(RuntimeError, match="size mismatch"):
        kernel.load_state_dict(other.state_dict())
    assert torch.equal(kernel.inducing_points, torch.ones(5, 2))

"""A checkpoint is refused, by name and with nothing loaded, where its parameters would change meaning."""

import copy

import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval, Positive
from gpytorch.kernels import MaternKernel, PolynomialKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood

import gpyx
from gpyx.bridge.record import OWN_KEY, decode
from tests.support import StockGP, assert_near, wave
from tests.test_checkpoints import without_records

(X, Y), OTHER = wave(30), wave(30, seed=1)


class Mixed(gpyx.PredictionMixin, StockGP):
    pass


def vecchia(kernel=None, y=Y, **options):
    return gpyx.VecchiaGP(X, y, kernel and ScaleKernel(kernel), num_neighbors=5, **options)


def stock(kind=StockGP, kernel=RBFKernel, **options):
    return kind(X, Y, gpyx.VecchiaKernel(kernel(), 5), **options)


def with_noise(constraint):
    return stock(Mixed, likelihood=GaussianLikelihood(noise_constraint=constraint))


COUNTS = (Y > 0).double()
DIFFERENCES = {
    "kernel='RBFKernel'.*kernel='MaternKernel'": lambda: (vecchia(RBFKernel()), vecchia(MaternKernel())),
    "nu=0.5.*nu=2.5": lambda: (vecchia(MaternKernel(0.5)), vecchia(MaternKernel(2.5))),
    "power=2.*power=3": lambda: (vecchia(PolynomialKernel(2)), vecchia(PolynomialKernel(3))),
    "ard_num_dims=2": lambda: (vecchia(RBFKernel(ard_num_dims=2)), vecchia(RBFKernel())),
    r"active_dims=\[0\].*\[1\]": lambda: (vecchia(RBFKernel(active_dims=[k])) for k in (0, 1)),
    "Additive.*Product": lambda: (vecchia(RBFKernel() + RBFKernel()), vecchia(RBFKernel() * RBFKernel())),
    "kernels.2 it has nothing": lambda: (
        vecchia(RBFKernel() + RBFKernel()),
        vecchia(RBFKernel() + RBFKernel() + RBFKernel()),
    ),
    "variant='response'.*'sgv'": lambda: (vecchia(), vecchia(variant="sgv")),
    "approximation='fic'.*'sr'": lambda: (
        Mixed(X, Y, gpyx.FICKernel(RBFKernel(), X[:4], approximation=name)) for name in ("fic", "sr")
    ),
    "VecchiaKernel.*FICKernel": lambda: (vecchia(), gpyx.FICGP(X, Y, num_inducing=5)),
    "basis='linear'.*'quadratic'": lambda: (vecchia(basis="linear"), vecchia(basis="quadratic")),
    "bernoulli.*poisson": lambda: (vecchia(y=COUNTS, likelihood=name) for name in ("bernoulli", "poisson")),
    "gaussian.*poisson": lambda: (vecchia(y=COUNTS), vecchia(y=COUNTS, likelihood="poisson")),
    "transform='exp'.*'softplus'": lambda: (
        vecchia(RBFKernel(lengthscale_constraint=Positive(torch.exp, torch.log))),
        vecchia(RBFKernel()),
    ),
    "GreaterThan.*Interval": lambda: (with_noise(GreaterThan(0.1)), with_noise(Interval(0.1, 9.0))),
    "transform=None": lambda: (with_noise(GreaterThan(0.1, transform=None)), with_noise(GreaterThan(0.1))),
    "bernoulli.*categorical": lambda: (
        gpyx.RVM(X, COUNTS, likelihood=name) for name in ("bernoulli", "categorical")
    ),
    "gaussian.*bernoulli": lambda: (gpyx.RVM(X, COUNTS), gpyx.RVM(X, COUNTS, likelihood="bernoulli")),
    "train_inputs": lambda: (gpyx.RVM(X, Y), gpyx.RVM(*OTHER)),
    "train_targets": lambda: (gpyx.RVM(X, Y), gpyx.RVM(X, -Y)),
    "RBFKernel.*MaternKernel": lambda: (stock(), stock(Mixed, MaternKernel)),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_another_model_refuses_by_name_and_stays_as_it_was(difference):
    source, model = DIFFERENCES[difference]()
    for parameter in source.parameters():
        parameter.data += 0.5
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=difference):
        model.load_state_dict(source.state_dict())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_modules_refuse_in_a_model_without_the_mixin():
    with pytest.raises(ValueError, match="covar_module.base_kernel it has kernel='RBFKernel'"):
        stock(kernel=MaternKernel).load_state_dict(stock().state_dict())
    source, model = (stock(likelihood=gpyx.LaplaceLikelihood(name)) for name in ("gamma", "beta"))
    with pytest.raises(ValueError, match="gamma.*beta"):
        model.load_state_dict(source.state_dict())


def test_what_keeps_its_meaning_still_loads():
    source = stock(Mixed, noise=0.3)
    state = source.state_dict()
    for model, checkpoint in [
        (stock(), state),
        (Mixed(*OTHER, gpyx.VecchiaKernel(RBFKernel(), 9)), state),
        (stock(Mixed).float(), {key: value.float() for key, value in state.items()}),
        (stock(Mixed, MaternKernel), without_records(state)),
    ]:
        model.load_state_dict(checkpoint)
        assert_near(model.likelihood.noise.double(), source.likelihood.noise, 1e-6)
    assert not gpyx.RVM(X, Y).float().load_state_dict(gpyx.RVM(X, Y).state_dict()).missing_keys


def test_the_record_tells_how_to_rebuild_the_kernel():
    record = decode(vecchia(MaternKernel(0.5, ard_num_dims=2)).state_dict()[f"covar_module.{OWN_KEY}"])
    expected = {"kernel": "MaternKernel", "nu": 0.5, "ard_num_dims": 2, "active_dims": None}
    assert record["base_kernel.base_kernel"] == expected

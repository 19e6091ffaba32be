import copy
import pickle

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RQKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.priors import GammaPrior
from gpytorch.utils.grid import ScaleToBounds
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import gpyx
from gpyx.vecchia import minibatch
from tests.support import LargestTensor, StockGP, assert_near, log_likelihood, wave
from tests.vecchia.oracles import matern, plain


def network():
    return torch.nn.Sequential(
        torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2), ScaleToBounds(-1, 1)
    )


def vecchia(base=None, m=6, **options):
    return plain(matern() if base is None else base, m, **options)


def row_noise(y, **options):
    return FixedNoiseGaussianLikelihood(0.05 + torch.rand_like(y), **options)


def estimator(model, **options):
    return gpyx.MinibatchMarginalLogLikelihood(model.likelihood, model, **options)


MODELS = {
    "plain": lambda x, y: StockGP(x, y, vecchia(), mean=gpytorch.means.LinearMean(3)),
    "network": lambda x, y: StockGP(x, y, vecchia(), network=network(), mean=gpytorch.means.LinearMean(2)),
    "priors": lambda x, y: StockGP(x, y, vecchia(MaternKernel(lengthscale_prior=GammaPrior(3.0, 6.0)))),
    "fixed noise": lambda x, y: StockGP(x, y, vecchia(), likelihood=row_noise(y)),
    "added noise": lambda x, y: StockGP(
        x, y, vecchia(), likelihood=row_noise(y, learn_additional_noise=True)
    ),
    "outer scale": lambda x, y: StockGP(x, y, ScaleKernel(vecchia(RQKernel(), active_dims=[0, 2]))),
    "grouped": lambda x, y: StockGP(x, y, vecchia(neighbors="grouped")),
    "independent": lambda x, y: StockGP(x, y, vecchia(m=0)),
    "batched inputs": lambda x, y: StockGP(torch.stack([x, x.square()]), torch.stack([y, -y]), vecchia()),
    "batched targets": lambda x, y: StockGP(x, torch.stack([y, y + 1]), vecchia()),
    "trend": lambda x, y: StockGP(x, y, vecchia(), mean=gpyx.BasisMean("linear")),
    "ready-made": lambda x, y: gpyx.VecchiaGP(x, y, num_neighbors=6, neighbors="nearest"),
}


def with_gradient(value, model):
    parts = torch.autograd.grad(value.sum(), list(model.parameters()))
    return torch.cat([part.flatten() for part in (value, *parts)])


@pytest.mark.parametrize("name", MODELS)
def test_an_epoch_averages_to_the_marginal_likelihood_and_its_gradient(name, backend, device):
    model = MODELS[name](*(part.to(device) for part in wave(120, 3)))
    twin, mll = copy.deepcopy(model), estimator(model)
    mean = sum(mll(rows) for rows in DataLoader(range(120), batch_size=8, shuffle=True)) / 15
    expected = log_likelihood(twin, gpyx.ProfiledMarginalLogLikelihood) / 120
    assert_near(with_gradient(mean, model), with_gradient(expected, twin))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(n=st.integers(1, 30), size=st.integers(1, 30))
def test_with_all_neighbours_the_batches_sum_to_the_exact_gp(n, size):
    x, y = wave(n)
    mll = estimator(StockGP(x, y, vecchia(m=40)))
    total = sum(len(rows) * mll(rows) for rows in torch.arange(n).split(size))
    assert_near(total, log_likelihood(StockGP(x, y, matern())))


def test_a_step_touches_only_the_batch_and_its_neighbours():
    model = StockGP(*wave(20_000, 3), vecchia(), network=network())
    mll, sizes = estimator(model), []
    mll.refresh_neighbors()
    mll([0])
    model.network.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    rows = torch.randint(20_000, (16,))
    with LargestTensor() as largest:
        mll(rows).backward()
    assert len(sizes) == 1 and sizes[0] <= 16 * 7 + 4
    assert largest.elements < 2000


def test_a_refresh_in_chunks_gives_the_same_neighbours(monkeypatch):
    model = MODELS["network"](*wave(120, 3))
    expected = log_likelihood(copy.deepcopy(model)) / 120
    monkeypatch.setattr(minibatch, "ROWS_PER_PASS", 25)
    assert_near(estimator(model)(range(120)), expected)


@pytest.mark.parametrize(
    ("refresh_every", "is_frozen", "builds"), [(1, False, 3), (None, False, 1), (1, True, 1)]
)
def test_the_neighbours_follow_the_features(refresh_every, is_frozen, builds):
    model = MODELS["network"](*wave(120, 3))
    model.covar_module.freeze_plan(is_frozen)
    mll, optimizer = estimator(model, refresh_every=refresh_every), torch.optim.Adam(model.parameters(), 0.05)
    losses = []
    for _ in range(3):
        for rows in DataLoader(TensorDataset(torch.arange(120)), batch_size=40, shuffle=True):
            optimizer.zero_grad()
            losses.append(-mll(rows))
            losses[-1].backward()
            optimizer.step()
    assert model.covar_module.plans.num_builds == builds
    assert sum(losses[-3:]) < sum(losses[:3])
    mll.refresh_neighbors()
    fresh = pickle.loads(pickle.dumps(model))
    fresh.covar_module.refresh_plan()
    assert_near(mll(range(120)), log_likelihood(fresh) / 120)


def test_new_training_data_get_new_neighbours():
    model = StockGP(*wave(100), vecchia())
    mll = estimator(model)
    mll([3])
    model.set_train_data(*wave(70, seed=1), strict=False)
    assert_near(mll(range(70)), log_likelihood(StockGP(*wave(70, seed=1), vecchia())) / 70)


def test_misuse_is_refused():
    x, y = wave(20)
    for kernel in matern(), vecchia(variant="latent"):
        with pytest.raises(ValueError, match='variant="response"'):
            estimator(StockGP(x, y, kernel))
    with pytest.raises(ValueError, match="Compose inside"):
        estimator(StockGP(x, y, vecchia() + matern()))([0])
    model = StockGP(x, y, vecchia())
    for rows in [20], [-1], [[0]]:
        with pytest.raises(ValueError, match="from 0 to 19"):
            estimator(model)(rows)
    with pytest.raises(TypeError, match="integers"):
        estimator(model)(x[:, 0])
    with pytest.raises(TypeError, match="indices of training rows"):
        estimator(model)(model(x), y)
    with pytest.raises(RuntimeError, match="eval mode"):
        estimator(model.eval())([0])

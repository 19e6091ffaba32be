"""Named ranges on the sphere, and a variance that changes over the inputs."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpyx
from gpyx.vecchia.factor import conditionals
from tests.support import StockGP, assert_near, log_likelihood, wave


def test_the_sphere_has_one_range_and_each_further_column_its_own():
    x = wave(30, 4)[0] * torch.tensor([360, 80, 30, 500])
    kernel, twin = (
        gpyx.LonLatKernel(MaternKernel(), 4).double(),
        gpyx.LonLatKernel(MaternKernel(ard_num_dims=5)).double(),
    )
    kernel.base_kernel.lengthscale, kernel.range = 0.5, [20.0, 300.0]
    twin.base_kernel.lengthscale = torch.tensor([0.5, 0.5, 0.5, 20.0, 300.0])
    assert_near(kernel(x).to_dense(), twin(x).to_dense(), 1e-6)
    with pytest.raises(ValueError, match="Leave ard_num_dims out"):
        gpyx.LonLatKernel(MaternKernel(ard_num_dims=4), 3)


def test_a_fit_finds_and_names_those_ranges():
    frame = pd.DataFrame(wave(400, 3)[0].numpy() * [20, 20, 9000], columns=["lon", "lat", "second"])
    truth, x = gpyx.LonLatKernel(MaternKernel(1.5), 3).double(), torch.tensor(frame.to_numpy())
    truth.base_kernel.lengthscale, truth.range = 0.1, 4000.0
    torch.manual_seed(0)
    y = truth(x).to_dense().detach() + 0.01 * torch.eye(400)
    y = torch.linalg.cholesky(y) @ torch.randn(400).double()
    model = gpyx.VecchiaGP(frame, y, ScaleKernel(gpyx.LonLatKernel(MaternKernel(1.5), 3)))
    gpyx.fit(model)
    summary = model.summary(standard_errors=False)
    assert summary["lengthscale[lon, lat]"].value == pytest.approx(0.1, rel=0.3)
    assert summary["range[second]"].value == pytest.approx(4000, rel=0.3)


@pytest.mark.parametrize("options", [{"neighbors": "nearest"}, {"rank": 5}, {"variant": "sgv"}], ids=str)
def test_a_changing_variance_is_exact_without_evaluating_the_kernel_on_pairs(options, monkeypatch):
    x, y = wave(25)
    kernel = ScaleKernel(gpyx.NonstationaryKernel(MaternKernel(1.5), 6)).double()
    kernel.base_kernel.initialize_from_data(x)
    kernel.base_kernel.log_amplitude.data = torch.linspace(-1, 1, 6).double()
    dense, fast = StockGP(x, y, kernel), StockGP(x, y, gpyx.VecchiaKernel(kernel, 24, **options))
    seen, original = [], conditionals.conditional_weights
    monkeypatch.setattr(
        conditionals, "conditional_weights", lambda *a, **k: seen.append(a[0].kernel) or original(*a, **k)
    )
    log_likelihood(StockGP(x, y, gpyx.VecchiaKernel(kernel, 10, **{"neighbors": "nearest"} | options)))
    assert kernel.base_kernel.base_kernel in seen
    values = [log_likelihood(model) for model in (fast, dense)]
    assert_near(*values, 1e-7)
    for pair in zip(*(torch.autograd.grad(each, list(kernel.parameters())) for each in values), strict=True):
        assert_near(*pair, 1e-6)
    assert_near(*(model.eval()(x[:5] + 0.1).variance for model in (fast, dense)), 1e-6)


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, gpyx.FICGP])
def test_a_fit_learns_where_the_variance_is_large(kind, tmp_path):
    x = torch.linspace(0, 1, 400).double()
    spread = (3 * x - 1.5).exp()
    y = spread * (60 * x).sin() + 0.05 * torch.tensor(np.random.default_rng(0).standard_normal(400))
    options = {"num_inducing": 60, "active_set": "kmeans"} if kind is gpyx.FICGP else {"num_neighbors": 10}
    model = kind(x, y, ScaleKernel(gpyx.NonstationaryKernel(MaternKernel(2.5), 8)), **options)
    gpyx.fit(model, tolerance=0.1)
    gpyx.save(pickle.loads(pickle.dumps(model)), tmp_path / "model")
    low, high = gpyx.load(tmp_path / "model").prior([0.2, 0.8]).variance.sqrt()
    assert 3 < high / low < 10

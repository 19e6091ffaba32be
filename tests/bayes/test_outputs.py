"""Several outputs: the kernel, the conditioning sets and the ready-made model."""

import io
import pickle
from copy import deepcopy

import pandas as pd
import pytest
import torch
from gpytorch.kernels import IndexKernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import HadamardGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from hypothesis import given, settings
from hypothesis import strategies as st

import gpyx
from gpyx.vecchia.factor.covariance import MemberKernel
from gpyx.vecchia.graph.outputs import OutputPointSet, with_outputs
from gpyx.vecchia.graph.points import PointSet
from tests.support import LargestTensor, StockGP, assert_each_near, assert_near


def coregionalized(correlation=-0.8, lengthscale=0.3, base=None):
    kernel = gpyx.CoregionalizationKernel(base or MaternKernel(1.5), 2).double()
    kernel.outputscale, kernel.base_kernel.lengthscale = [1.0, 4.0], lengthscale
    kernel.correlation = [[1.0, correlation], [correlation, 1.0]]
    return kernel


def rows(counts, *, same_places=False):
    places = torch.rand(max(counts), 2).double()
    return torch.cat(
        [
            torch.nn.functional.pad(places[:n] if same_places else torch.rand(n, 2).double(), (0, 1), value=k)
            for k, n in enumerate(counts)
        ]
    )


def stock(x, y, kernel, **options):
    likelihood = HadamardGaussianLikelihood(2, task_feature_index=-1).double()
    likelihood.noise = torch.tensor([0.02, 0.05]).double()
    return StockGP(x, y, kernel, likelihood=likelihood, **options)


def log_likelihood(model, mll=ExactMarginalLogLikelihood):
    """The total. The likelihood needs the inputs, to tell the outputs apart."""
    (x,), y = model.train_inputs, model.train_targets
    return mll(model.likelihood, model)(model.train()(x), y, x) * len(y)


@torch.no_grad()
def dense_covariance(kernel, x):
    return kernel(x).to_dense() + x.new_tensor([0.02, 0.05])[x[:, -1].long()].diag()


def draw(kernel, x):
    return torch.linalg.cholesky(dense_covariance(kernel, x)) @ torch.randn(len(x)).to(x)


def table(n=200, sparse=40):
    """Two outputs, of which the second is seen only on the left."""
    x = torch.rand(n, 2).double()
    signal = (6 * x[:, 0]).sin() * (3 * x[:, 1]).cos()
    clean = torch.stack([signal + 1, 5 - 2 * signal + 0.2 * (4 * x[:, 1]).sin()], -1)
    y = clean + torch.randn(n, 2) * torch.tensor([0.05, 0.2])
    y[x[:, 0].argsort()[sparse:], 1] = torch.nan
    return x, y, clean


def test_kernel_follows_its_formula(device):
    kernel, x = coregionalized().to(device), rows([5, 4]).to(device)
    index = x[:, -1].long()
    expected = x.new_tensor([[1, -1.6], [-1.6, 4]])[index][:, index] * kernel.base_kernel(x[:, :2]).to_dense()
    assert_near(kernel(x).to_dense(), expected)
    assert_near(kernel(x, x.flip(0), diag=True), expected.flip(1).diagonal())


@pytest.mark.parametrize("index", [0.5, -1, 2])
def test_a_bad_index_is_refused(index):
    x = rows([20, 20])
    x[3, -1] = index
    with pytest.raises(ValueError, match="index of an output"):
        log_likelihood(stock(x, x[:, 0], gpyx.VecchiaKernel(coregionalized(), 5)))


KERNELS = {
    "intrinsic": coregionalized,
    "sum": lambda: coregionalized() + coregionalized(0.5, 0.1, RBFKernel()),
    "scaled": lambda: ScaleKernel(coregionalized()),
    "stock": lambda: MaternKernel(active_dims=[0, 1]) * IndexKernel(2, active_dims=[2]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_all_neighbours_give_the_exact_gp(name, device):
    x, y, new_x = (part.to(device) for part in (rows([25, 10]), torch.randn(35).double(), rows([3, 3])))
    kernel, results = KERNELS[name](), []
    for covar_module in kernel, gpyx.VecchiaKernel(kernel, 34):
        model = stock(x, y, covar_module)
        value = log_likelihood(model)
        gradients = torch.autograd.grad(value, list(model.parameters()))
        posterior = model.eval()(new_x)
        results.append([value, *gradients, posterior.mean, posterior.covariance_matrix])
    for exact, approximate in zip(*results, strict=True):
        assert_near(approximate, exact, 1e-6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=4), st.integers(6, 14), st.booleans())
def test_sets_are_valid_and_draw_on_every_output(counts, m, same_places):
    x = rows(counts, same_places=same_places)
    points = OutputPointSet(with_outputs(x[:, :2], x[:, 2]))
    order = points.maximin()
    assert sorted(order.tolist()) == list(range(len(x)))
    ranked = x[order]
    for position, found in enumerate(points.nearest_earlier(order, m).long()):
        found = found[: min(m, position)]
        assert len(found.unique()) == len(found) and ((found >= 0) & (found < position)).all()
        assert set(ranked[found, 2].tolist()) == set(ranked[:position, 2].tolist())
        assert ((ranked[found, :2] - ranked[position, :2]).norm(dim=-1).diff() > -1e-9).all()


def test_a_rare_output_keeps_its_share_in_the_tree_search():
    x, kernel = rows([3000, 30]), MemberKernel(coregionalized(), torch.Size(), ())
    points = kernel.point_set(x)
    found = points.nearest(points.points, 20).long()
    assert (x[found[:3000], 2].sum(-1) >= 5).all()
    own = 3000 + torch.cdist(x[3000:], x[3000:]).argsort()[:, :10]
    assert (own.unsqueeze(-1) == found[3000:].unsqueeze(1)).any(-1).all()


@torch.no_grad()
def shortfalls(kernel, x, new_x):
    """The divergence from the exact GP, and the expected excess squared error of predictions as a share."""
    covariance, cross = dense_covariance(kernel, x), kernel(x, new_x).to_dense()
    root, approximation = torch.linalg.cholesky(covariance), gpyx.VecchiaKernel(kernel, 20)
    noise = x.new_tensor([0.02, 0.05])[x[:, -1].long()]
    nearest = gpyx.VecchiaKernel(kernel, 20, neighbors="nearest")
    divergence = (nearest(x).add_diagonal(noise).logdet() - covariance.logdet()) / 2
    means, _ = approximation.condition(x, noise, x.new_ones(()), root).predict(new_x)
    exact = torch.linalg.solve_triangular(root, cross, upper=False).T
    return divergence, (
        (means - exact).square().sum(-1) / (kernel(new_x, diag=True) - exact.square().sum(-1))
    ).mean()


def test_shares_beat_distance_alone(monkeypatch):
    kernel, same = coregionalized(), rows([250, 250], same_places=True)
    cases = [(rows([700, 7]), rows([0, 30])), (same, rows([15, 15]))]
    (_, rare_error), (same_divergence, same_error) = (shortfalls(kernel, *case) for case in cases)
    monkeypatch.setattr(MemberKernel, "point_set", lambda self, x: PointSet(self.metric(x)))
    assert rare_error < 0.7 * shortfalls(kernel, *cases[0])[1]
    assert same_divergence < shortfalls(kernel, *cases[1])[0] and same_error < 0.05


def test_the_stock_model_stays_sparse():
    x = rows([1500, 1500])
    model = stock(x, torch.randn(3000).double(), gpyx.VecchiaKernel(coregionalized(), 8, rank=32))
    log_likelihood(model)
    with LargestTensor() as largest:
        log_likelihood(model).backward()
    assert largest.elements < 3000**2 / 20


@pytest.mark.parametrize("basis", ["none", "constant", "linear", "quadratic", torch.cos])
def test_each_output_has_its_own_trend(basis):
    kernel, x = coregionalized(), rows([25, 15])
    y, mean = draw(kernel, x) + 3, gpyx.MultiOutputMean(basis, 2)
    log_likelihood(stock(x, y, gpyx.VecchiaKernel(kernel, 39), mean=mean), gpyx.ProfiledMarginalLogLikelihood)
    columns = torch.block_diag(*gpyx.BasisMean(basis).columns(x[:, :2]).split([25, 15]))
    weighted = torch.linalg.solve(dense_covariance(kernel, x), columns)
    torch.testing.assert_close(mean.beta, torch.linalg.solve(columns.T @ weighted, y @ weighted))


@pytest.mark.parametrize("options", [{}, {"neighbors": "mesh", "variant": "latent"}, {"num_processes": 2}])
def test_one_output_fills_the_gaps_of_another(options):
    x, y, clean = table(sparse=80)
    model = gpyx.MultiOutputGP(x, y, num_neighbors=15, **options)
    assert gpyx.fit(model).converged
    prediction, is_gap = model.predict(x, noise=False), y[:, 1].isnan()
    assert (prediction.mean - clean)[is_gap, 1].square().mean().sqrt() < 0.3 * clean[is_gap, 1].std()
    assert model.output_covariance[0, 1] < 0
    assert (model.noise.sqrt() / torch.tensor([0.05, 0.2])).log().abs().max() < 0.3
    assert prediction.sample(3).shape == (3, 200, 2) and prediction.interval()[0].shape == (200, 2)
    one, latent = model.predict(x[:1], output=1), model.predict(x[:1], output=1, noise=False)
    assert_each_near(one.variance, latent.variance + model.noise[1])


def test_cells_are_given_for_the_columns_of_x():
    x, y, _ = table(40, 20)
    meshed = gpyx.MultiOutputGP(x, y, neighbors="mesh", num_cells=(2, 1))
    # Two cells, of which one is the other's parent, are exact.
    assert_near(log_likelihood(meshed), log_likelihood(gpyx.MultiOutputGP(x, y, num_neighbors=59)))


def test_each_output_is_in_its_own_units():
    x, y, _ = table(120)
    units, results = torch.tensor([1e6, 1e-6]).double(), []
    for factor, shift in (1, 0), (units, 5e6):
        model = gpyx.MultiOutputGP(x + shift, y * factor, basis="linear", num_neighbors=10)
        gpyx.fit(model)
        prediction = model.predict(x[:20] + 0.01 + shift)
        results.append([prediction.mean / factor, prediction.variance / factor**2, model.noise / factor**2])
        results[-1].append(model.beta[:, 1:].T / factor)
    for plain, scaled in zip(*results, strict=True):
        torch.testing.assert_close(scaled, plain, rtol=1e-2, atol=1e-4)


def test_checkpoints_and_data_frames():
    x, y, _ = table(60, 30)
    frame = pd.DataFrame(x.numpy(), columns=["east", "north"])
    model = gpyx.MultiOutputGP(frame, pd.DataFrame(y.numpy()), basis="linear", num_neighbors=8)
    gpyx.fit(model)
    expected, file = model.predict(x[:5]).mean, io.BytesIO()
    torch.save(model.state_dict(), file)
    fresh = gpyx.MultiOutputGP(x, y, basis="linear", num_neighbors=8)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in fresh, deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_near(other.predict(x[:5]).mean, expected)
    assert_near(model.predict(frame[["north", "east"]][:5]).mean, expected)
    assert model.predict(x[:0]).variance.shape == (0, 2)
    assert_near(model.float().predict(x[:5]).mean.double(), expected, 1e-3)


def test_bad_tables_are_refused():
    x, y, _ = table(30, 10)
    for bad, message in (y[:, 0], "a column for each"), (y[1:], "30 rows"), (y * torch.nan, "no observation"):
        with pytest.raises(ValueError, match=message):
            gpyx.MultiOutputGP(x, bad)
    with pytest.raises(ValueError, match="num_outputs=2"):
        gpyx.MultiOutputGP(x, y, gpyx.CoregionalizationKernel(RBFKernel(), 3))
    with pytest.raises(ValueError, match="column of y"):
        gpyx.MultiOutputGP(x, y).predict(x, output=2)

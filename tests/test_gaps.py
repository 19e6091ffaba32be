"""Intervals of the low-rank models in a hole in the data, and beside it."""

from functools import partial

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import gpyx
from gpyx.fic.held_out import held_out_score
from gpyx.linalg.jackknife import gap_errors
from gpyx.rvm.novelty import Novelty
from tests.draws import draw
from tests.support import assert_near, wave

KINDS = [gpyx.RVM, partial(gpyx.FICGP, num_inducing=100, active_set="kmeans")]


def around_a_hole(kind, x, y):
    """The fitted model, and the masks of the held-out rows in the hole and outside it."""
    in_hole = (x - 0.5).norm(dim=-1) < 0.25
    is_seen = ~in_hole & (torch.arange(len(x)) < 0.7 * len(x))
    gpyx.fit(model := kind(x[is_seen], y[is_seen]))
    return model, in_hole, ~(in_hole | is_seen)


@pytest.mark.parametrize("kind", KINDS)
def test_intervals_cover_in_a_hole_and_beside_it(kind):
    coverages = []
    for nu in 0.5, 1.5, 2.5:
        x = torch.rand(1430, 2).double()
        y = draw(MaternKernel(nu), 3 * x) + 0.1 * torch.randn(1430)
        model, *masks = around_a_hole(kind, x, y)
        coverages.append([gpyx.scores(model.predict(x[rows]), y[rows])["coverage"] for rows in masks])
    in_hole, beside = torch.tensor(coverages).mean(0)
    assert in_hole >= 0.85 and 0.92 <= beside <= 0.98


@pytest.mark.parametrize("kind", KINDS)
def test_noise_free_targets_get_narrow_intervals(kind):
    x, y = wave(400, noise=0)
    model, in_hole, beside = around_a_hole(kind, x, y)
    deviations = model.predict(x).variance.sqrt()
    assert deviations[in_hole].mean() < 0.02 and deviations[beside].mean() < 0.003


def test_one_row_in_a_hole_does_not_hide_it_from_the_rvm():
    x = torch.rand(1500, 2).double()
    x = torch.cat([x[(x - 0.5).norm(dim=-1) > 0.3], x.new_tensor([[0.6, 0.6]])])
    kernel, gap = RBFKernel().double().initialize(lengthscale=0.04), x.new_tensor([[0.5, 0.26]])
    with_row, without = (Novelty(kernel, rows, x.new_full((1,), 10.0), 200)(gap) for rows in (x, x[:-1]))
    assert with_row > 0.5 and (with_row - without).abs() < 0.05


def ridge_fit(features, y):
    precision = features.T @ features + torch.eye(features.shape[1])
    return torch.linalg.solve(precision, features.T @ y), torch.linalg.cholesky(precision.inverse())


def gaps_of(x, features, y):
    mean, root = ridge_fit(features, y)
    parts = features @ root, y - features @ mean, torch.ones_like(y)
    return gap_errors(x, features.shape[1], lambda rows: [part[rows] for part in parts]), mean, root


def test_the_shifts_are_those_of_refitting_without_each_block():
    x = torch.linspace(0, 1, 400).double().unsqueeze(-1)
    features, y = (-20 * (x - torch.linspace(0, 1, 6)).square()).exp(), 30 * (40 * x[:, 0]).sin()
    gaps, mean, root = gaps_of(x, features, y)
    kept = (torch.arange(400) // 100 != torch.arange(4).unsqueeze(-1)).unbind()
    expected = torch.stack([mean - ridge_fit(features[rows], y[rows])[0] for rows in kept], -1)
    actual = root @ gaps.shifts
    assert 0.95 < (share := actual.norm() / expected.norm()) < 1
    assert_near(actual, share * expected, 1e-5)


def test_data_from_the_model_itself_seldom_widen_its_intervals():
    x = torch.rand(600, 2).double()
    features = (-20 * torch.cdist(x, x[:40]).square()).exp()
    draws = (features @ torch.randn(40).double() + torch.randn(600) for _ in range(100))
    assert sum(gaps_of(x, features, y)[0] is not None for y in draws) <= 5


@pytest.fixture(scope="module")
def detail():
    """A field with far more detail than 40 points can follow, and many rows for each."""
    torch.manual_seed(0)
    x, frequencies = torch.rand(12_000, 2).double(), 8 * torch.randn(2, 200) / torch.randn(200)
    y = (x @ frequencies.double() + 7 * torch.rand(200)).cos().sum(1) / 10
    in_hole = ((x[:, None] - torch.rand(8, 2)).norm(dim=-1) < 0.12).any(1)
    return x, y, in_hole


@pytest.mark.parametrize(
    "kind", [partial(gpyx.RVM, max_vectors=40), partial(gpyx.FICGP, num_inducing=40, active_set="kmeans")]
)
def test_unresolved_detail_widens_intervals_in_holes_and_hardly_elsewhere(kind, detail, tmp_path):
    x, y, in_hole = detail
    gpyx.fit(model := kind(x[~in_hole], y[~in_hole]))
    prediction, own = model.predict(x), model.likelihood(model(x))
    ratios = prediction.variance / own.variance
    assert ratios[in_hole].mean() > 1.1 and ratios[~in_hole].median() < 1.01
    assert_near(prediction.mean, own.mean)
    assert_near(model.predict(x[:50]).covariance.to_dense().diagonal(), prediction.variance[:50])
    gpyx.save(model, tmp_path / "model", data=False)
    assert_near(gpyx.load(tmp_path / "model").predict(x).variance, prediction.variance)


@pytest.mark.parametrize(("variance", "step"), [("textbook", 10), ("calibrated", 1)])
def test_fic_adds_nothing_if_told_not_to_or_if_it_is_the_exact_gp(variance, step, detail):
    x, y, _ = detail
    kernel = MaternKernel(0.5).double().initialize(lengthscale=30.0)
    model = gpyx.FICGP(x[:300], y[:300], kernel, basis="none", active_set=x[:300:step], variance=variance)
    assert_near(model.predict(x, noise=False).variance, model(x).variance)


def test_the_held_out_score_is_that_of_fic_without_each_block_and_its_points():
    x, noise = torch.linspace(0, 1, 200).double().unsqueeze(-1), torch.full((200,), 0.1).double()
    y, kernel = (9 * x[:, 0]).sin(), MaternKernel(1.5).double().initialize(lengthscale=0.3)
    blocks, is_point, expected = torch.arange(200) // 50, torch.arange(200) % 20 == 7, 0.0
    with torch.no_grad():
        full = gpyx.FICKernel(kernel, x[is_point])
        for is_out in blocks == torch.arange(4).unsqueeze(-1):
            features, left = gpyx.FICKernel(kernel, x[is_point & ~is_out]).process().parts(x, training=True)
            # The rows that stay keep their variances.
            spread = (full.unexplained_variance(x) + noise)[~is_out].sqrt()
            mean, root = ridge_fit(features[~is_out] / spread.unsqueeze(-1), y[~is_out] / spread)
            variances = left + noise + (features @ root).square().sum(1)
            expected -= ((y - features @ mean).square() / variances + variances.log())[is_out].sum() / 400
    assert held_out_score(full.process(), x, noise, y) == pytest.approx(float(expected), abs=1e-8)


@pytest.mark.parametrize("loss_in_gaps", [0.0, 100.0])
def test_points_chosen_by_likelihood_must_not_lose_more_in_gaps_than_they_gain(loss_in_gaps, monkeypatch):
    x = torch.rand(1500, 1).double()
    y = (60 * x[:, 0]).sin() * (x[:, 0] < 0.3) + 0.05 * torch.randn(1500)
    model = gpyx.FICGP(x, y, num_inducing=15)
    first = model.inducing_points

    def score(prior, *_):
        return 0.0 if torch.equal(prior.inducing_points, first) else -loss_in_gaps

    monkeypatch.setattr("gpyx.fic.recipe.held_out_score", score)
    gpyx.fit(model)
    assert torch.equal(model.inducing_points, first) == bool(loss_in_gaps)


def test_a_block_that_holds_all_the_precision_gives_a_finite_shift():
    x = torch.linspace(0, 1, 40).double().unsqueeze(-1)
    factor = torch.eye(4).double().repeat_interleave(10, 0) * (1.0001 / 10) ** 0.5
    gaps = gap_errors(x, 4, lambda rows: (factor[rows], x[rows, 0], torch.ones(len(rows)).double()))
    assert gaps.shifts.isfinite().all() and (gaps.shifts.diagonal() > 0).all()

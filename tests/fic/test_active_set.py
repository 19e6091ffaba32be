import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from hypothesis import given, settings
from hypothesis import strategies as st

from gpyx.fic.active_set import GREEDY_RULES, RULES, select_active_set
from tests.fic import dense
from tests.fic.dense import matern
from tests.support import wave


def gain(rule, base, z, x, y, noise):
    """What the rule maximises, up to a constant, by dense algebra."""
    if rule == "sgma":
        return dense.nystrom(base, z, x, x).trace()
    if rule == "entropy":
        noise = noise[(z.unsqueeze(1) == x).all(-1).int().argmax(-1)]
        return (base(z).to_dense() + noise.diag_embed()).logdet() - noise.log().sum()
    return dense.log_likelihood(base, z, x, y, noise, "sr")


@pytest.mark.parametrize("rule", GREEDY_RULES)
@torch.no_grad()
def test_each_greedy_step_takes_the_best_candidate(rule, device):
    (x, y), base, noise = wave(25), matern(), 0.01 + 0.1 * torch.rand(25).double()
    chosen = select_active_set(x.to(device), 5, rule, kernel=base.to(device), y=y, noise=noise).cpu()
    assert len(chosen) == 5
    for step, point in enumerate(chosen):
        free = [row for row in x if not (row == chosen[:step]).all(-1).any()]
        gains = [gain(rule, base.cpu(), torch.cat([chosen[:step], row[None]]), x, y, noise) for row in free]
        assert torch.equal(point, free[torch.stack(gains).argmax()])


@pytest.mark.parametrize("rule", ["sgma", "likelihood"])
def test_the_tolerance_stops_at_the_first_set_that_meets_it(rule):
    (x, y), base = wave(200), RBFKernel().double()
    z = select_active_set(x, 100, rule, kernel=base, y=y, noise=0.01, tolerance=1e-3)
    last, before = (1 - dense.nystrom(base, points, x, x).diagonal().mean() for points in (z, z[:-1]))
    assert last <= 1e-3 < before


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(rule=st.sampled_from(RULES), n=st.integers(1, 40), u=st.integers(0, 45), levels=st.integers(1, 6))
def test_rules_return_distinct_rows_of_a_grid_reproducibly(rule, n, u, levels):
    torch.manual_seed(n)
    x, options = (
        torch.randint(levels, (n, 2)).double(),
        {"kernel": matern(), "y": torch.randn(n), "noise": 0.1},
    )
    z = select_active_set(x, u, rule, **options)
    assert len(z.unique(dim=0) if u else z) == len(z) <= u
    assert (z.unsqueeze(1) == x).all(-1).any(-1).all()
    assert len(z) == min(u, len(x.unique(dim=0)))
    assert torch.equal(z, select_active_set(x, u, rule, **options))


def test_kmeans_covers_better_than_chance_in_any_units():
    x, units = wave(3000)[0], torch.tensor([1e6, 1e-2]).double()
    z = select_active_set(x, 30, "kmeans")
    torch.testing.assert_close(select_active_set(x * units, 30, "kmeans"), z * units)
    ours, random = (
        torch.cdist(x, points).amin(-1).square().mean() for points in (z, select_active_set(x, 30, "random"))
    )
    assert ours < 0.7 * random


def test_given_indices_masks_and_points():
    x = wave(10)[0]
    for method in ([2, 7], np.array([2, 7], dtype=np.uint8), torch.arange(10) % 5 == 2, x[[2, 7]].numpy()):
        assert torch.equal(select_active_set(x, method=method), x[[2, 7]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "must be one of"),
        ({"method": [3, 10]}, "between 0 and 9"),
        ({"method": [True, False]}, "2 entries for 10 rows"),
        ({"method": [[0.0, 1.0, 2.0]]}, r"shape \(u, 2\)"),
        ({"method": "likelihood", "kernel": RBFKernel()}, "needs noise and y"),
        ({"method": "likelihood", "kernel": RBFKernel(), "noise": 0.1, "y": [1, 2]}, "y has 2 values"),
        ({"num_inducing": -1}, "not be negative"),
        ({"kernel": RBFKernel(batch_shape=torch.Size([2]))}, "no batch axes"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        select_active_set(wave(10)[0], **options)


def test_the_surplus_is_dropped_by_least_loss(monkeypatch, device):
    x, y = (part.to(device) for part in wave(40, 5))
    kernel, noise = MaternKernel(1.5).to(x), 0.05
    matrix = kernel(x).to_dense().detach()

    def log_likelihood(rows):
        low_rank = matrix[:, rows] @ torch.linalg.solve(matrix[rows][:, rows], matrix[rows])
        covariance = low_rank + noise * torch.eye(len(x)).to(x)
        return -(y @ torch.linalg.solve(covariance, y) + covariance.logdet())

    def select(count):
        points = select_active_set(x, count, "likelihood", kernel=kernel, y=y, noise=noise)
        return torch.cdist(points, x).argmin(1).tolist()

    actual = select(10)
    monkeypatch.setattr("gpyx.fic.greedy.SURPLUS", 0)
    expected, forward_only = select(16), select(10)
    while len(expected) > 10:
        expected = max(([row for row in expected if row != gone] for gone in expected), key=log_likelihood)
    assert actual == expected and log_likelihood(actual) >= log_likelihood(forward_only)

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpyx
from gpyx.vecchia.backends.torch import search as brute_force
from gpyx.vecchia.graph.points import PointSet, central_rows
from tests.support import load_reference


def grid(side):
    return torch.cartesian_prod(torch.arange(side), torch.arange(side)).double()


@pytest.mark.parametrize("name", ["gpgp_matern15", "gpgp_ard", "spnngp_matern05"])
def test_neighbors_match_the_references(name, backend, device):
    case = load_reference(name)
    x = (case["x"] / case["lengthscale"])[case["order"]].to(device)
    assert torch.equal(gpyx.ordered_neighbors(x, case["neighbors"].shape[1]).cpu(), case["neighbors"])


def test_maximin_matches_gpvecchia(backend, device):
    case = load_reference("gpvecchia_maxmin")
    assert torch.equal(gpyx.maximin_order(case["x"].to(device)).cpu(), case["order"])


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    n=st.integers(1, 150), d=st.integers(1, 6), m=st.integers(0, 12), levels=st.sampled_from([1, 3, 10, 999])
)
def test_searches_follow_their_definitions_through_ties(backend, n, d, m, levels):
    x = torch.randint(levels, (n, d), generator=torch.Generator().manual_seed(n)).double()
    distances = (x[:, None] - x).square().sum(-1)
    order = gpyx.maximin_order(x)
    assert sorted(order.tolist()) == list(range(n))
    for position in range(1, n):
        to_taken = distances[order[:position]].amin(0).index_fill(0, order[:position], -1)
        assert order[position] == to_taken.argmax()
    neighbors = gpyx.ordered_neighbors(x, m)
    for row in range(n):
        expected = distances[row, :row].argsort(stable=True)[:m].tolist()
        assert neighbors[row].tolist() == expected + [-1] * (m - len(expected))


def test_a_grid_gives_one_plan_in_any_units_and_on_any_number_of_threads():
    x, threads = grid(70), torch.get_num_threads()
    order = gpyx.maximin_order(x)
    neighbors = gpyx.ordered_neighbors(x[order], 30)
    try:
        torch.set_num_threads(3)
        assert torch.equal(gpyx.maximin_order(x * 0.1 + 3), order)
        assert torch.equal(gpyx.ordered_neighbors(x[order] * 0.1 + 3, 30), neighbors)
    finally:
        torch.set_num_threads(threads)


def cloud(kind, n, d):
    x = torch.randn(n, d, dtype=torch.float64)
    if kind == "surface":
        return (x[:, :2] @ torch.randn(2, d, dtype=torch.float64)).tanh() + 1e4
    if kind == "tight clusters":
        return x[torch.randint(5, (n,))] + 1e-6 * torch.randn_like(x)
    if kind == "outliers":
        return x * torch.where(torch.arange(n) % 150 == 1, 1e4, 1.0).unsqueeze(-1)
    if kind == "repeated":
        return x[torch.randint(n // 20, (n,))]
    return (x > 0).double() if kind == "corners" else x


@pytest.mark.parametrize("d", [4, 9, 64])
@pytest.mark.parametrize("kind", ["normal", "surface", "tight clusters", "outliers", "repeated", "corners"])
def test_large_searches_in_many_dimensions_equal_brute_force(kind, d, device):
    x, queries = cloud(kind, 2000, d).to(device).split([1300, 700])
    points, positions = PointSet(x), torch.arange(len(x), device=device)
    order = brute_force.maximin(x, central_rows(x))
    assert torch.equal(points.maximin(), order)
    expected = brute_force.nearest(x[order], x[order], positions, 12)
    assert torch.equal(points.nearest_earlier(order, 12), expected)
    expected = brute_force.nearest(x, queries, positions.new_full((len(queries),), len(x)), 40)
    assert torch.equal(points.nearest(queries, 40), expected)


def test_a_scan_gives_one_result_on_any_number_of_threads():
    x, threads = cloud("corners", 5000, 12), torch.get_num_threads()
    order, neighbors = gpyx.maximin_order(x), gpyx.ordered_neighbors(x, 30)
    try:
        torch.set_num_threads(3)
        assert torch.equal(gpyx.maximin_order(x * 0.1 + 3), order)
        assert torch.equal(gpyx.ordered_neighbors(x * 0.1 + 3, 30), neighbors)
    finally:
        torch.set_num_threads(threads)


def test_bad_points_are_refused():
    x = grid(4)
    x[5, 1] = torch.nan
    with pytest.raises(ValueError, match="Row 5"):
        gpyx.maximin_order(x)
    with pytest.raises(ValueError, match="fewer neighbours"):
        gpyx.ordered_neighbors(torch.rand(100_000, 2), 100_000)


LINES = {
    "random": lambda n: torch.randn(n, dtype=torch.float64),
    "regular": lambda n: torch.arange(n, dtype=torch.float64) * 0.1,
    "shuffled": lambda n: torch.randperm(n).double(),
    "geometric": lambda n: 1.02 ** torch.arange(n, dtype=torch.float64),
    "tight clusters": lambda n: torch.arange(n) % 3 + 1e-13 * torch.randperm(n).double(),
}


@pytest.mark.parametrize("n", [1021, 1022, 1023])
@pytest.mark.parametrize("kind", LINES)
def test_searches_on_a_line_equal_brute_force(kind, n):
    x, positions = LINES[kind](n).unsqueeze(-1), torch.arange(n)
    points, order = PointSet(x), brute_force.maximin(x, central_rows(x))
    assert points.line is not None and torch.equal(points.maximin(), order)
    queries = torch.cat([(x[:-1] + x[1:]) / 2, x[:1] - 1e3])
    for each in order, positions, positions.flip(0):
        assert torch.equal(
            points.nearest_earlier(each, 9), brute_force.nearest(x[each], x[each], positions, 9)
        )
        limits = torch.randint(n + 1, (n,))
        expected = brute_force.nearest(x[each], queries, limits, 5)
        assert torch.equal(points.nearest_ranks(each.argsort(), queries, limits, 5), expected)

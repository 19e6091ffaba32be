import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpyx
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
    n=st.integers(1, 150), d=st.integers(1, 5), m=st.integers(0, 12), levels=st.sampled_from([1, 3, 10, 999])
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


def test_bad_points_are_refused():
    x = grid(4)
    x[5, 1] = torch.nan
    with pytest.raises(ValueError, match="Row 5"):
        gpyx.maximin_order(x)
    with pytest.raises(ValueError, match="fewer neighbours"):
        gpyx.ordered_neighbors(torch.rand(100_000, 2), 100_000)

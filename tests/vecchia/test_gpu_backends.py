"""What can be shown of the GPU's back ends without a card, beyond the tests that all back ends share."""

import os
from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch

from gpyx.kernels.profiles import MATERN_12, SLOPES
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.interface import Blocks, Cotangents, Terms
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.backends.torch import blocks as torch_blocks
from gpyx.vecchia.backends.torch import product_search
from gpyx.vecchia.factor import conditionals, sparse
from gpyx.vecchia.factor.covariance import MemberKernel
from gpyx.vecchia.graph.points import PointSet
from tests.isolated import outcomes_of
from tests.simulated_gpu import GPU, interpreted_triton, simulated_gpu
from tests.support import assert_near, wave
from tests.vecchia.oracles import gradients, matern
from tests.vecchia.test_blocks import rows_and_pattern
from tests.vecchia.test_search import cloud, grid
from tests.vecchia.triton_checks import CHECKS

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


@pytest.fixture
def triton_device(monkeypatch):
    """A card if there is one, and otherwise the host, under the interpreter."""
    if torch.cuda.is_available():
        return GPU
    interpreted_triton(monkeypatch, tile_entries=None)
    return torch.device("cpu")


@pytest.fixture(scope="module")
def compilations(tmp_path_factory):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return outcomes_of("tests.vecchia.triton_checks", tmp_path_factory.mktemp("triton"), 1, environment)[0]


@pytest.mark.parametrize("name", CHECKS)
def test_triton_kernels_compile_in_float64_without_spills(name, compilations):
    assert compilations[name] is None, compilations[name]


def weights_and_cotangents(name, device, table, coordinates, diagonal, jitter, profile):
    algebra, floats = choice.load(name).terms, (diagonal, jitter, coordinates)
    diagonal, jitter, coordinates = (part.to(device) for part in floats)
    blocks = Blocks(Pattern.from_padded(table.to(device)), diagonal, jitter)
    terms = Terms([profile], [2], diagonal.new_full((1,), 1.3), coordinates)
    weights = algebra.factor(blocks, terms)
    by_weights = torch.arange(weights.numel()).view_as(weights).to(weights).sin()
    return weights, *algebra.adjoint(blocks, terms, Cotangents(weights, by_weights, weights[:0]))


@pytest.mark.parametrize(
    ("profile", "m"), [*((profile, 30) for profile in range(len(SLOPES))), (MATERN_12, 63)]
)
def test_triton_matches_the_cpu_at_full_width(profile, m, triton_device):
    x = 5 * wave(90)[0]
    table = rows_and_pattern(x, m)[0][[12, 89]]
    arguments = table, x, 0.01 + torch.rand(90).double(), x.new_zeros(2), profile
    actual = weights_and_cotangents("triton", triton_device, *arguments)
    for pair in zip(actual, weights_and_cotangents("numba", "cpu", *arguments), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("profile", range(len(SLOPES)))
def test_triton_fails_singular_blocks_and_mends_them_as_the_cpu_does(profile, triton_device):
    x = 5 * wave(8)[0]
    x[5] = x[2]
    table = torch.tensor([[5, 2, 1, 0], [7, 5, 3, 2], [6, 4, 1, -1]])
    for jitter in 0.0, 1e-4:
        arguments = table, x, x.new_zeros(8), x.new_tensor([jitter, jitter, 0]), profile
        actual = weights_and_cotangents("triton", triton_device, *arguments)
        expected = weights_and_cotangents("numba", "cpu", *arguments)
        assert (actual[0][:, 0] > 0).tolist() == (expected[0][:, 0] > 0).tolist() == [jitter > 0] * 2 + [True]
        for pair in zip(actual, expected, strict=True) if jitter else [(actual[0][2], expected[0][2])]:
            assert_near(*pair)


@pytest.mark.parametrize(
    "function", [sparse.multiply, sparse.multiply_transposed, sparse.solve, sparse.solve_transposed]
)
def test_triton_takes_more_entries_and_columns_than_fit_a_tile(function, triton_device, monkeypatch):
    # Three rows refer to the first 35, which refer to none.
    table = torch.cat([torch.arange(38)[:, None], torch.arange(35).expand(38, -1)], -1)
    table[:35, 1:] = -1
    weights, columns = 1 + torch.rand(38, 36).double(), torch.randn(38, 35).double()

    def results(device):
        inputs = [part.to(device).requires_grad_() for part in (weights, columns)]
        result = function(Pattern.from_padded(table.to(device)), *inputs)
        return result, *torch.autograd.grad(result.sin().sum(), inputs)

    expected = results("cpu")
    monkeypatch.setattr(choice, "MAX_UNCOMPILED_ROWS", 0)
    for pair in zip(results(triton_device), expected, strict=True):
        assert_near(*pair)


def test_rows_of_one_triton_launch_do_not_refer_to_each_other(triton_device):
    """The interpreter runs programs in turn, and so could hide a race."""
    from gpyx.vecchia.backends.levels import levels

    table, pattern = rows_and_pattern(wave(500)[0], 8)
    sequence, bounds = levels(pattern)
    assert sorted(sequence.tolist()) == list(range(500)) and bounds[-1] == 500 and len(bounds) < 100
    for start, stop in pairwise(bounds):
        assert not torch.isin(table[sequence[start:stop], 1:], sequence[start:]).any()


def test_triton_leaves_long_chains_wide_blocks_and_deterministic_runs_to_others(triton_device):
    def chain(n, width):
        return Pattern.from_padded((torch.arange(n)[:, None] - torch.arange(width)).to(triton_device))

    assert [choice.for_solves(chain(n, 2)).name for n in (1000, 5000)] == ["triton", "numba"]
    assert [choice.for_blocks(chain(1000, width)).name for width in (64, 65)] == ["triton", "torch"]
    try:
        torch.use_deterministic_algorithms(True)
        assert choice.for_blocks(chain(1000, 31)).name != "triton"
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_gpu_without_triton_needs_no_table_for_stationary_kernels(grouped, monkeypatch):
    kernel, x = matern(0.5, active_dims=[1]) + matern(2.5), wave(43)[0]
    features, cotangent = 0.05 * torch.randn(43, 3).double(), torch.randn(43, 10 if grouped else 7).double()

    def results(device):
        inputs = [part.to(device).requires_grad_() for part in (x, x.new_ones(43), features)]
        member, pattern = MemberKernel(kernel.to(device), (), ()), rows_and_pattern(x, 6, grouped)[1]
        weights = conditionals.conditional_weights(member, *inputs[:2], pattern.on(device), inputs[2])
        return weights, gradients(weights * cotangent.to(device), kernel, *inputs)

    expected = results(x.device)
    monkeypatch.setattr(conditionals, "MAX_TABLE_ENTRIES", 0)
    monkeypatch.setitem(torch_blocks.ENTRIES_AT_ONCE, "cuda", 1000)
    with simulated_gpu():
        for pair in zip(results(GPU), expected, strict=True):
            assert_near(*pair)


@pytest.mark.parametrize("kind", ["normal", "surface", "tight clusters", "outliers", "repeated", "corners"])
def test_searches_by_products_equal_brute_force(kind, device, monkeypatch):
    monkeypatch.setattr(product_search, "ROWS_PER_ROUND", 40)
    monkeypatch.setattr(product_search, "MAX_ENTRIES", 2**15)
    x, queries = cloud(kind, 400, 7).split([300, 100])
    expected, actual = PointSet(x), PointSet(x.to(device))
    actual._search = product_search.ProductSearch(actual.points)
    order = expected.maximin()
    assert torch.equal(actual.maximin().cpu(), order)
    assert torch.equal(
        actual.nearest_earlier(order.to(device), 12).cpu(), expected.nearest_earlier(order, 12)
    )
    for count in 20, 310:
        assert torch.equal(actual.nearest(queries.to(device), count).cpu(), expected.nearest(queries, count))


def test_ordering_a_grid_by_products_takes_few_rounds(monkeypatch):
    monkeypatch.setattr(product_search, "ROWS_PER_ROUND", 128)
    x = torch.nn.functional.pad(grid(36) * 0.1, (0, 2))
    with simulated_gpu() as events:
        order = PointSet(x.to(GPU)).maximin().cpu()
    assert torch.equal(order, PointSet(x[:, :2]).maximin())
    assert len(events) < len(x) / 4

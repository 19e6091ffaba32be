"""Grouped, multi-resolution and meshed conditioning sets."""

import pickle
from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpyx
from gpyx.fic.kernel import FICKernel
from gpyx.vecchia.backends import choice as backends
from gpyx.vecchia.graph.points import PointSet
from gpyx.vecchia.graph.rules import Graph, GraphRule
from tests.support import StockGP, assert_covariance_near, assert_near, load_reference, log_likelihood, wave
from tests.vecchia.oracles import (
    gradients,
    graph_of,
    log_density,
    matern,
    plain,
    reference_kernel,
    vecchia_covariance,
)

RULES = ["grouped", "mra", "mesh"]
VARIANTS = ["response", "latent", "sgv"]
quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def build(x, m, rule, ordering="maximin", **options):
    rule, points = GraphRule(m, ordering, rule, **options), PointSet(x)
    return rule.build(points, rule.order(points))


def rows_of(graph):
    """Each position, followed by those that it is conditioned on."""
    return [[i, *(j for j in row if j >= 0)] for i, row in enumerate(graph.neighbors.tolist())]


def assert_valid(graph):
    rows = rows_of(graph)
    assert sorted(graph.order.tolist()) == list(range(len(rows)))
    assert all(row == sorted(set(row), reverse=True) for row in rows)
    assert ((graph.neighbors[:, :-1] >= 0) | (graph.neighbors[:, 1:] < 0)).all()
    if graph.groups is not None:
        groups = [[i for i in group if i >= 0] for group in graph.groups.tolist()]
        assert sorted(i for group in groups for i in group) == list(range(len(rows)))
        assert all(rows[group[0]][-len(rows[i]) :] == rows[i] for group in groups for i in group)


def assert_nested(graph):
    rows = rows_of(graph)
    assert all(rows[row[1]] == row[1:] for row in rows if len(row) > 1)


def awkward_points(n, d, layout):
    x = wave(n, d, seed=n)[0]
    return {
        "uniform": x,
        "clustered": x**12,
        "ties": (3 * x).floor(),
        "coincident": 0 * x + 0.1,
        "constant column": x * (torch.arange(d) > 0),
        "diagonal": x[:, :1].repeat(1, d),
    }[layout]


@pytest.mark.parametrize("rule", RULES)
@quick
@given(
    n=st.integers(1, 300),
    d=st.sampled_from([1, 2, 3, 7]),
    m=st.integers(0, 25),
    layout=st.sampled_from(["uniform", "clustered", "ties", "coincident", "constant column", "diagonal"]),
    ordering=st.sampled_from(["maximin", "random", "coordinate"]),
)
def test_graphs_are_valid_bounded_and_reproducible(rule, n, d, m, layout, ordering):
    x = awkward_points(n, d, layout)
    graph = build(x, m, rule, ordering)
    assert_valid(graph)
    assert graph.neighbors.shape[1] <= (2 * m + 1 if rule == "grouped" else m)
    assert rows_of(graph) == rows_of(build(x, m, rule, ordering))
    if rule == "mra":
        assert_nested(graph)
    if rule == "grouped":
        nearest = rows_of(build(x, m, "nearest", ordering))
        assert all(set(few) <= set(many) for few, many in zip(nearest, rows_of(graph), strict=True))


@quick
@given(
    n=st.integers(1, 200),
    m=st.integers(0, 12),
    num_levels=st.none() | st.integers(1, 12),
    num_splits=st.sampled_from([None, 2, 3, 4, 6, 10**9]),
    num_knots=st.sampled_from([None, 1, 2, 7, 10**9]),
)
def test_any_multiresolution_shape_is_nested(n, m, **options):
    graph = build(wave(n)[0], m, "mra", "none", **options)
    assert_valid(graph)
    assert_nested(graph)
    assert options["num_knots"] or graph.neighbors.shape[1] <= m


@quick
@given(
    n=st.integers(1, 200), num_cells=st.integers(1, 9) | st.tuples(*[st.sampled_from([1, 2, 5, 10**9])] * 3)
)
def test_any_mesh_is_valid(n, num_cells):
    assert_valid(build(wave(n, 3)[0], 3, "mesh", "none", num_cells=num_cells))


def test_regions_of_a_line_see_the_knots_of_their_enclosing_intervals():
    graph = build(
        torch.arange(7.0).double()[:, None], 2, "mra", torch.tensor([3, 1, 5, 0, 2, 4, 6]), num_splits=2
    )
    found = {row[0]: row[1:] for row in (graph.order[row].tolist() for row in rows_of(graph))}
    assert found == {3: [], 1: [3], 5: [3], 0: [1, 3], 2: [1, 3], 4: [5, 3], 6: [5, 3]}


@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("num_cells", [(3, 4), (3, 2, 4), (1, 3, 2)])
def test_cells_of_a_grid_are_conditioned_on_the_previous_cell_along_each_axis(num_cells, side):
    x = torch.cartesian_prod(*(torch.arange(side * count) for count in num_cells)).double()
    graph = build(x, 3, "mesh", num_cells=num_cells)
    cells = x[graph.order] // side
    steps = cells[:, None] - cells
    expected = (steps >= 0).all(-1) & (steps.sum(-1) <= 1)
    assert [row.nonzero()[:, 0].flip(0).tolist() for row in expected.tril()] == rows_of(graph)


def test_a_mesh_cuts_the_columns_that_matter():
    x = wave(400, 6)[0] * torch.tensor([1e-3, 1, 1e-3, 0, 0.9, 1e-3])
    many, few = (build(points, 14, "mesh", "none") for points in (x, x[:, [1, 4]]))
    assert torch.equal(many.order, few.order) and torch.equal(many.neighbors, few.neighbors)


@pytest.mark.parametrize("rule", RULES)
def test_the_graph_of_a_grid_does_not_depend_on_its_units(rule):
    x = torch.cartesian_prod(*[torch.arange(17.0).double()] * 2)
    first, second = (build(points, 11, rule) for points in (x, x * 0.0137 + 0.3))
    assert torch.equal(first.order, second.order) and torch.equal(first.neighbors, second.neighbors)


def test_stored_groups_give_the_likelihood_of_gpgp(backend, monkeypatch):
    case = load_reference("gpgp_matern15")
    graph = Graph.from_blocks(case["order"], case["group"].numpy(), case["group_points"].numpy())
    assert_valid(graph)
    monkeypatch.setattr(GraphRule, "build", lambda rule, points, order: graph)
    kernel, mean = plain(reference_kernel(case)), gpyx.BasisMean(lambda x: case["design"])
    model = StockGP(case["x"], case["y"], kernel, mean=mean, noise=float(case["noise"]))
    value = log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood)
    assert_near(value, case["grouped_loglik_profile"], 1e-8)
    assert_near(mean.beta, case["grouped_beta"], 1e-8)
    assert_covariance_near(mean.beta_covariance, case["grouped_beta_cov"], 1e-8)
    scaled = kernel.base_kernel
    raws = (scaled.raw_outputscale, scaled.base_kernel.raw_lengthscale, model.likelihood.raw_noise)
    slopes = [by / raw.sigmoid() for by, raw in zip(torch.autograd.grad(value, raws), raws, strict=True)]
    assert_near(torch.cat([slope.flatten() for slope in slopes]), case["grouped_grad"], 1e-8)


def test_grouping_shares_blocks_and_comes_closer_to_the_exact_gp():
    x = wave(500)[0]
    covariance = matern()(x).to_dense().detach() + 0.01 * torch.eye(500)
    grouped, nearest = (build(x, 10, rule) for rule in ("grouped", "nearest"))
    # In the response variant, this is twice the KL divergence.
    errors = [
        vecchia_covariance(covariance, graph.order, graph.neighbors).logdet() - covariance.logdet()
        for graph in (grouped, nearest)
    ]
    assert errors[0] < 0.7 * errors[1] and len(grouped.groups) < 500 / 3
    assert build(x, 10, "grouped", max_block_size=14).neighbors.shape[1] == 13


def dense_covariance(kernel, noise, x, order, neighbors, variant):
    """The covariance of y under the general Vecchia approximation, by its recursion over (f, y)."""
    n, latent_sets = len(x), []
    pairs = torch.cartesian_prod(order, order)
    prior = kernel(x[pairs[:, 0]], x[pairs[:, 1]], diag=True).view(n, n)
    eye = torch.eye(2 * n).to(x)
    joint = prior.repeat(2, 2) + noise * eye * (torch.arange(2 * n).to(x) >= n)
    roots = {}
    for i, row in enumerate(neighbors.tolist()):
        row = [j for j in row if j >= 0]
        latent = set(row) if variant == "latent" else set()
        if variant == "sgv":
            latent = max((({j} | latent_sets[j]) & set(row) for j in row), key=len, default=set())
        latent_sets.append(latent)
        given = [j if j in latent else n + j for j in row]
        slopes = torch.linalg.solve(joint[given][:, given], joint[given, i])
        spread = (joint[i, i] - slopes @ joint[given, i]).sqrt()
        roots[i] = spread * eye[i] + (slopes @ torch.stack([roots[j] for j in given]) if given else 0)
        roots[n + i] = roots[i] + noise.sqrt() * eye[n + i]
    root = torch.stack([roots[n + i] for i in order.argsort().tolist()])
    return root @ root.T


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rule", RULES)
def test_likelihood_and_gradients_match_dense_algebra_on_the_graph(rule, variant, backend, device):
    x, y = (part.to(device) for part in wave(90))
    base = matern(1.5, [0.2, 0.3])
    model = StockGP(x, y, plain(base, 8, neighbors=rule, variant=variant))
    graph = build(x / base.base_kernel.lengthscale.detach(), 8, rule)
    assert all(part.device == x.device for part in graph)
    covariance = dense_covariance(base, model.likelihood.noise, x, graph.order, graph.neighbors, variant)
    actual, expected = log_likelihood(model), log_density(covariance, y)
    assert_near(actual, expected, 1e-8)
    assert_near(gradients(actual, model), gradients(expected, model), 1e-7)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("n", "m"), [(1, 0), (1, 1), (2, 1), (25, 24), (25, 40)])
def test_enough_neighbors_give_the_exact_gp(rule, variant, n, m):
    x, y = wave(n)
    model = StockGP(x, y, plain(matern(), m, neighbors=rule, variant=variant))
    assert_near(log_likelihood(model), log_likelihood(StockGP(x, y, matern())), 1e-8)


def test_one_level_with_latent_knots_is_fic(backend):
    x, y = wave(120)
    kernel = plain(matern(), 12, neighbors="mra", num_levels=1, variant="latent")
    knots = x[gpyx.maximin_order(x)[:12]]
    model, fic = StockGP(x, y, kernel), StockGP(x, y, FICKernel(matern(), knots))
    actual, expected = log_likelihood(model), log_likelihood(fic)
    assert_near(actual, expected, 1e-8)
    assert_near(gradients(actual, model), gradients(expected, fic), 1e-7)


def test_cells_by_column_ignore_the_lengthscales_and_survive_pickling():
    x, y = wave(100)
    kernel = plain(matern(1.5, [0.01, 1]), neighbors="mesh", num_cells=np.array([2, 5]))
    order, neighbors = graph_of(pickle.loads(pickle.dumps(StockGP(x, y, kernel))))
    expected = build(x, 30, "mesh", num_cells=(2, 5))
    assert torch.equal(order, expected.order) and torch.equal(neighbors, expected.neighbors.long())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"neighbors": "mra", "levels": 2}, TypeError, "Unknown option 'levels'"),
        ({"num_cells": 2}, ValueError, "num_cells needs neighbors='mesh'"),
        ({"neighbors": "mra", "num_splits": 1}, ValueError, "num_splits must be at least 2"),
        ({"neighbors": "mra", "num_knots": 2.5}, TypeError, "num_knots must be an integer"),
        ({"neighbors": "mesh", "num_cells": [3, 0]}, ValueError, "num_cells must be at least 1"),
        ({"neighbors": "mesh", "num_cells": [3, 3, 3]}, ValueError, "3 entries, but the kernel reads 2"),
        ({"neighbors": "mesh", "num_cells": 1}, ValueError, "Use more cells"),
        ({"neighbors": "mra", "num_knots": 10**5}, ValueError, "Use fewer levels or knots"),
        ({"neighbors": "grouped", "max_block_size": 10**5}, ValueError, "smaller blocks"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        log_likelihood(StockGP(*wave(20_000), plain(matern(), ordering="none", **options)))


@pytest.mark.parametrize("rule", RULES)
def test_small_problems_need_no_compiler(rule, monkeypatch):
    requested = set()
    monkeypatch.setattr(backends, "import_module", lambda name: requested.add(name) or import_module(name))
    log_likelihood(StockGP(*wave(800), plain(matern(), neighbors=rule))).backward()
    assert requested == {"gpyx.vecchia.backends.torch"}


@pytest.mark.parametrize("rule", RULES)
def test_a_fit_in_single_precision_finds_the_noise_and_the_function(rule):
    x, y = wave(1000, dtype=torch.float32)
    model = gpyx.VecchiaGP(x, y, neighbors=rule)
    assert gpyx.fit(model).converged
    new_x, truth = wave(100, noise=0, seed=1, dtype=torch.float32)
    with torch.no_grad():
        latent = model.eval()(new_x)
        noise = (model.likelihood(latent).variance - latent.variance).mean()
    assert (latent.mean - truth).square().mean().sqrt() < 0.04 and 0.008 < noise < 0.012

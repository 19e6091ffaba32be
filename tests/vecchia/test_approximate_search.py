"""The search in linear time, at a small budget."""

import pytest
import torch
from gpytorch.kernels import MaternKernel

import gpyx
from gpyx.vecchia.graph import approximate
from gpyx.vecchia.graph.approximate import ApproximatePointSet, in_linear_time
from gpyx.vecchia.graph.points import PointSet


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(approximate, "EXACTLY_ORDERED", 200)
    monkeypatch.setattr(approximate, "ROWS_PER_QUERY", 512)


def graph_of(points):
    order = points.maximin()
    return order, points.nearest_earlier(order, 10).long()


def test_it_finds_distinct_earlier_rows_that_are_nearly_the_nearest():
    x = torch.rand(3000, 24).double()
    x[-50:] = x[:50]
    (order, found), exact = graph_of(ApproximatePointSet(x)), PointSet(x)
    assert torch.equal(order.sort().values, torch.arange(3000))
    assert torch.equal(order[:200], exact.maximin()[:200])
    assert ((found[10:] >= 0) & (found[10:] < torch.arange(10, 3000).unsqueeze(-1))).all()
    assert (found[10:].sort().values.diff() > 0).all()
    own, best = (
        (x[order][table[10:]] - x[order][10:, None]).norm(dim=-1).mean()
        for table in (found, exact.nearest_earlier(order, 10))
    )
    assert best < own < 1.08 * best


def test_the_order_of_the_rows_does_not_matter():
    x, moves = torch.rand(3000, 24).double(), torch.randperm(3000)
    (order, found), (other_order, other) = (graph_of(ApproximatePointSet(rows)) for rows in (x, x[moves]))
    assert torch.equal(order, moves[other_order]) and torch.equal(found, other)


def test_only_many_rows_that_fill_many_dimensions_get_it():
    x = torch.rand(3000, 24).double()
    sets = [x, x[:1000], x[:, :10], x[:, :10] @ x[:10], x / torch.arange(1, 25)]
    assert [type(in_linear_time(PointSet(rows))) for rows in sets] == [ApproximatePointSet] + 4 * [PointSet]


def test_the_estimated_error_includes_what_it_loses(monkeypatch):
    x, errors = torch.rand(3000, 24).double(), []
    for budget in 64, 3000:
        monkeypatch.setattr(approximate, "ROWS_PER_QUERY", budget)
        monkeypatch.setattr("gpyx.vecchia.scheme.auto.MAX_SELECTION_ROWS", 0)
        model = gpyx.VecchiaGP(x, x.sum(1), MaternKernel(0.5).initialize(lengthscale=1.0), rank=0)
        errors.append(gpyx.approximation_error(model.train()))
    assert errors[0] > 1.1 * errors[1] > 0

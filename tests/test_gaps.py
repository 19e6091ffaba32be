"""Intervals of the low-rank models in a hole in the data, and beside it."""

from functools import partial

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import gpyx
from gpyx.rvm.novelty import Novelty
from tests.draws import draw
from tests.support import wave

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

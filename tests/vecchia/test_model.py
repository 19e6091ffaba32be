import subprocess
import sys

import pytest
import torch

import gpyx
from tests.support import assert_near, wave


def test_a_first_small_fit_loads_no_compiler():
    script = """
import sys, torch, gpyx
x = torch.rand(500, 2)
model = gpyx.VecchiaGP(x, x.sum(-1).sin() + 0.1 * torch.randn(500))
gpyx.fit(model)
model.predict(torch.rand(500, 2)).variance
assert "numba" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_given_indices_are_renumbered_when_rows_are_left_out():
    (x, y), order = wave(30), torch.randperm(30)
    y[order[-1]] = y[order[0]] = torch.nan
    previous = (torch.arange(30)[:, None] - torch.arange(1, 4)).clamp_min(-1)
    with pytest.warns(UserWarning, match="2 of 30"):
        model = gpyx.VecchiaGP(x, y, ordering=order, neighbors=previous)
    clean = gpyx.VecchiaGP(
        x[order[1:-1]], y[order[1:-1]], num_neighbors=3, ordering="none", neighbors="previous"
    )
    assert_near(*(gpyx.fit(each).log_likelihood for each in (model, clean)), 1e-6)

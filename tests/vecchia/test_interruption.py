"""Compiled loops run in short pieces, between which Python answers Ctrl-C."""

import pytest
import torch
from gpytorch.kernels import RQKernel

from gpyx.vecchia.backends.numba import pieces
from tests.support import StockGP, assert_near, log_likelihood, wave
from tests.vecchia.oracles import gradients, matern, plain


@pytest.mark.parametrize(
    ("variant", "base", "d"), [("response", matern, 6), ("response", RQKernel, 2), ("sgv", matern, 2)]
)
def test_tiny_pieces_give_the_result_of_whole_loops(variant, base, d, monkeypatch):
    def results():
        model = StockGP(*wave(1000, d), plain(base(), 6, variant=variant))
        value = log_likelihood(model)
        covariance = model.likelihood(model(*model.train_inputs)).lazy_covariance_matrix.evaluate_kernel()
        return value, gradients(value, model), covariance @ torch.eye(1000, 3).double()

    expected = results()
    monkeypatch.setattr(pieces, "MIN_OPERATIONS_PER_THREAD", 1)
    monkeypatch.setattr(pieces, "MAX_OPERATIONS_PER_PIECE", 1000)
    for pair in zip(results(), expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("run", [pieces.in_turn, pieces.in_threads])
def test_an_interruption_ends_a_long_loop_after_a_piece(run):
    lengths = []

    def loop(start, stop):
        lengths.append(stop - start)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(loop, 10**7, 4000)
    assert (
        len(lengths) <= torch.get_num_threads()
        and 4000 * max(lengths) < 1.01 * pieces.MAX_OPERATIONS_PER_PIECE
    )

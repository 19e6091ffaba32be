"""Joint posteriors are exact distributions, whatever GPyTorch's global flags say."""

import pytest
import torch
from gpytorch import settings

import gpyx
from tests.support import StockGP, assert_near, wave
from tests.vecchia.oracles import log_density, matern

(X, Y), (NEW_X, NEW_Y) = wave(60), wave(30, seed=1)
WRAPPERS = {
    "response": lambda: gpyx.VecchiaKernel(matern(), 5, neighbors="nearest"),
    "latent": lambda: gpyx.VecchiaKernel(matern(), 5, neighbors="nearest", variant="latent"),
    "fic": lambda: gpyx.FICKernel(matern(), X[:8]),
}


class WithTrend(gpyx.PredictionMixin, StockGP):
    pass


@pytest.mark.parametrize("kernel", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("has_trend", [False, True])
def test_flags_change_no_prediction(kernel, has_trend):
    found = []
    for is_fast in True, False:
        model = WithTrend(X, Y, kernel(), mean=gpyx.BasisMean("linear") if has_trend else None).eval()
        # Above this size the stock algorithms are iterative, and two steps are far too few.
        with (
            settings.fast_computations(is_fast, is_fast, is_fast),
            settings.max_cholesky_size(0),
            settings.max_root_decomposition_size(2),
        ):
            noisy = model.likelihood(model(NEW_X))
            covariance, root = noisy.covariance_matrix, noisy.lazy_covariance_matrix.root_decomposition()
            assert_near(root.to_dense(), covariance)
            assert_near(noisy.log_prob(NEW_Y), log_density(covariance, NEW_Y - noisy.mean))
        found.append(torch.column_stack([noisy.mean, covariance]))
    assert_near(*found)

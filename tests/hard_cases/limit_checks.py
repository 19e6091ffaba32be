"""What `test_limits.py` runs in a process whose memory and processor time are capped."""

import resource
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from gpytorch.kernels import RBFKernel

import gpyx
from gpyx.sklearn import FICRegressor, VecchiaRegressor
from tests.isolated import run_checks
from tests.support import StockGP, log_likelihood, wave

SPARE_BYTES, PROCESSOR_SECONDS = 2**30, 240
"""Half of what the largest allowed matrix takes, and enough to end a request that runs away."""

X, Y = wave(120_000)
MILLION = torch.zeros(1_000_000, 2, dtype=torch.float64)


def vecchia(m=5, **options):
    return gpyx.VecchiaKernel(RBFKernel(), m, **options)


KERNELS = {
    "response": vecchia,
    "sgv": partial(vecchia, variant="sgv"),
    "fic": lambda: gpyx.FICKernel(RBFKernel(), X[:5]),
    "rvm": lambda: gpyx.RVMKernel(RBFKernel(), X[:5]),
}


def dense_kernel(build):
    build().double()(MILLION).to_dense()


def dense_marginal(build):
    model = StockGP(X[:20_000], Y[:20_000], build())
    _ = model.likelihood(model(*model.train_inputs)).covariance_matrix


def dense_posterior(build):
    with torch.no_grad():
        _ = StockGP(X[:900], Y[:900], build()).eval()(X[-20_000:]).covariance_matrix


def many_neighbours(**options):
    log_likelihood(StockGP(X, Y, vecchia(100_000, **options)))


def many_samples(kind):
    kind(X[:50], Y[:50]).predict(X[-1000:]).sample(10**6)


REQUESTS = {
    **{
        f"{request.__name__} {name}": partial(request, build)
        for request in (dense_kernel, dense_marginal, dense_posterior)
        for name, build in KERNELS.items()
    },
    **{
        f"neighbours {rule}": partial(many_neighbours, neighbors=rule)
        for rule in ("nearest", "previous", "grouped", "mra", "mesh")
    },
    **{
        f"samples {kind.__name__}": partial(many_samples, kind)
        for kind in (gpyx.VecchiaGP, gpyx.FICGP, gpyx.RVM)
    },
    "neighbours latent": partial(many_neighbours, variant="latent"),
    "neighbours ready-made": lambda: gpyx.VecchiaGP(X, Y, num_neighbors=100_000),
    "neighbours estimator": lambda: VecchiaRegressor(num_neighbors=100_000).fit(X, Y),
    "neighbours function": lambda: gpyx.ordered_neighbors(X, 100_000),
    "neighbours in prediction": lambda: StockGP(X, Y, vecchia(num_prediction_neighbors=100_000)).eval()(-X),
    "inducing points stock": lambda: gpyx.FICKernel(RBFKernel(), X),
    "inducing points ready-made": lambda: gpyx.FICGP(X, Y, num_inducing=100_000),
    "inducing points estimator": lambda: FICRegressor(num_inducing=100_000).fit(X, Y),
    "exact fit": lambda: gpyx.fit(StockGP(X, Y, RBFKernel())),
}


def is_refused(request):
    with pytest.raises(ValueError, match="above the limit"):
        request()


def the_cap_holds():
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(SPARE_BYTES + 2**28, dtype=torch.uint8)


CHECKS = {"the cap holds": the_cap_holds} | {
    name: partial(is_refused, each) for name, each in REQUESTS.items()
}


def main(report):
    torch.set_num_threads(1)
    held = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (held + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (PROCESSOR_SECONDS,) * 2)
    run_checks(CHECKS, report)


if __name__ == "__main__":
    main(sys.argv[1])

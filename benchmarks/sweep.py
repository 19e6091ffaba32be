"""Every feature through every interface, beside the fastest peer: `python -m benchmarks.sweep --help`.

Each job is a generator that yields a feature's name and then runs it. Jobs run in a worker process, which
is replaced when a feature passes the time limit. The output is a Markdown table of seconds, ours / peer's.
"""

import argparse
import gc
import io
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import time
import warnings

import fastrvm
import numpy as np
import torch
from gpytorch.kernels import InducingPointKernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood

import gpyx
import gpyx.sklearn
from benchmarks.harness import THREADS, StockGP, timed
from benchmarks.vecchia import peer as gpboost_model

FEATURES = ["set-up", "loss", "backward", "fit", "predict", "sample", "save"]
INDUCING, TEST_ROWS, SMALL = 100, 1000, 500
PEERS = {"vecchia": "gpboost", "fic": "gpytorch", "rvm": "fastrvm"}


def problem(n, d):
    return scored_problem(n, d)[:3]


def scored_problem(n, d):
    """A ridge and a bump in random directions, on inputs that are correlated and not uniform."""
    generator = np.random.default_rng(n + d)
    rows = n + min(n, TEST_ROWS)
    x = generator.beta(2, 3, (rows, d)) * 4 + 0.3 * generator.standard_normal((rows, 1))
    first, second = ((x - x.mean(0)) @ generator.standard_normal((d, 2)) / d**0.5).T
    y = np.tanh(2 * first) + np.exp(-(second**2)) + 0.2 * generator.standard_normal(rows)
    return x[:n], y[:n], x[n:], y[n:]


def base_kernel(method, d):
    kernel = RBFKernel() if method == "rvm" else MaternKernel(1.5)
    kernel.lengthscale = d**0.5
    return kernel if method == "rvm" else ScaleKernel(kernel)


def stock_model(method, x, y, *, is_peer):
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    model = StockGP(x, y, base := base_kernel(method, x.shape[1]))
    if not is_peer:
        wrap = {"fic": gpyx.FICKernel, "rvm": gpyx.RVMKernel}.get(method)
        model.covar_module = wrap(base, x[:INDUCING].clone()) if wrap else gpyx.VecchiaKernel(base)
    elif len(x) > SMALL:
        model.covar_module = InducingPointKernel(base, x[:INDUCING].clone(), model.likelihood)
        model.covar_module.inducing_points.requires_grad_(False)
    return model.double()


def stock(method, x, y, new_x, *, is_peer=False):
    yield "set-up"
    model = stock_model(method, x, y, is_peer=is_peer)
    model.step()
    yield "loss"
    loss = -ExactMarginalLogLikelihood(model.likelihood, model)(
        model(*model.train_inputs), model.train_targets
    )
    yield "backward"
    loss.backward()
    yield "predict"
    with torch.no_grad():
        prediction = model.likelihood(model.eval()(torch.from_numpy(new_x)))
        _ = prediction.variance
    yield "sample"
    prediction.sample(torch.Size([10]))
    yield "save"
    torch.save(model.state_dict(), io.BytesIO())
    if is_peer:
        yield "fit"
        gpyx.fit(stock_model(method, x, y, is_peer=True), progress=False)


def options(method, d):
    """The same kernel as the peer's, and the same number of inducing points."""
    extra = {"fic": {"num_inducing": INDUCING, "active_set": "random"}, "rvm": {"learn_kernel": False}}
    kernel = base_kernel(method, d) if method == "rvm" else ScaleKernel(MaternKernel(1.5))
    return {"kernel": kernel, **extra.get(method, {})}


def ready_made(method, x, y, new_x):
    yield "fit"
    model = {"vecchia": gpyx.VecchiaGP, "fic": gpyx.FICGP, "rvm": gpyx.RVM}[method](
        x, y, **options(method, x.shape[1])
    )
    gpyx.fit(model, progress=False)
    yield "predict"
    prediction = model.predict(new_x)
    _ = prediction.variance
    yield "sample"
    prediction.sample(10)
    yield "save"
    torch.save(model.state_dict(), io.BytesIO())


def estimator(method, x, y, new_x):
    name = {"vecchia": "VecchiaRegressor", "fic": "FICRegressor", "rvm": "RVMRegressor"}[method]
    yield from _scikit_learn(getattr(gpyx.sklearn, name)(**options(method, x.shape[1])), x, y, new_x)


def _scikit_learn(model, x, y, new_x):
    yield "fit"
    model.fit(x, y)
    yield "predict"
    model.predict(new_x, return_std=True)
    yield "save"
    pickle.dumps(model)


def peer(method, x, y, new_x):
    """The exact GP at small n, and otherwise GPBoost or GPyTorch's SGPR; for the RVM, fastrvm."""
    if method == "rvm":
        yield from _scikit_learn(fastrvm.RVR(gamma=0.5 / x.shape[1], fit_intercept=True), x, y, new_x)
    elif method == "fic" or len(x) <= SMALL:
        yield from stock(method, x, y, new_x, is_peer=True)
    else:
        parameters = np.array([0.1, 1.0, x.shape[1] ** 0.5])
        yield "set-up"
        model = gpboost_model(x)
        model.neg_log_likelihood(parameters, y)
        yield "loss"
        model.neg_log_likelihood(parameters, y)
        yield "predict"
        model.predict(y=y, gp_coords_pred=new_x, cov_pars=parameters, predict_var=True)
        yield "fit"
        gpboost_model(x).fit(y)


JOBS = {"stock": stock, "ready-made": ready_made, "estimator": estimator, "peer": peer}


def serve(connection, threads):
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    for method in PEERS:
        list(ready_made(method, *problem(900, 2)))
    while True:
        # A full collection over torch's objects takes 0.1 s, and would land on any one feature.
        gc.collect()
        gc.freeze()
        connection.send(None)
        job, method, n, d = connection.recv()
        for feature in JOBS[job](method, *problem(n, d)):
            connection.send((feature, time.perf_counter()))
        connection.send(("end", time.perf_counter()))


class Worker:
    def __init__(self, limit, threads):
        self.limit, self.threads, self.process = limit, threads, None

    def run(self, *task):
        """Seconds by feature. One that passes the limit is infinite and ends the job."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, other = context.Pipe()
            self.process = context.Process(target=serve, args=(other, self.threads), daemon=True)
            self.process.start()
        self.connection.recv()
        self.connection.send(task)
        seconds, (feature, start) = {}, self.connection.recv()
        while feature != "end":
            if not self.connection.poll(self.limit):
                self.stop()
                return seconds | {feature: np.inf}
            following, now = self.connection.recv()
            seconds[feature], feature, start = now - start, following, now
        return seconds

    def stop(self):
        if self.process is not None:
            self.process.kill()
        self.process = None


def cell(ours, theirs, limit):
    texts = [
        f">{limit:g}" if value == np.inf else f"{value:.2g}" if value < 1 else f"{value:.1f}"
        for value in (ours, theirs)
        if value is not None
    ]
    is_loss = ours is not None and theirs is not None and ours > theirs + 0.05
    return "" if ours is None else ("**{}**" if is_loss else "{}").format(" / ".join(texts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 10_000, 100_000])
    parser.add_argument("--dims", type=int, nargs="+", default=[1, 2, 8, 30])
    parser.add_argument("--methods", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--interfaces", nargs="+", default=list(JOBS)[:3], choices=list(JOBS)[:3])
    parser.add_argument("--limit", type=float, default=60, help="seconds for one feature")
    parser.add_argument("--threads", type=int, default=THREADS)
    arguments = parser.parse_args()
    for package in ["gpyx", *PEERS.values()]:
        command = [sys.executable, "-c", f"import {package}"]
        print(
            f"import {package}: {timed(lambda command=command: subprocess.run(command, check=True))[0]:.2f} s"
        )
    print(f"\n| Method | n | d | Interface | {' | '.join(FEATURES)} |\n{'|---' * (4 + len(FEATURES))}|")
    worker = Worker(arguments.limit, arguments.threads)
    for method, n, d in itertools.product(arguments.methods, arguments.rows, arguments.dims):
        # fastrvm holds several n x n matrices.
        theirs = {} if method == "rvm" and n > 15_000 else worker.run("peer", method, n, d)
        for interface in arguments.interfaces:
            ours = worker.run(interface, method, n, d)
            cells = [cell(ours.get(feature), theirs.get(feature), arguments.limit) for feature in FEATURES]
            print(f"| {method} | {n:,} | {d} | {interface} | {' | '.join(cells)} |", flush=True)
    worker.stop()


if __name__ == "__main__":
    main()

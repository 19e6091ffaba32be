"""What `test_distributed.py` runs in each of two processes. Every check compares with the process alone."""

import copy
import pickle
import sys
import warnings
import weakref
from datetime import timedelta
from functools import partial
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, RQKernel, ScaleKernel
from linear_operator.utils.errors import NotPSDError
from torch import distributed

import gpyx
from gpyx.parallel.ranks import current_ranks
from tests.isolated import run_checks
from tests.support import LargestTensor, StockGP, assert_near, log_likelihood, wave

STOCK, PROFILED = gpytorch.mlls.ExactMarginalLogLikelihood, gpyx.ProfiledMarginalLogLikelihood


def matern(**options):
    return ScaleKernel(MaternKernel(1.5, ard_num_dims=2, **options), **options)


def vecchia(**options):
    return gpyx.VecchiaKernel(matern(), 8, **{"neighbors": "nearest"} | options)


def fic(base=None, **options):
    return gpyx.FICKernel(base or matern(), wave(12, seed=1)[0], learn_inducing_points=True, **options)


def rvm():
    return gpyx.RVMKernel(RBFKernel(), wave(15, seed=1)[0])


METHODS = {"vecchia": vecchia, "fic": fic, "rvm": rvm}
KERNELS = METHODS | {
    "knots": partial(vecchia, rank=12),
    "grouped": partial(vecchia, neighbors="grouped"),
    "mra": partial(vecchia, neighbors="mra"),
    "previous": partial(vecchia, neighbors="previous", ordering="coordinate"),
    "one block": lambda: gpyx.VecchiaKernel(matern(), 200),
    "vecchia of any kernel": lambda: gpyx.VecchiaKernel(RQKernel() * RBFKernel(), 5, neighbors="nearest"),
    "vecchia in a scale": lambda: ScaleKernel(vecchia()),
    "automatic": partial(vecchia, neighbors="auto"),
    "batch of vecchia": lambda: gpyx.VecchiaKernel(matern(batch_shape=torch.Size([2])), 5),
    "variational": partial(fic, approximation="variational"),
    "fic of any kernel": lambda: ScaleKernel(fic(RQKernel())),
    "batch of fic": lambda: fic(matern(batch_shape=torch.Size([2]))),
}


def deep_model(kernel, mean=None, n=151):
    network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    return StockGP(*wave(n, 3), kernel, network=network, mean=mean)


def alone_and_sharded(model, work):
    twin = copy.deepcopy(model)
    expected = work(twin)
    with gpyx.sharded():
        actual = work(model)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, 1e-9)


def loss_and_gradients(model, mll=STOCK):
    value = log_likelihood(model, mll)
    value.sum().backward()
    return [value, torch.cat([part.grad.flatten() for part in model.parameters()])]


def stock_loss(name):
    alone_and_sharded(deep_model(KERNELS[name](), gpytorch.means.ConstantMean()), loss_and_gradients)


def profiled_loss(name):
    def work(model):
        mean = model.mean_module
        return [*loss_and_gradients(model, PROFILED), mean.beta, mean.beta_covariance]

    alone_and_sharded(deep_model(METHODS[name](), gpyx.BasisMean("linear")), work)


def batch_of_targets(name):
    x, y = wave(60)
    alone_and_sharded(StockGP(x, torch.stack([y, y.square()]), METHODS[name]()), loss_and_gradients)


def one_row(name):
    alone_and_sharded(StockGP(*wave(1), METHODS[name]()), lambda model: loss_and_gradients(model)[:1])


def adam_loop(name):
    """The features move enough for Vecchia to renew its plan, and for the RVM to prune."""

    def train(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-4)
        for _ in range(12):
            optimizer.zero_grad()
            (-log_likelihood(model)).backward()
            optimizer.step()
        return [log_likelihood(model), model.network[0].weight]

    model = deep_model(METHODS[name]())
    alone_and_sharded(model, train)
    assert name != "vecchia" or model.covar_module.shards.num_builds > 1


def other_algebra(name):
    def work(model):
        covariance = model.likelihood(model(*model.train_inputs)).lazy_covariance_matrix
        y = model.train_targets
        return [covariance @ y, covariance.solve(y), covariance.diagonal(), covariance[:3].to_dense()]

    alone_and_sharded(deep_model(METHODS[name](), n=30), work)


def half_of_the_memory(name):
    sizes = []
    for context in gpyx.parallel.ranks.unsharded, gpyx.sharded:
        model = StockGP(
            *wave(4000),
            {"vecchia": gpyx.VecchiaKernel(matern(), 20, neighbors="nearest")}.get(name) or METHODS[name](),
        )
        with context(), LargestTensor() as largest:
            loss_and_gradients(model)
        sizes.append(largest.elements)
    assert sizes[1] < 0.6 * sizes[0], sizes


def ready_made_fit(name):
    x, y = wave(300)
    build = {
        "vecchia": partial(gpyx.VecchiaGP, x, y, basis="linear", num_neighbors=8),
        "fic": partial(gpyx.FICGP, x, y, num_inducing=15),
        "rvm": partial(gpyx.RVM, x, y),
    }

    def work(model):
        result = gpyx.fit(model)
        return [torch.tensor(result.log_likelihood, dtype=x.dtype), model.predict(x[:9]).mean]

    model = build[name]()
    alone_and_sharded(model, work)
    with gpyx.sharded():
        if distributed.get_rank() == 0:
            assert_near(pickle.loads(pickle.dumps(model)).predict(x).mean, model.predict(x).mean)


def differences(name):
    is_odd = distributed.get_rank() == 1
    x, y = wave(50)
    swapped = x.clone()
    swapped[[3, 4]] = x[[4, 3]]
    for cause, data in [("inputs", (swapped, y)), ("inputs", (x[:-1], y[:-1])), ("targets", (x, -y))]:
        model = StockGP(*(data if is_odd else (x, y)), METHODS[name]())
        with gpyx.sharded(), pytest.raises(RuntimeError, match=f"ranks differ in the {cause}"):
            log_likelihood(model)
    model = StockGP(x, y, METHODS[name]())
    next(model.covar_module.base_kernel.parameters()).data += 1e-12 * is_odd
    with gpyx.sharded(), pytest.raises(RuntimeError, match="ranks differ in the kernel"):
        log_likelihood(model)


def a_group_alone_changes_nothing(name):
    """Any message would wait for ever, since the other rank sends none."""
    if distributed.get_rank() == 0:
        assert loss_and_gradients(deep_model(METHODS[name]()))[1].isfinite().all()


def rvm_solvers():
    x, y = wave(201)
    for options in {}, {"max_entries": 5000}:

        def work(model, options=options):
            results = gpyx.SequentialSolver(model, **options).solve(), gpyx.ReestimationSolver(model).step()
            values = x.new_tensor([result.log_likelihood for result in results])
            return [values, model.covar_module.relevance_index, model.likelihood.noise]

        kernel = gpyx.RVMKernel(RBFKernel(), x)
        kernel.base_kernel.lengthscale = 0.2
        alone_and_sharded(StockGP(x, y, kernel), work)
    model = StockGP(x, y + distributed.get_rank(), kernel)
    with gpyx.sharded(), pytest.raises(RuntimeError, match="ranks differ in the targets"):
        gpyx.SequentialSolver(model).solve()


def rvm_classifier():
    x, y = wave(150)

    def work(model):
        return [x.new_tensor(gpyx.fit(model).log_likelihood), model.relevance_index]

    alone_and_sharded(gpyx.RVM(x, y > 0, likelihood="bernoulli", learn_kernel=False), work)


def one_failure_reaches_all():
    def work():
        if distributed.get_rank() == 1:
            raise NotPSDError("on one rank")

    with gpyx.sharded(), pytest.raises(NotPSDError, match="on one rank"):
        current_ranks().together(torch.device("cpu"), work)


def refusals():
    with gpyx.sharded(), pytest.raises(ValueError, match="'sgv'"):
        log_likelihood(deep_model(vecchia(variant="sgv")))
    with gpyx.sharded(), pytest.raises(RuntimeError, match="differ in the plan's settings"):
        log_likelihood(deep_model(gpyx.VecchiaKernel(matern(), 5 + distributed.get_rank())))

    class Borrowing(RBFKernel):
        def forward(self, x1, x2, **options):
            return outside * super().forward(x1, x2, **options)

    outside = torch.ones((), requires_grad=True)
    with gpyx.sharded(), pytest.raises(ValueError, match="not one of its parameters"):
        log_likelihood(deep_model(gpyx.VecchiaKernel(Borrowing(), 5)))


_FOR_EACH_METHOD = [
    profiled_loss,
    batch_of_targets,
    one_row,
    adam_loop,
    other_algebra,
    half_of_the_memory,
    ready_made_fit,
    differences,
    a_group_alone_changes_nothing,
]
CHECKS = {
    **{f"stock_loss {name}": partial(stock_loss, name) for name in KERNELS},
    **{f"{check.__name__} {name}": partial(check, name) for check in _FOR_EACH_METHOD for name in METHODS},
    **{check.__name__: check for check in (rvm_solvers, rvm_classifier, one_failure_reaches_all, refusals)},
}


def main(report, rank):
    torch.set_num_threads(1)
    store = report.with_name("store").as_uri()
    distributed.init_process_group("gloo", store, timeout=timedelta(seconds=120), world_size=2, rank=rank)
    warnings.simplefilter("error")
    run_checks(CHECKS, report, distributed.barrier)
    group = weakref.ref(distributed.group.WORLD)
    distributed.destroy_process_group()
    assert group() is None, "The group lives on, so its threads may abort the process as it exits."


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

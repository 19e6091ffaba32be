"""Deep kernels in the stock loop, and accuracy against wall time beside GPyTorch's scalable models.

    python -m benchmarks.deep_kernels --data FOLDER --output deep_kernels.png

All models get standardised data and a Matérn 5/2 kernel with a lengthscale for each column or feature.
A time is that of set-up, training so far, and one prediction of the test set.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import torch
from gpytorch import variational
from gpytorch.kernels import InducingPointKernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.utils.grid import ScaleToBounds
from linear_operator.utils.warnings import NumericalWarning
from torch import nn

import gpyx
from benchmarks.defaults import load
from benchmarks.harness import THREADS, StockGP, normal_scores, timed

NUM_FEATURES = 4
CHECKPOINTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
"""The shares of the budget at which a training loop is scored."""


class Data(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    test_x: torch.Tensor
    test_y: torch.Tensor


class Point(NamedTuple):
    seconds: float
    training_loss: float
    rmse: float
    log_loss: float
    coverage: float


class DeepGP(StockGP):
    def __init__(self, x, y, kernel, network):
        super().__init__(x, y, kernel)
        self.mean_module, self.network = gpytorch.means.ConstantMean(), network

    def forward(self, x):
        return super().forward(self.network(x))


class VariationalGP(gpytorch.models.ApproximateGP):
    def __init__(self, make_strategy, d):
        super().__init__(make_strategy(self))
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), matern(d)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def __call__(self, x):
        # The stock version would not pass on the None that asks VNNGP for its own next batch.
        return self.variational_strategy(x)


class QuickNeighborStrategy(variational.NNVariationalStrategy):
    """VNNGP with our search at set-up. Without faiss, its own would take the whole budget."""

    def _compute_nn(self):
        self.nn_util.set_nn_idx(self.inducing_points)
        self.nn_xinduce_idx = gpyx.ordered_neighbors(self.inducing_points, self.k)[self.k :]
        return self


def matern(d, lengthscale=None):
    logarithm = partial(gpytorch.constraints.Positive, torch.exp, torch.log)
    kernel = MaternKernel(2.5, ard_num_dims=d, lengthscale_constraint=logarithm())
    kernel.lengthscale = lengthscale or d**0.5
    return ScaleKernel(kernel, outputscale_constraint=logarithm())


def feature_network(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1], ScaleToBounds(-1.0, 1.0))


def stock_loop():
    """GPyTorch's recipe with one changed line. The smaller the network, the larger the plan's share."""
    print("| Network | Test RMSE | Seconds | Plans built | Upkeep |\n|---|---|---|---|---|")
    for widths in (20, 64, 32, 2), (20, 1000, 500, 50, 2):
        torch.manual_seed(0)
        x = torch.randn(7000, 20)
        u, v = (x @ torch.linalg.qr(torch.randn(20, 2)).Q).T
        y = (2 * u).sin() + 0.8 * (1.5 * v).cos() * u.tanh() + 0.1 * torch.randn(7000)
        kernel = gpyx.VecchiaKernel(ScaleKernel(RBFKernel(ard_num_dims=2)))
        model = DeepGP(x[:6000], y[:6000], kernel, feature_network(*widths))
        optimizer, upkeep = torch.optim.Adam(model.parameters(), lr=0.01), []

        def timed_get(*args, get=kernel.plans.get, upkeep=upkeep, **kwargs):
            seconds, plans = timed(partial(get, *args, **kwargs))
            upkeep.append(seconds)
            return plans

        kernel.plans.get = timed_get
        seconds = sum(timed(model.step)[0] + timed(optimizer.step)[0] for _ in range(200))
        rmse = (predict(model, x[6000:])[0] - y[6000:]).square().mean().sqrt()
        name, builds = "-".join(map(str, widths)), kernel.plans.num_builds
        print(f"| {name} | {rmse:.3f} | {seconds:.1f} | {builds} | {sum(upkeep) / seconds:.0%} |", flush=True)


@torch.no_grad()
def predict(model, x):
    with gpytorch.settings.fast_pred_var():
        prediction = model.likelihood(model.eval()(x))
        return prediction.mean, prediction.variance


def score(data, seconds, training_loss, predict_test) -> Point:
    extra, (mean, variance) = timed(predict_test)
    scores = normal_scores(data.test_y, mean, variance)
    return Point(seconds + extra, training_loss, scores["rmse"], scores["log_loss"], scores["coverage"])


def train(set_up: Callable, data: Data, budget: float) -> Iterator[Point]:
    """Take steps until the budget is spent. Learning rates fall to a tenth over its second half."""
    seconds, (model, next_loss, optimizers) = timed(partial(set_up, data.x, data.y))
    groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    for share in CHECKPOINTS:
        losses = []
        model.train()
        while seconds < share * budget:
            start = time.perf_counter()
            for group, rate in groups:
                group["lr"] = rate * min(1.0, 1.9 - 1.8 * seconds / budget)
            model.zero_grad()
            loss = next_loss()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            losses.append(loss.item())
            seconds += time.perf_counter() - start
        if losses:
            latest = np.mean(losses[-1 - len(losses) // 10 :])
            yield score(data, seconds, latest, partial(predict, model, data.test_x))


def fit_ever_larger(make: Callable, first_size: int, data: Data, budget: float) -> Iterator[Point]:
    """Ready-made models of doubling size, each fitted from scratch, while the budget is likely to last."""
    for doublings in count():
        start = time.perf_counter()
        model = make(data.x.double(), data.y.double(), first_size << doublings)
        loss = -gpyx.fit(model, progress=False, tolerance=1.0).log_likelihood / len(data.y)

        def predict_test(model=model):
            prediction = model.predict(data.test_x)
            return prediction.mean, prediction.variance

        point = score(data, time.perf_counter() - start, loss, predict_test)
        yield point
        if point.seconds > budget / 4:
            return


def full_batch(model, optimizer):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return model, lambda: -mll(model(*model.train_inputs), model.train_targets), [optimizer]


def deep(wrap, x, y, hidden=(64, 64), rate=0.01):
    network = feature_network(x.shape[1], *hidden, NUM_FEATURES)
    model = DeepGP(x, y, wrap(matern(NUM_FEATURES, 1.0), network(x).detach()), network)
    model.likelihood.noise = 0.2
    others = [parameter for name, parameter in model.named_parameters() if not name.startswith("network")]
    groups = [{"params": network.parameters(), "lr": rate}, {"params": others, "lr": 0.05}]
    return full_batch(model, torch.optim.Adam(groups))


def deep_vecchia(base, features, **options):
    return gpyx.VecchiaKernel(base, 15, num_prediction_neighbors=60, **options)


def deep_fic(base, features):
    return gpyx.FICKernel(base, gpyx.select_active_set(features, 64, method="kmeans"))


def deep_rvm(base, features):
    return gpyx.RVMKernel(base, range(64))


def overfitting(x, y):
    return deep(deep_fic, x[:2000], y[:2000], hidden=(256, 256), rate=0.003)


def minibatch_vecchia(x, y, **options):
    kernel = gpyx.VecchiaKernel(matern(x.shape[1]), 30, num_prediction_neighbors=120, **options)
    model = DeepGP(x, y, kernel, nn.Identity())
    model.likelihood.noise = 0.1
    mll = gpyx.MinibatchMarginalLogLikelihood(model.likelihood, model)
    return model, lambda: -mll(torch.randint(len(y), (512,))), [torch.optim.Adam(model.parameters(), 0.05)]


def sgpr(x, y):
    model = DeepGP(x, y, None, nn.Identity())
    model.likelihood.noise = 0.2
    model.covar_module = InducingPointKernel(matern(x.shape[1]), x[:256].clone(), model.likelihood)
    return full_batch(model, torch.optim.Adam(model.parameters(), 0.1))


def svgp(x, y):
    """With natural gradients, which converge in far fewer steps than Adam alone."""
    distribution = variational.NaturalVariationalDistribution(512)
    model = VariationalGP(lambda gp: variational.VariationalStrategy(gp, x[:512], distribution), x.shape[1])
    model.likelihood.noise = 0.2
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(y))

    def next_loss():
        rows = torch.randint(len(y), (1024,))
        return -elbo(model(x[rows]), y[rows])

    natural = gpytorch.optim.NGD(model.variational_parameters(), len(y), lr=0.1)
    return model, next_loss, [natural, torch.optim.Adam(model.hyperparameters(), 0.03)]


def vnngp(x, y):
    distribution = variational.MeanFieldVariationalDistribution(len(y))
    model = VariationalGP(lambda gp: QuickNeighborStrategy(gp, x, distribution, 32, 1024), x.shape[1])
    strategy = model.variational_strategy
    # Each latent value gets one update an epoch, so a start at zero would waste the budget.
    distribution.variational_mean.data.copy_(y)
    distribution._variational_stddev.data.fill_(0.1)
    strategy.variational_params_initialized.fill_(1)
    model.likelihood.noise = 0.05
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(y))

    def next_loss():
        output = model(None)
        return -elbo(output, y[strategy.current_training_indices])

    groups = [{"params": model.variational_parameters(), "lr": 0.01}, {"params": model.hyperparameters()}]
    return model, next_loss, [torch.optim.Adam(groups, 0.03)]


OURS = {
    "Vecchia": partial(
        fit_ever_larger, lambda x, y, m: gpyx.VecchiaGP(x, y, matern(x.shape[1]), num_neighbors=m), 15
    ),
    "Vecchia, minibatches": partial(train, minibatch_vecchia),
    "Vecchia, minibatches, nearest": partial(train, partial(minibatch_vecchia, neighbors="nearest")),
    "FIC": partial(
        fit_ever_larger, lambda x, y, u: gpyx.FICGP(x, y, num_inducing=u, active_set="kmeans"), 64
    ),
    "RVM": partial(
        fit_ever_larger,
        lambda x, y, r: gpyx.RVM(x, y, matern(x.shape[1]).base_kernel, max_vectors=r, max_candidates=4 * r),
        32,
    ),
    "Vecchia + network": partial(train, partial(deep, deep_vecchia)),
    "Vecchia + network, nearest": partial(train, partial(deep, partial(deep_vecchia, neighbors="nearest"))),
    "FIC + network": partial(train, partial(deep, deep_fic)),
    "RVM + network": partial(train, partial(deep, deep_rvm)),
    "FIC + wide network, 2,000 rows": partial(train, overfitting),
}
PEERS = {"SGPR": partial(train, sgpr), "SVGP": partial(train, svgp), "VNNGP": partial(train, vnngp)}


def standardised(folder: Path, name: str) -> Data:
    x, y, test_x, test_y = map(torch.tensor, load(folder, name))
    rows = torch.from_numpy(np.random.default_rng(0).permutation(len(y)))
    pairs = (x[rows], x), (y[rows], y), (test_x, x), (test_y, y)
    return Data(*(((part - whole.mean(0)) / whole.std(0)).float() for part, whole in pairs))


def compare(data: Data, budget: float, names: list[str]) -> dict[str, list[Point]]:
    print("| Model | Seconds | Training loss | RMSE | Log loss | Coverage | Best log loss on the way |")
    print("|---|---|---|---|---|---|---|")
    curves = {}
    for name in names:
        torch.manual_seed(0)
        curves[name] = list((OURS | PEERS)[name](data, budget))
        if curves[name]:
            seconds, *figures = curves[name][-1]
            best = min(point.log_loss for point in curves[name])
            cells = " | ".join(f"{figure:.3f}" for figure in (*figures, best))
            print(f"| {name} | {seconds:.1f} | {cells} |", flush=True)
    return {name: curve for name, curve in curves.items() if curve}


def print_race(curves: dict[str, list[Point]]) -> None:
    """How soon the first of our models reaches the best peer's final log loss."""
    peer = min(PEERS.keys() & curves.keys(), key=lambda name: curves[name][-1].log_loss, default=None)
    if peer is None:
        return
    goal = curves[peer][-1]
    ours = [
        (point, name) for name in OURS for point in curves.get(name, []) if point.log_loss <= goal.log_loss
    ]
    print(f"\nThe best peer is {peer}: log loss {goal.log_loss:.3f} after {goal.seconds:.1f} s. ", end="")
    if not ours:
        print("None of our models reaches that.")
        return
    point, name = min(ours)
    share = point.seconds / goal.seconds
    print(f"{name} has {point.log_loss:.3f} after {point.seconds:.1f} s, which is {share:.0%} of that time.")


def plot(results: dict[str, dict[str, list[Point]]], output: Path) -> None:
    figure, grid = plt.subplots(len(results), 3, figsize=(14, 8), layout="constrained", squeeze=False)
    for axes, (title, curves) in zip(grid, results.items(), strict=True):
        for axis, field in zip(axes, ("rmse", "log_loss", "coverage"), strict=True):
            for number, (name, curve) in enumerate(curves.items()):
                style = "s--" if name in PEERS else "o-"
                color = (
                    ("black", "dimgray", "silver")[list(PEERS).index(name)] if name in PEERS else f"C{number}"
                )
                times, values = zip(*((point.seconds, getattr(point, field)) for point in curve), strict=True)
                axis.plot(times, values, style, color=color, markersize=4, label=name)
            axis.set(xscale="log", xlabel="seconds", title=f"{title}: test {field.replace('_', ' ')}")
        # The network that overfits leaves through the top.
        axes[1].set_ylim(min(point.log_loss for curve in curves.values() for point in curve) - 0.05, 1.0)
        axes[2].axhline(0.95, color="black", linewidth=0.5)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(output, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help="any of stock_loop, kin40k, elevators")
    parser.add_argument("--data", type=Path, help="folder of .npz data sets; see docs/benchmarks.md")
    parser.add_argument("--budget", type=float, default=15.0, help="seconds of training for each model")
    parser.add_argument(
        "--models", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS], metavar="NAME"
    )
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--output", type=Path, default=Path("deep_kernels.png"))
    arguments = parser.parse_args()
    available = ["stock_loop", *(["kin40k", "elevators"] if arguments.data else [])]
    if unknown := set(arguments.sections) - set(available):
        parser.error(f"unknown, or in need of --data: {', '.join(sorted(unknown))}")
    torch.set_num_threads(arguments.threads)
    # The peers add jitter in float32, and the RVM says that it would like more vectors.
    warnings.simplefilter("ignore", NumericalWarning)
    warnings.filterwarnings("ignore", ".*max_vectors")
    warm_up()
    results = {}
    for section in arguments.sections or available:
        print(f"\n## {section}\n", flush=True)
        if section == "stock_loop":
            stock_loop()
        else:
            results[section] = compare(
                standardised(arguments.data, section), arguments.budget, arguments.models
            )
            print_race(results[section])
    if results:
        plot(results, arguments.output)


def warm_up() -> None:
    """Load the compiled loops and the optimiser, so that no model pays for it."""
    for d in 2, 8:
        x = torch.randn(1200, d)
        model = StockGP(x, x[:, 0], gpyx.VecchiaKernel(matern(d)))
        model.step()
        torch.optim.Adam(model.parameters()).step()
        predict(model, x + 1)


if __name__ == "__main__":
    main()

"""How often `fit` finds the optimum of a random problem: `python -m benchmarks.convergence`.

A problem has 1 to 10 inputs, lengthscales from two spacings to the extent, low or high noise, and perhaps a
second term, a season or an outlying row. The reference is the best of plain climbs from the truth and from
ten random starts, on the fitted model's own objective. A fit succeeds if it ends within two nats of that.
"""

import argparse
import time
import warnings
from copy import deepcopy

import numpy as np
import torch
from gpytorch.kernels import AdditiveKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

import gpyx
from gpyx.fitting.optimizer import Optimizer

NUM_RESTARTS, MARGIN = 10, 2.0
METHODS = {
    "vecchia": lambda x, y, kernel: gpyx.VecchiaGP(x, y, kernel),
    "fic": lambda x, y, kernel: gpyx.FICGP(x, y, kernel, num_inducing=100, active_set="kmeans"),
    "rvm": lambda x, y, kernel: gpyx.RVM(x, y, kernel),
}


class Problem:
    """Data drawn from a GP on a box with sides in arbitrary units."""

    def __init__(self, seed: int):
        self.rng = rng = np.random.default_rng(seed)
        self.n, self.d = n, d = int(rng.integers(150, 300)), int(rng.choice([1, 1, 2, 2, 3, 4, 6, 10]))
        self.kind = str(rng.choice(["plain", "sum", "period", "outlier"]))
        self.extent, self.unit = 10 ** rng.uniform(-2, 3, d), 10 ** rng.uniform(-2, 3)
        self.smoothness = rng.choice([0.5, 1.5, 2.5, np.inf], 2 if self.kind == "sum" else 1)
        self.period = self.extent[0] / rng.uniform(4, 20)
        self.x = torch.from_numpy(self.extent * rng.random((n, d)))
        self.noise = self.unit**2 * rng.choice([1e-3, 0.03, 1.0])
        self.truth = self.randomized(self.kernel())
        covariance = self.truth(self.x).to_dense().detach() + self.noise * torch.eye(n).double()
        self.y = torch.linalg.cholesky(covariance) @ torch.from_numpy(rng.standard_normal(n))
        if self.kind == "outlier":
            self.x[0] = torch.from_numpy(-9999 * self.extent)

    def kernel(self):
        """As a user would write it, with nothing set but the period."""
        parts = [
            RBFKernel(ard_num_dims=self.d) if nu == np.inf else MaternKernel(float(nu), ard_num_dims=self.d)
            for nu in self.smoothness
        ]
        if self.kind == "period":
            parts.append(PeriodicKernel(active_dims=[0]).double().initialize(period_length=self.period))
        terms = [ScaleKernel(part) for part in parts]
        return (terms[0] if len(terms) == 1 else AdditiveKernel(*terms)).double()

    def randomized(self, kernel):
        """Draw its variances and lengthscales as those of the truth were drawn."""
        shortest = min(2 * self.n ** (-1 / self.d), 0.5)
        for part in kernel.modules():
            if isinstance(part, ScaleKernel):
                part.outputscale = torch.tensor(self.unit**2 * 10 ** self.rng.uniform(-1, 0))
            elif isinstance(part, PeriodicKernel):
                part.lengthscale = torch.tensor(10 ** self.rng.uniform(-0.3, 0.5))
            elif isinstance(part, MaternKernel | RBFKernel):
                part.lengthscale = torch.from_numpy(self.extent * shortest ** self.rng.random(self.d))
        return kernel

    def starts(self):
        yield deepcopy(self.truth), self.noise
        for _ in range(NUM_RESTARTS):
            yield self.randomized(self.kernel()), self.unit**2 * 10 ** self.rng.uniform(-3, 0)


def score(model, result) -> float:
    """The RVM's evidence always gains from a narrower kernel, so its recipe charges for each vector."""
    price = gpyx.rvm.recipe.VECTOR_PRICE * len(model.relevance_index) if isinstance(model, gpyx.RVM) else 0
    return result.log_likelihood - price


def reference(problem: Problem, method: str, fitted) -> float:
    best = -np.inf
    for kernel, noise in problem.starts():
        model = METHODS[method](problem.x, problem.y, kernel)
        if method == "rvm":
            # Its climb is the search for vectors.
            model.learn_kernel = False
            result = gpyx.fit(model, progress=False)
        else:
            if method == "fic":
                model.inducing_points = fitted.inducing_points
            model.likelihood.noise = torch.tensor(noise)
            optimizer = Optimizer(model.train(), tolerance=0.1, max_steps=100)
            result = optimizer.result(optimizer.maximize_with_refreshes()[1])
        best = max(best, score(model, result))
    return best


def report(method: str, seeds: range) -> None:
    successes, steps, seconds = 0, [], 0.0
    for seed in seeds:
        problem, start = Problem(seed), time.process_time()
        model = METHODS[method](problem.x, problem.y, problem.kernel())
        result = gpyx.fit(model, progress=False)
        seconds += time.process_time() - start
        steps.append(result.num_steps)
        shortfall = reference(problem, method, model) - score(model, result)
        successes += shortfall <= MARGIN
        if shortfall > MARGIN or not result.converged:
            note = "" if result.converged else ", not converged"
            print(f"  seed {seed} ({problem.kind}, d = {problem.d}): {shortfall:.1f} short{note}", flush=True)
    count = len(seeds)
    print(f"| {method} | {successes} of {count} | {np.median(steps):.0f} steps | {seconds / count:.2f} s |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=METHODS, action="append", help="by default all")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=2000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in arguments.method or METHODS:
        report(name, range(arguments.first_seed, arguments.first_seed + arguments.count))

"""Fit FIC, the subset of regressors and the exact GP to the same data, and draw them side by side.

Away from the inducing points, the subset of regressors grows certain where it should grow unsure.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpyx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use fewer rows")
parser.add_argument("--output", default="fic_comparison.png")
arguments = parser.parse_args()


def curve(x):
    return np.sin(2 * x) + 0.5 * np.cos(3.3 * x)


generator = np.random.default_rng(0)
x = generator.uniform(0, 10, 150 if arguments.quick else 400)
x = x[np.abs(x - 6) > 0.9]
y = curve(x) + 0.2 * generator.normal(size=len(x))
grid = np.linspace(-3, 13, 600)
unseen = curve(grid) + 0.2 * generator.normal(size=len(grid))

options = {
    "FIC": {"num_inducing": 16, "active_set": "kmeans"},
    "Subset of regressors": {"num_inducing": 16, "active_set": "kmeans", "approximation": "sr"},
    "Exact GP (every row active)": {"active_set": range(len(x))},
}
figure, axes = plt.subplots(1, 3, figsize=(14, 3.8), sharey=True, layout="constrained")
for axis, (name, option) in zip(axes, options.items(), strict=True):
    model = gpyx.FICGP(x, y, ScaleKernel(MaternKernel(2.5)), **option)
    result = gpyx.fit(model)
    prediction = model.predict(grid)
    lower, upper = (end.numpy() for end in prediction.interval(0.95))
    coverage = np.mean((lower <= unseen) & (unseen <= upper))
    print(f"{name}: log-likelihood {result.log_likelihood:.1f}, 95% intervals cover {coverage:.0%}")

    axis.fill_between(grid, lower, upper, alpha=0.25, label="95% interval")
    axis.plot(grid, prediction.mean, label="mean")
    axis.plot(grid, curve(grid), "--", color="gray", linewidth=1, label="truth")
    axis.plot(x, y, "k.", markersize=2)
    axis.plot(model.inducing_points, np.full(len(model.inducing_points), -3.0), "r|", label="inducing points")
    axis.set(title=f"{name}: covers {coverage:.0%}", xlabel="x")
axes[0].set(ylabel="y", ylim=(-3.2, 3.6))
axes[0].legend(ncols=4, fontsize=8, loc="upper center")
figure.savefig(arguments.output, dpi=100)
print(f"Saved {arguments.output}")

"""Fit a relevance vector machine to a noisy sinc, and draw its vectors and both kinds of interval.

The textbook variance shrinks away from the data. The default one grows there.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import gpyx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="draw on a coarser grid")
parser.add_argument("--output", default="rvm_sinc.png")
arguments = parser.parse_args()

x = np.linspace(-10, 10, 100)
y = np.sinc(x / np.pi) + 0.1 * np.random.default_rng(0).normal(size=len(x))
grid = np.linspace(-18, 18, 150 if arguments.quick else 600)

figure, axes = plt.subplots(1, 2, figsize=(11, 3.8), sharey=True, layout="constrained")
for axis, variance in zip(axes, ["calibrated", "textbook"], strict=True):
    model = gpyx.RVM(x, y, variance=variance)
    gpyx.fit(model)
    prediction, vectors = model.predict(grid), model.relevance_index.numpy()

    axis.fill_between(grid, *prediction.interval(0.95), alpha=0.25, label="95% interval")
    axis.plot(grid, prediction.mean, label="mean")
    axis.plot(grid, np.sinc(grid / np.pi), "--", color="gray", linewidth=1, label="truth")
    axis.plot(x, y, "k.", markersize=3)
    axis.plot(x[vectors], y[vectors], "o", color="red", fillstyle="none", label="relevance vectors")
    axis.set(title=f'variance="{variance}"', xlabel="x")
axes[0].set_ylabel("y")
axes[1].legend(fontsize=8, loc="upper right")
figure.savefig(arguments.output, dpi=100)
print(f"{len(vectors)} relevance vectors of {len(x)} rows; noise sd {model.noise.sqrt():.3f} (truth 0.1)")
print(f"Saved {arguments.output}")

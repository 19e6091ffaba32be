"""Draw the decision boundaries and relevance vectors of a two-class and a three-class problem."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_blobs, make_moons

import gpyx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use fewer rows and a coarser grid")
parser.add_argument("--output", default="rvm_classification.png")
arguments = parser.parse_args()

n, resolution = (150, 50) if arguments.quick else (400, 160)
problems = {
    "bernoulli": make_moons(n, noise=0.25, random_state=0),
    "categorical": make_blobs(n, centers=[(-1, 0), (1, 0), (0, 1.5)], cluster_std=0.55, random_state=0),
}
colours = np.array([[0.12, 0.47, 0.71], [1.0, 0.5, 0.05], [0.17, 0.63, 0.17]])

figure, axes = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
for axis, (likelihood, (x, y)) in zip(axes, problems.items(), strict=True):
    model = gpyx.RVM(x, y, likelihood=likelihood)
    gpyx.fit(model)
    across, up = np.meshgrid(*np.linspace(x.min(0) - 0.7, x.max(0) + 0.7, resolution).T)
    table = model.predict(np.column_stack([across.ravel(), up.ravel()])).mean.numpy()
    table = np.column_stack([1 - table, table]) if likelihood == "bernoulli" else table
    table, vectors = table.reshape(resolution, resolution, -1), model.relevance_index.numpy()

    axis.pcolormesh(across, up, 0.55 + 0.45 * table @ colours[: len(model.classes)])
    for k in range(len(model.classes)):
        lead = table[..., k] - np.delete(table, k, -1).max(-1)
        axis.contour(across, up, lead, [0], colors="black", linewidths=1)
    axis.scatter(*x.T, c=colours[y], s=9)
    axis.plot(*x[vectors].T, "o", color="red", fillstyle="none", markersize=10, label="relevance vectors")
    axis.set_title(f"{likelihood}: {len(vectors)} vectors of {n} rows")
    print(axis.get_title())
axes[0].legend()
figure.savefig(arguments.output, dpi=100)
print(f"Saved {arguments.output}")

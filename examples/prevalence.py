"""Map a disease's prevalence from village surveys, and the probability that it exceeds a threshold."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import gpyx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use fewer villages")
parser.add_argument("--threshold", type=float, default=0.2)
parser.add_argument("--output", default="prevalence.png")
arguments = parser.parse_args()
num_villages, resolution = (80, 20) if arguments.quick else (1200, 120)


def true_prevalence(places):
    east, north = places.T
    return 1 / (1 + np.exp(2.2 - 2 * np.sin(east / 12 + np.cos(north / 17)) * np.cos(north / 14)))


generator = np.random.default_rng(0)
villages = generator.uniform(0, 100, (num_villages, 2))
villages = villages[np.hypot(*(villages - [70, 30]).T) > 15]
examined = generator.integers(5, 60, len(villages))
positive = generator.binomial(examined, true_prevalence(villages))

model = gpyx.VecchiaGP(villages, positive, likelihood="binomial", trials=examined)
gpyx.fit(model)
print(model.summary())

axis = np.linspace(0, 100, resolution)
grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
# The mean of one trial is the prevalence. Its distribution leaves out the luck of a survey.
prevalence = model.predict(grid, trials=1).expectation
exceeds = 1 - prevalence.cdf(arguments.threshold).numpy()
lower, upper = (end.numpy() for end in prevalence.interval(0.9))
truth = true_prevalence(grid)
print(
    f"The 90% intervals hold the true prevalence in {((lower < truth) & (truth < upper)).mean():.0%} of cells"
)

figure, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained", sharex=True, sharey=True)
colours = {"vmin": 0, "vmax": truth.max()}
figure.colorbar(axes[0].scatter(*villages.T, c=positive / examined, s=examined / 2, **colours))
figure.colorbar(axes[1].pcolormesh(axis, axis, prevalence.mean.reshape(resolution, -1), **colours))
figure.colorbar(
    axes[2].pcolormesh(axis, axis, exceeds.reshape(resolution, -1), cmap="RdBu_r", vmin=0, vmax=1)
)
axes[2].contour(axis, axis, truth.reshape(resolution, -1), [arguments.threshold], colors="black")
titles = (
    "Share positive",
    "Predicted prevalence",
    f"P(prevalence > {arguments.threshold:g}), and the true border",
)
for ax, title in zip(axes, titles, strict=True):
    ax.set(title=title, aspect="equal")
figure.savefig(arguments.output, dpi=100)
print(f"Saved {arguments.output}")

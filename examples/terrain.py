"""Hide patches of a real elevation grid, fill them in with a Vecchia GP, and draw the result."""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook

import gpyx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use a corner of the grid")
parser.add_argument("--output", default="terrain.png")
arguments = parser.parse_args()

elevation = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(float)
if arguments.quick:
    elevation = elevation[:60, :70]
cells = np.indices(elevation.shape).reshape(2, -1).T
heights = elevation.ravel()

generator = np.random.default_rng(0)
is_hidden = np.zeros(len(cells), bool)
for centre in generator.choice(cells, len(cells) // 600):
    is_hidden |= np.hypot(*(cells - centre).T) < generator.uniform(3, 9)

start = time.perf_counter()
model = gpyx.VecchiaGP(cells[~is_hidden], heights[~is_hidden])
result = gpyx.fit(model)
fitted = time.perf_counter()
prediction = model.predict(cells[is_hidden])
lower, upper = (end.numpy() for end in prediction.interval(0.95))
predicted = time.perf_counter()

truth, mean = heights[is_hidden], prediction.mean.numpy()
print(f"Fitted {(~is_hidden).sum():,} cells in {fitted - start:.1f} s (converged: {result.converged})")
print(f"Predicted {is_hidden.sum():,} hidden cells in {predicted - fitted:.1f} s")
print(f"RMSE {np.sqrt(np.mean((truth - mean) ** 2)):.1f} m, where the heights vary by {truth.std():.0f} m")
print(f"95% intervals cover {np.mean((lower <= truth) & (truth <= upper)):.1%}")

filled, deviation = heights.copy(), np.zeros(len(cells))
filled[is_hidden], deviation[is_hidden] = mean, prediction.variance.sqrt().numpy()
terrain = {"cmap": "gist_earth", "vmin": heights.min(), "vmax": heights.max()}
panels = [
    ("Truth", heights, terrain),
    ("Observed", np.where(is_hidden, np.nan, heights), terrain),
    ("Prediction", filled, terrain),
    ("Standard deviation", deviation, {"cmap": "magma"}),
]
figure, axes = plt.subplots(1, 4, figsize=(14, 3.3), layout="constrained")
images = []
for axis, (title, values, style) in zip(axes, panels, strict=True):
    images.append(axis.imshow(values.reshape(elevation.shape), **style))
    axis.set(title=title, xticks=[], yticks=[])
for index in (2, 3):
    figure.colorbar(images[index], label="m", shrink=0.8)
figure.savefig(arguments.output, dpi=100)
print(f"Saved {arguments.output}")

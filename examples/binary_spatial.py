"""Map the probability of presence from yes-or-no observations, with a Vecchia-Laplace GP."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import log_loss

import gpyx
import gpyx.plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use fewer sites")
parser.add_argument("--output", default="binary_spatial.png")
arguments = parser.parse_args()
num_sites, resolution = (300, 20) if arguments.quick else (10_000, 120)

generator = np.random.default_rng(0)
sites = generator.uniform(0, 100, (2 * num_sites, 2))
east, north = sites.T
truth = 1 / (1 + np.exp(-3 * np.sin(east / 9 + np.cos(north / 14)) * np.cos(north / 11)))
labels = np.where(generator.random(len(sites)) < truth, "present", "absent")
is_surveyed = (np.arange(len(sites)) < num_sites) & (np.hypot(east - 70, north - 30) > 15)

model = gpyx.VecchiaGP(sites[is_surveyed], labels[is_surveyed], likelihood="bernoulli", num_neighbors=20)
gpyx.fit(model)
print(model.summary())

prediction, is_present = model.predict(sites[num_sites:]), labels[num_sites:] == "present"
ours, best = (log_loss(is_present, values) for values in (prediction.mean.numpy(), truth[num_sites:]))
print(f"Held-out log loss {ours:.3f}; the true probabilities give {best:.3f}")

figure, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
gpyx.plot.maps(model, resolution=resolution, axes=axes[:2], noise=False)
axes[0].set_title("Log odds of presence")
gpyx.plot.calibration(prediction, is_present, ax=axes[2])
figure.savefig(arguments.output, dpi=100)
print(f"Saved {arguments.output}")

"""A Bayesian meshed GP for two outputs: a cheap measurement fills the gap in a scarce one."""

import argparse

import matplotlib.pyplot as plt
import torch

import gpyx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use few places and few draws")
parser.add_argument("--output", default="two_outputs.png")
arguments = parser.parse_args()
num_cheap, num_scarce, side, num_draws = (120, 40, 15, 10) if arguments.quick else (900, 100, 40, 150)

torch.manual_seed(0)
axis = torch.linspace(0, 1, side).double()
grid = torch.cartesian_prod(axis, axis)
x = torch.rand(num_cheap + num_scarce, 2).double()
x[num_cheap:, 0] *= 0.6  # The scarce output is never measured in the east.

# Two fields with correlation -0.9, in different units.
distances = 3**0.5 / 0.2 * torch.cdist(torch.cat([x, grid]), torch.cat([x, grid]))
root = torch.linalg.cholesky((1 + distances) * (-distances).exp() + 1e-8 * torch.eye(len(distances)))
shared, own = (root @ torch.randn(len(root), 2).double()).T
fields = torch.stack([15 + 2 * shared, 300 + 50 * (0.19**0.5 * own - 0.9 * shared)], -1)
y, truth = fields[: len(x)] + torch.tensor([0.3, 5.0]) * torch.randn(len(x), 2), fields[len(x) :]
y[num_cheap:, 0] = y[:num_cheap, 1] = torch.nan

model = gpyx.MultiOutputGP(x, y, neighbors="mesh")
gpyx.fit(model)
draws = gpyx.sample_posterior(model, num_draws, num_warmup=num_draws // 3)
prediction = draws.predict(grid, noise=False, num_draws=num_draws // 5)
lower, upper = prediction.interval(0.95)

alone = gpyx.VecchiaGP(x[num_cheap:], y[num_cheap:, 1])
gpyx.fit(alone)
correlations = draws.values["covar_module.base_kernel.correlation"][:, 0, 1]
print(f"Correlation {correlations.mean():.2f} +- {correlations.std():.2f}; the truth is -0.90")
for name, mean in ("with the cheap one", prediction.mean[:, 1]), ("alone", alone.predict(grid).mean):
    print(f"RMSE of the scarce output {name}: {(mean - truth[:, 1]).square().mean().sqrt():.1f}")
print(f"95% intervals cover {((lower <= truth) & (truth <= upper)).double().mean():.1%} of the two fields")

figure, axes = plt.subplots(2, 4, figsize=(14, 6), layout="constrained")
for output, name in enumerate(["Cheap", "Scarce"]):
    colours = {"vmin": truth[:, output].min().item(), "vmax": truth[:, output].max().item()}
    panels = [
        ("truth and places", truth, colours),
        ("posterior mean", prediction.mean, colours),
        ("standard deviation", prediction.variance.sqrt(), {"cmap": "magma"}),
    ]
    for panel, (title, values, style) in zip(axes[output], panels, strict=False):
        image = panel.imshow(
            values[:, output].view(side, side).T.numpy(), origin="lower", extent=(0, 1, 0, 1), **style
        )
        panel.set(title=f"{name}: {title}", xticks=[], yticks=[])
        figure.colorbar(image, shrink=0.8)
    axes[output, 0].plot(*x[~y[:, output].isnan()].T.numpy(), "k.", markersize=2)
histograms = [
    ("Correlation", correlations, -0.9),
    ("Noise deviation of the scarce output", draws.values["likelihood.noise_covar.noise"][:, 1].sqrt(), 5.0),
]
for panel, (title, values, true_value) in zip(axes[:, 3], histograms, strict=True):
    panel.hist(values.numpy(), 20)
    panel.axvline(true_value, color="black", label="truth")
    panel.set(title=title, yticks=[])
axes[0, 3].legend()
figure.savefig(arguments.output, dpi=100)
print(f"Saved {arguments.output}")

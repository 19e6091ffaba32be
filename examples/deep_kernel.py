"""GPyTorch's deep kernel recipe with one changed line, stopped by held-out rows before it overfits."""

import argparse
from copy import deepcopy

import gpytorch
import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from torch import nn

import gpyx

KERNELS = {
    "vecchia": lambda base: gpyx.VecchiaKernel(base, num_neighbors=30),
    "fic": lambda base: gpyx.FICKernel(base, torch.cartesian_prod(*[torch.linspace(-1, 1, 12)] * 2)),
    "rvm": lambda base: gpyx.RVMKernel(base, centers=range(150)),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--method", choices=KERNELS, default="vecchia")
parser.add_argument("--quick", action="store_true", help="use fewer rows and steps")
parser.add_argument("--output", default="deep_kernel.png")
arguments = parser.parse_args()
num_rows, num_steps = (400, 20) if arguments.quick else (6000, 200)


class DeepGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.network = nn.Sequential(
            nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2)
        )
        self.scale_to_bounds = gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = KERNELS[arguments.method](ScaleKernel(RBFKernel(ard_num_dims=2)))

    def forward(self, x):
        features = self.scale_to_bounds(self.network(x))
        return gpytorch.distributions.MultivariateNormal(
            self.mean_module(features), self.covar_module(features)
        )


# The target depends on two hidden directions among the 20 inputs.
torch.manual_seed(0)
x = torch.randn(num_rows + 1500, 20)
u, v = (x @ torch.linalg.qr(torch.randn(20, 2)).Q).T
y = (2 * u).sin() + 0.8 * (1.5 * v).cos() * u.tanh() + 0.1 * torch.randn(len(x))
device = "cuda" if torch.cuda.is_available() else "cpu"
training, validation, test = zip(
    *(part.to(device).split([num_rows, 500, 1000]) for part in (x, y)), strict=True
)

model = DeepGP(*training).to(device)
mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)


@torch.no_grad()
def score(x, y):
    return gpyx.scores(model.likelihood(model.eval()(x)), y)


history, best_loss = [], torch.inf
for step in range(1, num_steps + 1):
    optimizer.zero_grad()
    loss = -mll(model.train()(training[0]), training[1])
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        history.append((step, loss.item(), score(*validation)["log_loss"]))
        if history[-1][2] < best_loss:
            best_loss, best_step, best_state = history[-1][2], step, deepcopy(model.state_dict())

model.load_state_dict(best_state)
report = "Test RMSE {rmse:.3f} (noise sd 0.1), log loss {log_loss:.3f}, coverage {coverage:.1%}"
print(f"Kept step {best_step}.", report.format(**score(*test)))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
steps, *losses = zip(*history, strict=True)
for values, label in zip(losses, ["training", "held out"], strict=True):
    left.plot(steps, values, label=label)
left.axvline(best_step, color="black", linewidth=0.8, label="kept")
left.set(xlabel="step", ylabel="negative log density a row")
left.legend()
features = model.scale_to_bounds(model.network(test[0])).numpy(force=True)
figure.colorbar(right.scatter(*features.T, c=test[1].numpy(force=True), s=8), label="target")
right.set(xlabel="feature 0", ylabel="feature 1", title="Test rows in the learned space")
figure.savefig(arguments.output, dpi=100)
print(f"Saved {arguments.output}")

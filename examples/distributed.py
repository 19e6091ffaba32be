"""Train a deep-kernel Vecchia GP in several processes, with the loop that one process would run.

    torchrun --nproc-per-node=2 examples/distributed.py

As a plain script it runs in one process.
"""

import argparse
import os
from contextlib import nullcontext

import gpytorch
import matplotlib.pyplot as plt
import torch
from torch import distributed

import gpyx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use fewer rows and steps")
parser.add_argument("--output", default="distributed.png")
arguments = parser.parse_args()
num_rows, num_steps = (500, 30) if arguments.quick else (20_000, 60)

is_launched = "RANK" in os.environ
device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
if is_launched:
    distributed.init_process_group("gloo" if device.type == "cpu" else "nccl")


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.network = torch.nn.Linear(x.shape[-1], 2, bias=False)
        self.mean_module = gpytorch.means.ConstantMean()
        base_kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(2.5))
        self.covar_module = gpyx.VecchiaKernel(base_kernel, num_neighbors=20)

    def forward(self, x):
        features = self.network(x)
        return gpytorch.distributions.MultivariateNormal(
            self.mean_module(features), self.covar_module(features)
        )


# One seed gives every rank the same data and the same network.
torch.manual_seed(0)
x = torch.rand(num_rows + 500, 5, dtype=torch.float64)
y = (4 * (x[:, 0] + x[:, 1])).sin() * (3 * (x[:, 2] - x[:, 3])).cos() + 0.1 * torch.randn(len(x))
(train_x, test_x), (train_y, test_y) = (part.to(device).split([num_rows, 500]) for part in (x, y))
model = Model(train_x, train_y).to(train_x)
mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.15)

losses = []
with gpyx.sharded() if is_launched else nullcontext():
    for _ in range(num_steps):
        optimizer.zero_grad()
        loss = -mll(model(train_x), train_y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

rank = distributed.get_rank() if is_launched else 0
print(f"Rank {rank}: final loss {losses[-1]:.12f}")
if rank == 0:
    with torch.no_grad():
        mean = model.eval()(test_x).mean
    print(f"Test RMSE {(mean - test_y).square().mean().sqrt():.3f} (noise sd 0.1)")
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    left.plot(losses)
    left.set(xlabel="step", ylabel="loss, the same on every rank")
    right.plot(test_y.cpu(), mean.cpu(), ".", markersize=3)
    right.set(xlabel="held-out target", ylabel="prediction")
    figure.savefig(arguments.output, dpi=100)
    print(f"Saved {arguments.output}")
if is_launched:
    distributed.destroy_process_group()

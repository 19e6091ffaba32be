"""Maximise the six-dimensional Hartmann function with BoTorch, starting from 20,000 noisy observations."""

import argparse

import matplotlib.pyplot as plt
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood

import gpyx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="use fewer observations and rounds")
parser.add_argument("--output", default="bayesian_optimization.png")
arguments = parser.parse_args()
num_rows, num_rounds, num_nearest = (300, 1, 10) if arguments.quick else (20_000, 6, 120)

torch.manual_seed(0)
objective = Hartmann(dim=6, noise_std=0.05, negate=True)
x = torch.rand(num_rows, 6, dtype=torch.float64)
y = objective(x).unsqueeze(-1)

base_kernel = ScaleKernel(MaternKernel(2.5, ard_num_dims=6))
# In six dimensions, the height of a peak takes many more neighbours than the hyperparameters do.
kernel = gpyx.VecchiaKernel(base_kernel, num_neighbors=20, num_prediction_neighbors=num_nearest)
model = SingleTaskGP(x, y, covar_module=kernel)
mll = ExactMarginalLogLikelihood(model.likelihood, model)
fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"ftol": 1e-5}})

values = [objective(x, noise=False).max().item()]
print(f"Best of the {num_rows:,} starting points: {values[0]:.3f}")
for _ in range(num_rounds):
    # Only the best observations can be the incumbent, and BoTorch factors their covariance densely.
    acquisition = qLogNoisyExpectedImprovement(model, X_baseline=x[y[:, 0].topk(100).indices])
    new_x, _ = optimize_acqf(
        acquisition,
        objective.bounds,
        q=2,
        num_restarts=4,
        raw_samples=256,
        options={"sample_around_best": True, "maxiter": 50},
    )
    new_y = objective(new_x).unsqueeze(-1)
    model = model.condition_on_observations(new_x, new_y)
    x, y = torch.cat([x, new_x]), torch.cat([y, new_y])
    values.append(objective(new_x, noise=False).max().item())
    print(f"Better of two new points: {values[-1]:.3f} (maximum {objective.optimal_value:.3f})")

figure, axis = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
axis.axhline(objective.optimal_value, color="gray", linestyle="--", label="maximum")
axis.plot(values, "o", label="better of the round's two points")
axis.plot(torch.tensor(values).cummax(0).values, drawstyle="steps-post", label="best so far")
axis.set(xlabel=f"rounds after {num_rows:,} random points", ylabel="Hartmann function, without noise")
axis.legend(loc="lower right")
figure.savefig(arguments.output, dpi=100)
print(f"Saved {arguments.output}")

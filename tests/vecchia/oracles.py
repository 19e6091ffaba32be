"""The definitions, in dense algebra and plain loops."""

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpyx


def matern(nu=1.5, lengthscale=0.3, outputscale=1.3, **options):
    lengthscale = torch.as_tensor(lengthscale, dtype=torch.float64)
    options |= {"ard_num_dims": len(lengthscale)} if lengthscale.numel() > 1 else {}
    base = (MaternKernel if nu in (0.5, 1.5, 2.5) else gpyx.GeneralMaternKernel)(nu, **options)
    kernel = ScaleKernel(base).double()
    kernel.base_kernel.lengthscale = lengthscale
    kernel.outputscale = torch.as_tensor(outputscale, dtype=torch.float64)
    return kernel


def plain(base_kernel, *arguments, neighbors="nearest", **options):
    """Textbook Vecchia. The default would be exact on so few rows as most tests have."""
    return gpyx.VecchiaKernel(base_kernel, *arguments, neighbors=neighbors, **options)


def reference_kernel(case):
    return matern(float(case["nu"]), case["lengthscale"], case.get("outputscale", 1.0))


def dense_factor(covariance, rows):
    """W for rows that list a variable and then those that it is conditioned on."""
    factor = covariance.new_zeros(len(rows), len(covariance))
    for i, row in enumerate(rows):
        row = row[row >= 0].long()
        precision_row = torch.linalg.inv(covariance[row][:, row])[0]
        factor[i, row] = precision_row / precision_row[0].sqrt()
    return factor


def vecchia_covariance(covariance, order, neighbors):
    """The response variant's covariance, in the caller's order."""
    positions = torch.arange(len(order), device=order.device)
    factor = dense_factor(covariance[order][:, order], torch.cat([positions[:, None], neighbors], -1))
    back = order.argsort()
    return torch.linalg.inv(factor.T @ factor)[back][:, back]


def graph_of(model):
    """The order and the neighbours, by position, that the model's kernel last used."""
    x, kernel = model.train_inputs[0], model.covar_module
    plan = model.likelihood(kernel_prior(kernel, x)).lazy_covariance_matrix.handle.plans[0]
    sequence = plan.pattern.order.long()
    neighbors = sequence.argsort()[plan.pattern.indices].where(plan.pattern.is_entry, -1)
    return plan.rows[sequence], neighbors[sequence, 1:]


def kernel_prior(kernel, x):
    return MultivariateNormal(x.new_zeros(x.shape[:-1]), kernel(x))


def log_density(covariance, y):
    return torch.distributions.MultivariateNormal(
        torch.zeros_like(y), (covariance + covariance.mT) / 2
    ).log_prob(y)


def gradients(value, model, *inputs):
    return torch.cat(
        [
            g.flatten()
            for g in torch.autograd.grad(value.sum(), [*model.parameters(), *inputs], retain_graph=True)
        ]
    )

"""Data from a known GP."""

import torch


def draw(kernel, x):
    """One sample of the process at `x`, from torch's global generator."""
    covariance = kernel.double()(x).to_dense().detach() + 1e-8 * torch.eye(len(x))
    return torch.linalg.cholesky(covariance) @ torch.randn(len(x)).double()

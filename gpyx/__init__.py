"""Scalable Gaussian processes for GPyTorch."""

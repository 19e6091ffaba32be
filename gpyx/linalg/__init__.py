"""Covariance structures and their operators, on tensors, without GPyTorch."""

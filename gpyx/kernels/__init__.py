"""Base kernels that GPyTorch lacks."""

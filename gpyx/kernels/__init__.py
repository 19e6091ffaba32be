"""Base kernels that GPyTorch lacks, and what can be read off any tree of kernels."""

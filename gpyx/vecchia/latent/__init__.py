"""The variants that condition on latent values, and non-Gaussian data on top of them."""

"""How targets arise from the latent function, and the iteration for non-Gaussian ones."""

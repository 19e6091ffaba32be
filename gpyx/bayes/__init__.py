"""Posteriors over the hyperparameters: in closed form, and by NUTS."""

"""The relevance vector machine: sparse Bayesian learning over the columns of a design."""

"""`fit`: the optimiser, starting values and standard errors."""

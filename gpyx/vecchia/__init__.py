"""The Vecchia approximation: a sparse Cholesky factor of the precision matrix."""

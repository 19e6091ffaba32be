"""The sparse inverse Cholesky factor of a graph, and its algebra."""

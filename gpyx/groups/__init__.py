"""Random intercepts, added exactly to any approximation."""

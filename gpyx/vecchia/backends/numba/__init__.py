"""Numba loops for large problems on the CPU. Each module has a twin in `portable` with the same functions."""

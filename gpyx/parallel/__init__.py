"""Threads, compiled loops, and sums over several processes."""

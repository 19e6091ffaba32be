"""Batched torch for any device, and for problems too small to wait for a compiler."""

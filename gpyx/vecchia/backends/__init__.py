"""The loops that do the work, once for each kind of processor."""

"""One file for a whole model: its configuration, its parameters and its data."""

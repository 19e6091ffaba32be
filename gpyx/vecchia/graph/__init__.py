"""Who comes first, and who is conditioned on whom."""

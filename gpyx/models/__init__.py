"""Ready-made models, and the code that fits them and reports their predictions."""

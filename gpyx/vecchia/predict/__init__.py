"""Posteriors at new rows."""

"""Refusals and warnings that every layer shares."""

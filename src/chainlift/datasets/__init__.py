"""Simulated and public experiments."""

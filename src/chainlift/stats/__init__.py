"""Estimates, scores, ranking metrics and intervals, on arrays."""

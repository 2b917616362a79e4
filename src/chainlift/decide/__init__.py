"""Allocation and policies, on arrays."""

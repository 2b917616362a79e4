"""Whole jobs: splits and orchestration."""

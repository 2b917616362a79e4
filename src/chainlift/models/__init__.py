"""The estimators, and their base class."""

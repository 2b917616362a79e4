"""From a table with roles to doubly robust scores: the design, propensities, and outcome and value models."""

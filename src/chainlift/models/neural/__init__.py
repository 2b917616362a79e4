"""The neural estimators and their training loop. `predictor` and `stored_names` import without the `torch` extra."""

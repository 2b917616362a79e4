"""The meta-learners and the causal forest, on LightGBM's trees."""

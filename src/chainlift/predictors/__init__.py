"""The predictors that fitted models are composed of, and the boosting that fits trees."""

"""The default model: a Bayesian logistic basis expansion of the funnel, fitted by MCMC. docs/auto.md writes it out."""

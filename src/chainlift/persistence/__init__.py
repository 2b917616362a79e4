"""The model file: writing it, and reading one that is not trusted."""

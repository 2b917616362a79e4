"""Thread pools, the execution context, and its Ray executor."""

"""The checks of the design step, one in each module."""

"""What joins a table to an allocation: the fitted model, costs, constraints and policy evaluation."""

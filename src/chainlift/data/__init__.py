"""Reading, column roles and types, feature encoding and the simulator."""

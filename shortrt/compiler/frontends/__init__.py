"""From what a user gives to MLIR or to a graph."""

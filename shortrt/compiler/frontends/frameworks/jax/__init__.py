"""JAX: its StableHLO is translated into a graph."""

"""JAX: its StableHLO is translated into a graph, or else left to IREE."""

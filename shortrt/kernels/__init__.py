"""Kernels for the operations that dominate neural networks, generated as MLIR for one shape and machine.

IREE's own matrix products reach about half of what a CPU can do, and pack, transpose and activate in separate passes
over memory. These kernels read their operands where they lie and finish each result while it is in the cache. IREE
still compiles, schedules and runs them, together with every operator that has no kernel here.
"""

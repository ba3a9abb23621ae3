"""Random ONNX graphs that depend only on a seed, with their inputs and ONNX Runtime's results.

A graph grows by steps. A step is a function that adds a few nodes to a `Builder`, which computes each node at once for
every set of sizes. So a step can be careless: if its nodes are invalid or ill-conditioned, they are taken back.
"""

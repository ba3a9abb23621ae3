"""The primitives as expressions over loops, and the code that computes one. `cpu` and `gpu` order the loops."""

"""Giving each layer that was recognised a kernel, or leaving it to become primitives."""

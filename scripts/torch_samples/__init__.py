"""Calls of PyTorch's operators, and what they give eagerly, for `torch_operators.py`."""

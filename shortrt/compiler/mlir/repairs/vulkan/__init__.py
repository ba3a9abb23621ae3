"""Repairs to the shaders that IREE generates, each made between two of its phases."""

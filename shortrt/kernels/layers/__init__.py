"""Kernels for the layers that deserve a schedule of their own."""

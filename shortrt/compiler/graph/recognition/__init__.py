"""Raising what exporters spell in many ways to a few kinds of layer. Nothing here changes a graph."""

"""Weights that were laid out ahead of time, in a file: a vector holds the same place of several columns.

So a product needs no sums across lanes, and a block's scales are one vector. Every number keeps its value.
"""

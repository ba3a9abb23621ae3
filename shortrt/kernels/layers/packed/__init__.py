"""The inner loops of products with packed weights, in which a vector holds the same place of several columns.

So a product needs no sums across lanes, and a block's scales are one vector.
"""

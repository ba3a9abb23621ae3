"""Layers that remember earlier tokens. Their state lies in pages, and one call may continue several sequences.

A token's results are the same to the bit, whichever tokens share its call.
"""

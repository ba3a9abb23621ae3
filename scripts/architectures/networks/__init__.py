"""The zoo's networks, which the catalogue names as "file:Class". Each takes tensors in order, and gives a tuple."""

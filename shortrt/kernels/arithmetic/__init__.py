"""Every element-wise function and conversion, for every element type, on scalars and on vectors of any length.

A kernel has no math library, and a GPU's own functions are inexact, so all are built from arithmetic and bits.
"""

from shortrt.kernels.arithmetic.conversions import constant, convert, register_type
from shortrt.kernels.arithmetic.operators import OPERATORS, compute, cost

__all__ = ["OPERATORS", "compute", "constant", "convert", "cost", "register_type"]

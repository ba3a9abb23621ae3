"""Doing without cooperative matrices, which IREE's named targets offer.

They are legal only under Vulkan's memory model, and IREE writes its shaders for GLSL's.
"""

import re

from iree.compiler import ir

from shortrt.compiler import irtools


def withhold_cooperative_matrices(module: ir.Operation) -> None:
    """For a module whose kernels have been outlined, and whose pipelines have yet to be chosen."""
    for op in irtools.descendants(module, skip=("hal.executable.variant", *irtools.FUNCTIONS)):
        if op.name == "hal.executable.variant":
            target = re.sub(r"\bmma = \[[^\]]*\]", "mma = []", str(op.attributes["target"]))
            op.attributes["target"] = ir.Attribute.parse(target)

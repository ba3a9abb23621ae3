"""Stamping each shader with the version of SPIR-V that it was written for.

IREE writes for the target's version, 1.6, in which an entry point lists every buffer that it uses. It then stamps the
shader with the lowest version that has all its instructions, often 1.0, in which that list is illegal.
"""

import re

from iree.compiler import ir

from shortrt.compiler import irtools

_VERSION = r"spirv\.vce<(v1\.\d)"


def stamp_shaders(module: ir.Operation) -> None:
    """Correct the shaders of a module whose code has been generated, but not yet serialised."""
    for op in irtools.descendants(module, skip=("spirv.module", *irtools.FUNCTIONS)):
        if op.name == "spirv.module" and (version := _written_for(op)):
            stamp = re.sub(_VERSION, f"spirv.vce<{version}", str(op.attributes["vce_triple"]))
            op.attributes["vce_triple"] = ir.Attribute.parse(stamp)


def _written_for(op: ir.Operation | None) -> str | None:
    """None for a shader that the source brought ready-made."""
    while op is not None and "spirv.target_env" not in op.attributes:
        op = op.parent
    return None if op is None else str(re.findall(_VERSION, str(op.attributes["spirv.target_env"]))[0])

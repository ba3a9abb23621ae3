"""Loading a kernel that gives an array another element type, and running it."""

from functools import cache
from typing import Any

from shortrt.dtypes import TO_MLIR, DType
from shortrt.errors import CompileError, LoadError
from shortrt.hal.backend import Backend
from shortrt.hal.spans import Span, buffer_view

_TYPES = {"i1", "f16", "bf16", "f32", "f64", *(f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_AT_ONCE = 1 << 23  # elements. Vulkan promises bindings of only 128 MiB.


def cast(device: Backend, target: Span, wanted: DType, source: Span, given: DType) -> bool:
    """Queue the conversion of aligned memory, if the device has a kernel for it."""
    if (context := _kernel(device, given, wanted)) is None:
        return False
    count = source.nbytes // given.itemsize
    for start in range(0, count, _AT_ONCE):
        length = min(count - start, _AT_ONCE)
        parts = [
            (span.subspan(start * t.itemsize, length * t.itemsize), t)
            for span, t in ((source, given), (target, wanted))
        ]
        views = [buffer_view(part, (length,), _bits(dtype)) for part, dtype in parts]
        context.call("cast", views, reads=[parts[0][0]], writes=[parts[1][0]])
    return True


def _bits(dtype: DType) -> DType:
    return next(each for each, name in TO_MLIR.items() if name == f"i{8 * dtype.itemsize}")


@cache
def _kernel(device: Backend, given: DType, wanted: DType) -> Any:
    from shortrt.arrays.kernels.programs import cast_program
    from shortrt.compiler import resolve_target
    from shortrt.hal.modules import Context, Module

    if not _TYPES.issuperset([TO_MLIR[given], TO_MLIR[wanted]]):
        return None
    try:
        return Context(device, [Module.open(cast_program(resolve_target(device.public), given, wanted))])
    except (CompileError, LoadError):  # there is no compiler, or a GPU lacks one of the types
        return None

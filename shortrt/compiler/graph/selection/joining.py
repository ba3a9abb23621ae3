"""Reading an image's channels where they lie, in place of a copy that splits or concatenates them."""

import math

from onnx_ir import Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, attributes, dims, kind, operands, rank
from shortrt.compiler.graph.selection.fusion import Fuser
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.layers.image import Channels, Joined

_MOST_PARTS = 8
_SHORTEST_SEGMENT = 16  # channels, which are worth the time that it takes to find them


def joined(fuser: Fuser, x: Tensor) -> Tensor | Joined:
    """A channels-last image as runs of others, if it is made of few and long ones."""
    parts: list[Channels] = []
    for part in _runs(fuser, fuser.values[x.name], 0, x.shape[-1] or 0):
        if parts and parts[-1].tensor == part.tensor and parts[-1].start + parts[-1].length == part.start:
            parts[-1] = parts[-1]._replace(length=parts[-1].length + part.length)
        else:
            parts.append(part)
    is_copy = parts[0].tensor != x
    pays = len(parts) <= _MOST_PARTS and math.gcd(*(part.length for part in parts)) >= _SHORTEST_SEGMENT
    return Joined(tuple(parts)) if is_copy and pays else x


def _runs(fuser: Fuser, value: Value, start: int, length: int) -> list[Channels]:
    node, last = value.producer(), rank(value) - 1
    if node is not None and kind(node) == f"{OWN}.Slice":
        source, first = operands(node)[0], node.meta["formulas"][-1]
        if dims(source)[:-1] == dims(value)[:-1] and sizes.is_fixed([first, dims(source)[-1]]):
            return _runs(fuser, source, first + start, length)
    if node is not None and kind(node) == "Concat" and attributes(node)["axis"] in (-1, last):
        widths, found = [dims(each)[-1] for each in operands(node)], []
        if sizes.is_fixed(widths):
            for each, width in zip(operands(node), widths, strict=True):
                first, stop = max(start, 0), min(start + length, width)
                found += _runs(fuser, each, first, stop - first) if first < stop else []
                start -= width
            return found
    return [Channels(fuser.any_tensor(value), start, length)]

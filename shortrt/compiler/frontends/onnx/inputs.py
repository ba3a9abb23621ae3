"""The inputs that an ONNX model declares, read without importing onnx or compiling anything."""

import mmap
from contextlib import suppress
from pathlib import Path

from shortrt.compiler.frontends.onnx.external import GRAPH, WEIGHTS, fields, varint

Span = tuple[int, int]
Shape = tuple[int | None, ...]

# Field numbers of onnx.proto.
_INPUTS, _NAME, _WEIGHT_NAME, _AXES = 11, 1, 8, 1
_TO_SHAPE = (2, 1, 2)  # ValueInfoProto.type.tensor_type.shape
_SIZE_TAG = 0x08


def graph_inputs(path: Path) -> dict[str, Shape | None]:
    """Each input's shape, with None for a size or a rank that is open. Empty for a file that is no ONNX model."""
    with (
        open(path, "rb") as file,
        suppress(ValueError, IndexError, KeyError),
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):

        def below(span: Span, *numbers: int) -> list[Span]:
            spans = [span]
            for number in numbers:
                spans = [(first, last) for s in spans for found, _, first, last in fields(data, *s) if found == number]
            return spans

        def size(first: int, last: int) -> int | None:
            value = varint(data, first + 1)[0] if first < last and data[first] == _SIZE_TAG else 0
            return value if 0 < value < 1 << 63 else None  # some exporters write 0 or -1 for "any"

        whole = (0, len(data))
        # Old exporters list every weight among the inputs.
        weights = {data[first:last] for first, last in below(whole, GRAPH, WEIGHTS, _WEIGHT_NAME)}
        inputs: dict[str, Shape | None] = {}
        for value in below(whole, GRAPH, _INPUTS):
            if (name := data[slice(*below(value, _NAME)[0])]) not in weights:
                shapes = below(value, *_TO_SHAPE)
                inputs[name.decode()] = tuple(size(*axis) for axis in below(shapes[0], _AXES)) if shapes else None
        return inputs
    return {}

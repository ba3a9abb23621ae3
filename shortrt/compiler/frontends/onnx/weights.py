"""A model's large weights stay in their files, and are mapped where they are needed.

To read them into the model would copy each three times, which for a large model takes longer than all the rest. A
weight that lies in the model's own file is made to look like external data.
"""

import math
import mmap
import os
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from shortrt.compiler.frontends.onnx.external import GRAPH, WEIGHTS, data_file, fields
from shortrt.dtypes import Array
from shortrt.errors import CompileError

_RAW_DATA = 9  # the number of a tensor's field in onnx.proto
_OWN_FILE = "\0"  # which is the name of no other
_LARGE = 1 << 16  # bytes
_MAPPED_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8)


def parse_lightly(path: Path) -> ModelProto:
    """The parts of a message may be parsed one after the other, so the large tensors' bytes can be left out."""
    model, data = ModelProto(), _mapped(path)
    done = 0
    for number, start, first, last in fields(data, 0, len(data)):
        if number == GRAPH:
            model.MergeFromString(data[done:start])
            _parse_graph(model.graph, path, first, last)
            done = last
    model.MergeFromString(data[done:])
    return model


def _parse_graph(graph: GraphProto, path: Path, done: int, end: int) -> None:
    data = _mapped(path)
    for number, start, first, last in fields(data, done, end):
        parts = fields(data, first, last) if number == WEIGHTS and last - first >= _LARGE else ()
        for _, before, offset, after in (part for part in parts if part[0] == _RAW_DATA):
            graph.MergeFromString(data[done:start])
            tensor, done = graph.initializer.add(), last
            tensor.MergeFromString(data[first:before] + data[after:last])
            _point(tensor, _OWN_FILE, offset, after - offset)
    graph.MergeFromString(data[done:end])


def _point(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def locate(tensor: TensorProto, model: Path) -> None:
    """Check where a tensor's external data lies, and note it with its whole path."""
    # onnx's own reader refuses links, and every file in Hugging Face's cache is one.
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = model if location == _OWN_FILE else data_file(model, location)
    try:
        offset, size = int(entries.get("offset", 0)), len(_mapped(path))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(f"{tensor.name!r} ends at byte {offset + length} of its {size}")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CompileError(
            f"Cannot read {path}, the external data of {model}: {reason}.\nPut the whole file beside the model."
        ) from None
    _point(tensor, os.fsencode(path.absolute()).hex(), offset, length)  # A name need not be text.


def is_mapped(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def is_worth_mapping(tensor: TensorProto) -> bool:
    """Not if it fills a file of its own, as a process may keep only so many open."""
    if tensor.data_type not in _MAPPED_TYPES or len(_stored(tensor)) == len(memoryview(_stored(tensor).obj)):
        return False
    nbytes = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return bool(_LARGE <= nbytes == len(_stored(tensor)))


def mapped_array(tensor: TensorProto) -> Array:
    return np.frombuffer(_stored(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)


def read_in(tensor: TensorProto) -> None:
    tensor.raw_data = bytes(_stored(tensor))
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _stored(tensor: TensorProto) -> memoryview:
    name, offset, length = (entry.value for entry in tensor.external_data)
    return memoryview(_mapped(Path(os.fsdecode(bytes.fromhex(name)))))[int(offset) : int(offset) + int(length)]


_maps: WeakValueDictionary[tuple[int, ...], mmap.mmap] = WeakValueDictionary()  # as each takes a descriptor


def _mapped(path: Path) -> mmap.mmap | bytes:
    with open(path, "rb") as file:
        facts = os.fstat(file.fileno())
        if not facts.st_size:
            return b""
        key = facts.st_dev, facts.st_ino, facts.st_size
        return _maps.get(key) or _maps.setdefault(key, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

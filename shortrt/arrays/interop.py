"""Sharing memory with other libraries."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shortrt.arrays.copying import Region, read
from shortrt.arrays.mapping import is_addressable, memory_of
from shortrt.dtypes import BITS, FROM_MLIR, Array, DType
from shortrt.errors import ArgumentError
from shortrt.hal import capsules, copies, recording
from shortrt.layout import is_broadcast

# DLPack's codes for the types that NumPy does not know. They pass through NumPy as unsigned integers.
_CODES = {
    FROM_MLIR[name]: code
    for name, code in {
        "bf16": 4,
        "f8E4M3FN": 10,
        "f8E4M3FNUZ": 11,
        "f8E5M2": 12,
        "f8E5M2FNUZ": 13,
        "f8E8M0FNU": 14,
    }.items()
}


def exposed(x: Region, refusal: type[Exception]) -> Array:
    """An ndarray on the array's own memory. From now on, work on that memory is finished before its call returns."""
    recording.refuse_reading()
    if not is_addressable(x):
        raise refusal(
            f"The host cannot address this {x.dtype.name} array on {x.storage._allocation.device}. Allow a copy."
        )
    allocation = x.storage._allocation
    with copies.host_access(*(([x.storage], []) if allocation.read_only else ([], [x.storage]))):
        allocation.shared = True
        memory = memory_of(x)
    if allocation.read_only or is_broadcast(x.layout):
        memory.flags.writeable = False
    return memory


def to_dlpack(x: Region, request: Mapping[str, Any]) -> Any:
    if BITS[x.dtype] < 8:
        raise BufferError(f"DLPack cannot carry {x.dtype.name}. Use .bitcast(np.uint8) or .numpy().")
    recording.refuse_reading()
    copy = request.get("copy")
    in_place = is_addressable(x) if copy is None else not copy
    if in_place and min(x.layout.strides, default=0) < 0 and not is_numpy(request):
        if copy is not None:
            raise BufferError("A reversed view cannot be shared with this library. Allow a copy.")
        in_place = False
    if not x.storage._allocation.mappable:  # a stream that is named is the GPU's, and the copy is complete
        request = {**request, "stream": None}
    return capsule_of(exposed(x, BufferError) if in_place else read(x), request)


def capsule_of(memory: Array, request: Mapping[str, Any]) -> Any:
    if memory.dtype not in _CODES:
        return memory.__dlpack__(**request)
    capsule = memory.view(f"u{memory.itemsize}").__dlpack__(**request)
    capsules.tensor_in(capsule).code = _CODES[memory.dtype]
    return capsule


def is_numpy(request: Mapping[str, Any]) -> bool:
    """NumPy takes negative strides, on which PyTorch aborts the process. And it takes no GPU's memory.

    The protocol does not say who asks. But NumPy passes every keyword, and PyTorch only those that are not None.
    """
    return any(name in request and request[name] is None for name in ("dl_device", "copy"))


class Import:
    """Another library's tensor, disguised so that NumPy takes it whatever its type."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.dtype: DType | None = None

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self.source.__dlpack__(**request)
        tensor = capsules.tensor_in(capsule)
        self.dtype = next((dtype for dtype, known in _CODES.items() if known == tensor.code), None)
        if self.dtype is not None:
            tensor.code = capsules.UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self.source.__dlpack_device__()


def host_tensor(obj: Any, copy: bool | None = None) -> Array:
    """An object that has `__dlpack__`, as an ndarray."""
    if isinstance(obj, np.ndarray):
        return obj
    source: Any = Import(obj)
    try:
        elsewhere = obj.__dlpack_device__()[0] != capsules.CPU[0]
        data = np.from_dlpack(source, device="cpu", copy=copy) if elsewhere else np.from_dlpack(source)
    except (BufferError, RuntimeError, TypeError) as error:
        raise refusal_to_take(obj, error) from None
    return data if source.dtype is None else data.view(source.dtype)


def refusal_to_take(obj: Any, error: Exception) -> ArgumentError:
    return ArgumentError(f"Cannot take this {type(obj).__name__} through DLPack: {error}")


def footprints(values: Sequence[Any]) -> list[Any]:
    """`values`, with each region as an ndarray that overlaps the others as it does. Never read them."""
    bases: dict[object, int] = {}

    def footprint(x: Region) -> Array:
        allocation, layout = x.storage._allocation, x.layout
        if allocation.shared and is_addressable(x):
            return memory_of(x)
        # What is not shared gets a made-up address, far from the others and from real ones.
        base = allocation.address() if allocation.shared else bases.setdefault(allocation, 1 << 61 | len(bases) << 50)
        if BITS[x.dtype] < 8:
            return as_strided(
                _at(base + x.storage.offset, np.dtype(np.uint8)), x.layout.shape, [s // 2 for s in layout.strides]
            )
        width = x.dtype.itemsize
        first = _at(base + x.storage.offset + layout.offset * width, np.dtype(f"V{width}"))
        return as_strided(first, x.layout.shape, [stride * width for stride in layout.strides])

    return [footprint(value) if isinstance(value, Region) else value for value in values]


def _at(address: int, dtype: DType) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * dtype.itemsize).from_address(address)), dtype)

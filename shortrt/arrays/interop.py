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
from shortrt.hal import copies, recording
from shortrt.layout import is_broadcast

# DLPack's codes for the types that NumPy does not know. They pass through NumPy as unsigned integers.
_UNSIGNED = 1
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
_CPU = (1, 0)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    """The `dtype.code` field of the tensor in a capsule."""
    name, word = _capsule_name(capsule), ctypes.sizeof(ctypes.c_void_p)
    tensor = 16 + 2 * word if name == b"dltensor_versioned" else 0  # after the version, context, deleter and flags
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + tensor + word + 12)  # data, device, ndim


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
    if in_place and min(x.layout.strides, default=0) < 0 and not _takes_negative_strides(request):
        if copy is not None:
            raise BufferError("A reversed view cannot be shared with this library. Allow a copy.")
        in_place = False
    memory = exposed(x, BufferError) if in_place else read(x)
    if x.dtype not in _CODES:
        return memory.__dlpack__(**request)
    capsule = memory.view(f"u{x.dtype.itemsize}").__dlpack__(**request)
    _type_code(capsule).value = _CODES[x.dtype]
    return capsule


def _takes_negative_strides(request: Mapping[str, Any]) -> bool:
    """NumPy does, and PyTorch aborts the process on them.

    The protocol does not say who asks. But NumPy passes every keyword, and PyTorch only those that are not None.
    """
    return any(name in request and request[name] is None for name in ("dl_device", "copy"))


class _Import:
    """Another library's tensor, disguised so that NumPy takes it whatever its type."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.dtype: DType | None = None

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self.source.__dlpack__(**request)
        code = _type_code(capsule)
        self.dtype = next((dtype for dtype, known in _CODES.items() if known == code.value), None)
        if self.dtype is not None:
            code.value = _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self.source.__dlpack_device__()


def host_tensor(obj: Any, copy: bool | None = None) -> Array:
    """An object that has `__dlpack__`, as an ndarray."""
    if isinstance(obj, np.ndarray):
        return obj
    source: Any = _Import(obj)
    try:
        elsewhere = obj.__dlpack_device__()[0] != _CPU[0]
        data = np.from_dlpack(source, device="cpu", copy=copy) if elsewhere else np.from_dlpack(source)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"Cannot take this {type(obj).__name__} through DLPack: {error}") from None
    return data if source.dtype is None else data.view(source.dtype)


def footprints(values: Sequence[Any]) -> list[Any]:
    """`values`, with each region as an ndarray that overlaps the others as it does. Never read them."""
    bases: dict[object, int] = {}

    def footprint(x: Region) -> Array:
        allocation, layout = x.storage._allocation, x.layout
        if allocation.shared and is_addressable(x):
            return memory_of(x)
        # Made-up addresses, far from each other and from real ones.
        base = bases.setdefault(allocation, 1 << 60 | len(bases) << 50)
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

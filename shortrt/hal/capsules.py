"""What lies in a DLPack capsule."""

import ctypes
import sys
from typing import Any

CPU = (1, 0)  # a device's type and number
UNSIGNED = 1  # the code of a type
_IS_COPIED = 2  # a flag


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


class _Bytes(ctypes.Structure):
    """An unversioned tensor of one axis, and then the length of that axis."""

    _fields_ = (
        ("tensor", Tensor),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("length", ctypes.c_int64),
    )


_UNVERSIONED, _VERSIONED = b"dltensor", b"dltensor_versioned"
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_LIBC = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", _LIBC))


def tensor_in(capsule: Any) -> Tensor:
    """Its fields can be changed. It is valid until its deleter is called."""
    name = _name(capsule)
    return Tensor.from_address(_pointer(capsule, name) + (_Versioned.tensor.offset if name == _VERSIONED else 0))


def mark_as_copied(capsule: Any) -> None:
    if _name(capsule) == _VERSIONED:
        _Versioned.from_address(_pointer(capsule, _VERSIONED)).flags |= _IS_COPIED


def _for_iree(managed: _Bytes, address: int, nbytes: int, deleter: Any) -> Any:
    """IREE calls the deleter on any thread, also at exit. So that is a function of C's, and not of Python's."""
    place = ctypes.addressof(managed)
    managed.tensor = Tensor(address, ndim=1, code=UNSIGNED, bits=8, lanes=1, shape=place + _Bytes.length.offset)
    managed.deleter, managed.length = ctypes.cast(deleter, ctypes.c_void_p), nbytes
    return _new(place, _UNVERSIONED, None)


def bytes_at(address: int, nbytes: int) -> Any:
    """A capsule for IREE, which does not keep that memory alive."""
    managed = _Bytes.from_address(_calloc(1, ctypes.sizeof(_Bytes)))
    return _for_iree(managed, address, nbytes, _LIBC.free)


class Loan:
    """Memory that IREE is given again and again, and whether it still has it. Keep this alive while it does.

    The deleter is `time`, which writes to where its argument points: over the first field, which is the address.
    """

    def __init__(self, address: int, nbytes: int) -> None:
        self._address, self._nbytes, self._managed = address, nbytes, _Bytes()

    @property
    def is_out(self) -> bool:
        return bool(self._managed.tensor.data == self._address)

    def capsule(self) -> Any:
        return _for_iree(self._managed, self._address, self._nbytes, _LIBC.time)

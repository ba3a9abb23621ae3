"""Reading and setting the variables of the stand-in that this process has open."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from standins.building import LIBRARIES

WIDTHS = (1, 2, 4, 8, 16)


class Launch(NamedTuple):
    """What all the threads of one launch did. Bytes are those of global memory."""

    kernel: str
    loaded: dict[int, int]  # bytes, by the width of the load
    stored: int
    fma: int  # multiply-adds of floats in `fma` and `mad`
    mul: int  # products of floats that are not fused with a sum
    mma: int  # multiply-adds in matrix instructions


class _Counts(ctypes.Structure):
    """As in machine/machine.h."""

    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("loaded", ctypes.c_long * len(WIDTHS)),
        *((name, ctypes.c_long) for name in ("stored", "fma", "mul", "mma")),
    )


def knob(name: str, driver: str = "cuda") -> ctypes.c_long:
    return ctypes.c_long.in_dll(ctypes.CDLL(LIBRARIES[driver]), f"standin_{name}")


@contextmanager
def counting() -> Iterator[list[Launch]]:
    """After the block, the list has every launch on `cuda` that ended within it. So wait for the results there."""
    launches: list[Launch] = []
    knob("counting").value = 1
    try:
        yield launches
    finally:
        knob("counting").value = 0
        library, counts = ctypes.CDLL(LIBRARIES["cuda"]), _Counts()
        while library.standin_take_counts(ctypes.byref(counts)):
            loaded = dict(zip(WIDTHS, counts.loaded, strict=True))
            launches.append(Launch(counts.kernel.decode(), loaded, counts.stored, counts.fma, counts.mul, counts.mma))

"""What a program holds besides its code, gathered while that is written: kernels, weights and possible faults."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shortrt.compiler.backend.arena import ALIGNMENT
from shortrt.dtypes import BITS, Array, pack_nibbles
from shortrt.kernels.language.executables import Function, as_function
from shortrt.kernels.language.kernel import Kernel

_LARGEST_SEGMENT = 1 << 30  # bytes, unless one weight is larger. A GPU limits the size of a buffer.


def as_stored(array: Array) -> Array:
    """With the bytes that a device holds, in row-major order."""
    return pack_nibbles(array) if BITS[array.dtype] == 4 else array


@dataclass
class Segment:
    """Arrays that follow one another in one buffer, each at an aligned offset."""

    arrays: list[tuple[int, Array]] = field(default_factory=list)
    nbytes: int = 0

    @staticmethod
    def of(data: Array | bytes) -> "Segment":
        (segment := Segment()).add(np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data)
        return segment

    def add(self, data: Array) -> int:
        self.arrays.append((offset := self.nbytes, data))
        self.nbytes += -(-max(data.nbytes, 1) // ALIGNMENT) * ALIGNMENT
        return offset


@dataclass
class Contents:
    functions: dict[str, Function] = field(default_factory=dict)  # by name
    segments: list[Segment] = field(default_factory=list)
    parameters: dict[str, int] = field(default_factory=dict)  # the bytes of each, by its key
    faults: list[str] = field(default_factory=list)
    dispatches: list[dict[str, Any]] = field(default_factory=list)  # each one's `name` and account
    layers: list[str] = field(default_factory=list)  # the kernel of each dispatch that is a layer's
    _written: dict[Kernel, Function] = field(default_factory=dict)
    _numbers: dict[str, int] = field(default_factory=dict)

    def function(self, kernel: Kernel) -> tuple[int, Function]:
        """A kernel's code, and its number among the program's."""
        if kernel not in self._written:
            self._written[kernel] = as_function(kernel)
        function = self.functions.setdefault(self._written[kernel].name, self._written[kernel])
        return self._numbers.setdefault(function.name, len(self._numbers)), function

    def weight(self, data: Array) -> tuple[int, int]:
        """The segment in which some bytes will lie, and their offset."""
        if not self.segments or self.segments[-1].nbytes + data.nbytes > _LARGEST_SEGMENT:
            self.segments.append(Segment())
        return len(self.segments) - 1, self.segments[-1].add(data)

    def fault(self, message: str) -> int:
        """The status that stands for it."""
        if message not in self.faults:
            self.faults.append(message)
        return self.faults.index(message) + 1

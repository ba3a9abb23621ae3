"""What a function is given in place of its arguments while it is recorded."""

from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from shortrt.errors import ArgumentError
from shortrt.hal.allocation import Allocation
from shortrt.hal.backend import Backend
from shortrt.hal.events import Event
from shortrt.hal.faults import Failure

NO_VALUES = "This is a stand-in from record(), with no values. Use what a replay returns."


class Placeholder(Allocation):
    """The memory of a stand-in array. DeviceArrays over it make views as usual, and any real use of one raises."""

    def __init__(self, device: Backend, nbytes: int, tag: str, recorder: object) -> None:
        super().__init__(device, None, 0, "")
        self.size = nbytes
        self.tag = tag
        self.recorder = recorder
        self.writer = Event("record()", None, (), False, None)
        self.writer.done = True
        self.writer.failure = Failure(NO_VALUES)
        del self.buffer

    @cached_property
    def buffer(self) -> NoReturn:
        raise ArgumentError(NO_VALUES)


class Unknown:
    """A scalar or a list that only a replay will know. Like the real thing, it takes the dtype that it is used as."""

    _stands_in = True

    def __init__(self, tag: str, example: Any, recorder: object) -> None:
        self.tag = tag
        self.example = example
        self.recorder = recorder
        self.dtype = np.asarray(example).dtype

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ArgumentError(
            f"{self.tag!r} has another value in every replay, so a recording cannot compute with it, "
            "index with it or branch on it.\n"
            "Pass it to a program as it is, or work out what you need before the replay and make that an argument."
        )

    def __repr__(self) -> str:
        return f"<{self.tag}, a stand-in from record()>"


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift divmod"
_OTHERS = "bool int float complex index round neg pos abs invert hash eq ne lt le gt ge iter len getitem array"
for _name in (*_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split()), *_OTHERS.split()):
    setattr(Unknown, f"__{_name}__", Unknown._refuse)

"""Calling a build in a process of its own, where a crash is a finding and not the end of the user's program."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from shortrt.arrays.creation import asarray
from shortrt.checking.judging import Run
from shortrt.dtypes import Array
from shortrt.execution.code import Code
from shortrt.execution.function import caller_of, flat_call
from shortrt.execution.isolation import Remote
from shortrt.execution.program import Program, main_functions
from shortrt.hal.device import Device, as_device
from shortrt.hal.modules import Module

SECONDS = 600  # for one call


@contextmanager
def running(program: Path | bytes, device: Device | str) -> Iterator[Run]:
    """Raises if the program does not load on the device."""
    with tempfile.TemporaryDirectory(prefix="shortrt-check-") as folder:
        path = program if isinstance(program, Path) else Path(folder, "program.vmfb")
        if isinstance(program, bytes):
            path.write_bytes(program)
        with Remote(Build, path, device, seconds=SECONDS) as build:
            build.start()
            yield partial(build.call, "run")


class Build:
    def __init__(self, path: Path, device: Device | str) -> None:
        self._code = Code(as_device(device), [Module.open(path)], {})
        self._program: Program | None = Program(self._code)

    def run(self, feed: Sequence[Array]) -> list[Array]:
        """The results, then the inputs that it wrote. With state, those of a second call after a fresh start."""
        self._program = self._program or Program(self._code)
        (function,) = main_functions(self._program)
        inputs, is_stateful = function.signature.inputs, caller_of(function).signature.stateful
        program, self._program = self._program, None if is_stateful else self._program
        for _ in range(1 + is_stateful):
            pairs = list(zip(inputs, feed, strict=True))
            arguments = [asarray(x, device=program.device) if port.written else x for port, x in pairs]
            results = flat_call(function)(*arguments)
        returned = () if results is None else results if isinstance(results, tuple) else (results,)
        written = [x for port, x in zip(inputs, arguments, strict=True) if port.written]
        return [np.array(x) for x in (*returned, *written)]

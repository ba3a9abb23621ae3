"""Run IREE programs from Python: device arrays, free views, and calls that order themselves."""

import importlib
from typing import TYPE_CHECKING, Any

from shortrt.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from shortrt.arrays.array import DeviceArray
    from shortrt.arrays.blocked import pack, unpack
    from shortrt.arrays.creation import asarray, empty, from_dlpack, full, zeros
    from shortrt.arrays.tiling import tiles
    from shortrt.errors import ArgumentError, CompileError, DeviceError, Error, LoadError
    from shortrt.execution.barriers import no_barrier, read_barrier, write_barrier
    from shortrt.execution.command import Command, record
    from shortrt.execution.function import Function
    from shortrt.execution.program import Program
    from shortrt.hal.device import Device, device, devices
    from shortrt.hal.storage import Storage
    from shortrt.layout import BlockedLayout, Layout, OffsetCalculator
    from shortrt.llm.model import LanguageModel
    from shortrt.loading import compile, load, loads
    from shortrt.tools.batch import batch
    from shortrt.tools.check import check
    from shortrt.tools.compare import compare

# Each name is imported on first use, so that `shortrt --help` loads neither IREE nor NumPy.
_HOMES = {
    "arrays.array": "DeviceArray",
    "arrays.blocked": "pack unpack",
    "arrays.creation": "asarray empty from_dlpack full zeros",
    "arrays.tiling": "tiles",
    "errors": "ArgumentError CompileError DeviceError Error LoadError",
    "execution.barriers": "no_barrier read_barrier write_barrier",
    "execution.command": "Command record",
    "execution.function": "Function",
    "execution.program": "Program",
    "hal.device": "Device device devices",
    "hal.storage": "Storage",
    "layout": "BlockedLayout Layout OffsetCalculator",
    "llm.model": "LanguageModel",
    "loading": "compile load loads",
    "tools.batch": "batch",
    "tools.check": "check",
    "tools.compare": "compare",
}

__all__ = [
    "ArgumentError", "BlockedLayout", "Command", "CompileError", "Device", "DeviceArray", "DeviceError", "Error",
    "Function", "LanguageModel", "Layout", "LoadError", "OffsetCalculator", "Program", "Storage", "asarray", "batch",
    "check", "compare", "compile", "device", "devices", "empty", "from_dlpack", "full", "load", "loads", "no_barrier",
    "pack", "read_barrier", "record", "tiles", "unpack", "write_barrier", "zeros",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = value = getattr(importlib.import_module(f"shortrt.{home}"), name)
                return value
        raise AttributeError(f"module 'shortrt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

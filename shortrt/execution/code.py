"""What the instances of a program share."""

from collections.abc import Sequence
from typing import Any

from shortrt.execution.parameters import Given, resolve
from shortrt.hal.device import Device, backend_of
from shortrt.hal.modules import Module
from shortrt.hal.parameters import aligned
from shortrt.hal.weights import Weights


class Code:
    """A program's modules and weights."""

    def __init__(self, device: Device, modules: Sequence[Module], parameters: Given, mmap: bool = False) -> None:
        self.device = device
        self.backend = backend_of(device)
        self.modules = modules
        self.repeatable = False  # whether each instance draws the same random numbers, so that builds can be compared
        self._mmap = mmap
        scopes = resolve(parameters, modules, mmap)
        is_mapped = any(entry.file is not None for entries in scopes.values() for entry in entries.values())
        scopes = aligned(scopes)
        # A pickle holds the weights themselves, since their files may have changed by then. Mapped ones do not.
        self._pickled_parameters = parameters if is_mapped else scopes
        needs_weights = any("io_parameters" in module.info.modules for module in modules)
        self.weights = Weights(self.backend, scopes) if needs_weights else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.device, self.modules, self._pickled_parameters, self._mmap)

"""What the instances of a program share."""

from collections.abc import Sequence
from typing import Any

from shortrt.execution.parameters import Given, resolve
from shortrt.hal.device import Device, backend_of
from shortrt.hal.modules import Module
from shortrt.hal.parameters import providers
from shortrt.hal.weights import Weights


class Code:
    """A program's modules and weights."""

    def __init__(self, device: Device, modules: Sequence[Module], parameters: Given) -> None:
        self.device = device
        self.backend = backend_of(device)
        self.modules = modules
        self.parameters = parameters
        served = providers(resolve(parameters, modules))
        self.weights = (
            Weights(self.backend, served) if any("io_parameters" in m.info.modules for m in modules) else None
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.device, self.modules, self.parameters)

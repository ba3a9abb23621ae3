"""Calls of Vulkan code that has no loads and stores of 8 or 16 bits, as with IREE's default target.

It reaches small elements through 32-bit words. IREE binds a tensor by its exact length, so the last word of one that is
not whole words lies out of bounds: it reads as zero, and what is written to it is lost.
"""

from math import prod
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.dtypes import BITS, DType, describe
from shortrt.errors import ArgumentError
from shortrt.execution.arguments import bind
from shortrt.execution.barriers import Barrier
from shortrt.execution.caller import Caller
from shortrt.execution.signature import Signature
from shortrt.hal.modules import Context


def caller_class(context: Context, signature: Signature) -> type[Caller]:
    tensors = [value for value in (*signature.inputs, *signature.outputs) if value.kind != "scalar"]
    may_be_small = any(value.dtype is None or BITS[value.dtype] < 32 for value in tensors)
    return WholeWordCaller if context.emulated_widths and may_be_small else Caller


class WholeWordCaller(Caller):
    """Refuses the arguments and results that such code would cut short."""

    has_short_path = False

    def call(self, /, *args: Any, **named: Any) -> Any:
        for declared, given in zip(self.inputs, bind(self.signature, args, named), strict=True):
            given = given.value if isinstance(given, Barrier) else given
            given = getattr(given, "example", given)  # a stand-in from record()
            if not isinstance(given, DeviceArray):
                given = declared.check(given)
            if isinstance(given, DeviceArray | np.ndarray):
                self._check(declared.what, given.dtype, given.shape)
        results = super().call(*args, **named)
        for at, result in enumerate(results if isinstance(results, tuple) else [results]):
            if isinstance(result, DeviceArray):
                self._check(f"{self.entry.label}: result {at}", result.dtype, result.shape)
        return results

    def _check(self, what: str, dtype: DType, shape: tuple[int, ...]) -> None:
        if max(BITS[dtype], 8) in self.open_context().emulated_widths and prod(shape) * BITS[dtype] % 32:
            raise ArgumentError(
                f"{what} is {describe(dtype, shape)}, but the program was compiled for a Vulkan target that can only "
                "reach whole words of 4 bytes.\nPad it, or compile the program again with --target=vulkan."
            )

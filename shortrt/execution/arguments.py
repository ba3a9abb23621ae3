"""Checking a call's arguments against its signature, before the device sees any of them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.creation import borrowed
from shortrt.arrays.values import as_numbers, convert
from shortrt.dtypes import BITS, DType, as_dtype, describe, kind, spell
from shortrt.errors import ArgumentError
from shortrt.execution.barriers import Barrier
from shortrt.execution.handles import is_direct, view_ref
from shortrt.execution.signature import Signature, is_pytorchs
from shortrt.hal import recording
from shortrt.hal.allocation import ALIGNMENT
from shortrt.hal.backend import Backend
from shortrt.hal.gpu_sharing import lies_on
from shortrt.hal.storage import Storage
from shortrt.layout import is_broadcast

_LITERALS = (int, float, complex, list, tuple, range, np.generic)
SPREAD = "To pass the items of a dict by name, write program(**inputs)."


def bind(signature: Signature, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments in order."""
    inputs = signature.inputs
    names = [value.name for value in inputs]
    if unknown := [name for name in named if name not in names]:
        problem = f"has no argument named {unknown[0]!r}"
    elif twice := [name for name in names[: len(args)] if name in named]:
        problem = f"got the argument {twice[0]!r} twice"
    elif len(args) + len(named) != len(inputs):
        problem = f"takes {len(inputs)} argument{'s' * (len(inputs) != 1)}, but got {len(args) + len(named)}"
        if missing := [repr(name) for name in names[len(args) :] if name and name not in named]:
            problem += f"; it lacks {', '.join(missing)}"
    else:
        return (*args, *(named[str(name)] for name in names[len(args) :]))
    remedy = f" {SPREAD}" if args and isinstance(args[0], Mapping) else ""
    raise ArgumentError(f"{signature.name}() {problem}.\nIts signature is {signature}.{remedy}")


@cache
def array_type(device: Backend, kind: str, dtype: DType | None, shape: object, only_read: bool) -> object:
    """One object for each type of array, so that a check is one `is`."""
    return object()


class Input:
    """One input of a function, and the check of what is passed for it."""

    def __init__(self, signature: Signature, at: int, device: Backend) -> None:
        self.value = value = signature.inputs[at]
        self.device, self._signature = device, signature
        self.what = f"{signature.name}(): argument {repr(value.name) if value.name else at}"
        # An array whose `_type` is this has passed the check, and can be handed to the VM as it is.
        self.type = array_type(device, value.kind, value.dtype, value.shape, value.effect == "read")
        # An ndarray of this dtype needs no repacking.
        self.host_dtype = (
            value.dtype if value.kind == "tensor" and value.dtype is not None and BITS[value.dtype] >= 8 else None
        )
        # Where an argument must start, to be passed as it is. A GPU has rules of its own for what it binds.
        self.alignment = ALIGNMENT
        if signature.unaligned and device.is_cpu and self.host_dtype is not None:
            self.alignment = self.host_dtype.itemsize
        fixed = [axis for axis, size in enumerate(value.shape or ()) if size is not None]
        self._fixed_of: Callable[[tuple[Any, ...]], object] = itemgetter(*fixed) if fixed else itemgetter(slice(0))
        self._rank = None if value.shape is None else len(value.shape)
        self._fixed = self._fixed_of(value.shape or ())
        self._range = range(0)
        if value.dtype is not None and kind(value.dtype) in "iu" and BITS[value.dtype] >= 8:
            self._range = range(np.iinfo(value.dtype).min, np.iinfo(value.dtype).max + 1)

    def check(self, argument: Any) -> Any:
        """The argument as a DeviceArray, Storage, Barrier, ndarray, list, bytes, None or number for the VM."""
        kind = self.value.kind
        if kind == "scalar":
            return self.scalar(argument)
        if type(argument) is DeviceArray:
            if argument._type is not self.type:
                self._admit(argument)
            return argument
        if type(argument) is np.ndarray and argument.dtype is self.host_dtype:
            shape = argument.shape
            if len(shape) == self._rank and self._fixed_of(shape) == self._fixed:
                return argument
        inner = argument.value if type(argument) is Barrier else argument
        if isinstance(inner, DeviceArray | Storage):
            self._check_resident(inner)
            return argument
        if argument is None and self.value.dtype is None:
            return None
        if kind == "list":
            return self._list(argument)
        if kind == "bytes" and isinstance(argument, bytes | bytearray | memoryview | str):
            return argument.encode() if isinstance(argument, str) else bytes(argument)
        if kind == "bytes":
            raise self._error(type(argument).__name__, "")
        if not self.device.is_cpu and kind == "tensor" and lies_on(argument, self.device) and not recording.current():
            array = borrowed(argument, self.device)
            return self.check(array if self.value.effect == "read" else array.copy())  # the tensor is never changed
        return self._host_array(argument)

    def _admit(self, array: DeviceArray) -> None:
        self._check_resident(array)
        allocation = array._allocation
        usable = (
            allocation.origin
            and self.value.kind != "buffer"
            and (self.value.effect == "read" or not allocation.read_only)
        )
        if usable and (array._type or is_direct(array)):
            view_ref(array)
            array._type, array._memory = self.type, None

    def scalar(self, argument: Any) -> int | float:
        """A scalar as the VM holds it, which turns a number of the wrong kind into 0 and wraps one too large."""
        value = self.value
        assert value.dtype is not None
        if type(argument) is int and argument in self._range:
            return argument - (argument >> 63 > 0) * (1 << 64)
        if type(argument) is float and value.code in "fF" and -6e4 < argument < 6e4 and value.dtype.itemsize > 2:
            return argument
        if isinstance(argument, Barrier | Storage) or np.ndim(as_numbers(argument, self.what)):
            found = (
                type(argument).__name__ if not hasattr(argument, "dtype") else describe(argument.dtype, argument.shape)
            )
            raise self._error(found, "Pass a single number.")
        number = convert(argument, value.dtype, self.what)
        if value.code in "fF":
            return float(number)
        if kind(value.dtype) == "f":  # the VM carries a narrow float as its bits
            number = number.view(f"u{number.itemsize}")
        return int(number) - (int(number) >> 63 > 0) * (1 << 64)

    def _host_array(self, argument: Any) -> Any:
        value = self.value
        if isinstance(argument, Mapping):
            raise self._error(f"a {type(argument).__name__}", SPREAD)
        if hasattr(argument, "_stands_in"):
            raise self._error("a scalar that is being recorded", "Give record() a 0-d array as its example.")
        if isinstance(argument, _LITERALS) and value.dtype is not None:
            array = convert(argument, value.dtype, self.what)
        elif isinstance(argument, bytes | bytearray) and value.kind == "buffer":
            array = np.frombuffer(argument, np.uint8)
        elif value.kind == "buffer" and not isinstance(argument, np.ndarray):
            raise self._error(type(argument).__name__, "Pass a Storage, an array or bytes.")
        else:
            array = as_numbers(argument, self.what)
        try:
            dtype = as_dtype(array.dtype)
        except ArgumentError as error:
            raise ArgumentError(f"{self.what}: {error}") from None
        self._check_type(dtype, array.shape, resident=False)
        return array

    def _check_resident(self, argument: DeviceArray | Storage) -> None:
        value, allocation = self.value, argument._allocation
        if allocation.device is not self.device and allocation.origin:
            raise ArgumentError(
                f"{self.what} is on {allocation.device}, but the program is on {self.device}.\n"
                "Move it with .to(program.device)."
            )
        if value.kind in ("list", "bytes"):
            raise self._error(type(argument).__name__, "")
        if isinstance(argument, Storage):
            if value.kind == "tensor":
                raise self._error("a Storage", "Give it a type with DeviceArray(storage, shape, dtype).")
        else:
            self._check_type(argument.dtype, argument._layout.shape, resident=True)
        if value.effect == "write":
            if allocation.read_only:
                raise ArgumentError(f"{self.what} is written, but shares read-only host memory.\nPass a .copy().")
            if isinstance(argument, DeviceArray) and is_broadcast(argument._layout):
                raise ArgumentError(f"{self.what} is written, but is a broadcast view.\nPass a .copy().")

    def _check_type(self, dtype: DType, shape: tuple[int, ...], resident: bool) -> None:
        wanted, sizes = self.value.dtype, self.value.shape
        if wanted is None or sizes is None:
            return
        if len(shape) != self._rank or self._fixed_of(shape) != self._fixed:
            batched = len(shape) + 1 == len(sizes) and sizes[0] in (None, 1)
            fix = "Add the leading axis with x[None]." if batched else "Pass an array of that shape."
            if len(shape) == self._rank and is_pytorchs(self._signature):
                fix += " To let an axis vary, load the module with dynamic_shapes=, as torch.export.export takes it."
        elif dtype == wanted:
            return
        elif self.value.signless and kind(dtype) == "u" and BITS[dtype] == BITS[wanted]:
            method = "bitcast" if resident else "view"
            fix = f"If the program treats its bits as unsigned, pass .{method}({spell(wanted)})."
        else:
            fix = f"Convert it with .astype({spell(wanted)})."
        raise self._error(describe(dtype, shape), fix)

    def _list(self, items: Any) -> list[Any]:
        if not isinstance(items, list | tuple):
            raise self._error(type(items).__name__, "")
        return [self._item(item) for item in items]

    def _item(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return self._list(item)
        if isinstance(item, int):
            return int(convert(item, np.dtype(np.int64), self.what))
        if isinstance(item, DeviceArray | Storage):
            if item.device is not self.device.public:
                raise ArgumentError(f"{self.what} holds data on {item.device}, but the program is on {self.device}.")
            return item
        return item if item is None or isinstance(item, float) else as_numbers(item, self.what)

    def _error(self, found: str, fix: str) -> ArgumentError:
        return ArgumentError(f"{self.what} must be {self.value.type}, but got {found}.\n{fix}".strip())


def check_axes(signature: Signature, inputs: Sequence[Input], arguments: Sequence[Any]) -> None:
    """Kernels trust dynamic axes to agree, and run out of bounds if they do not."""

    def size(at: int, axis: int) -> int:
        array: Any = arguments[at].value if type(arguments[at]) is Barrier else arguments[at]
        return int(array.shape[axis])

    for (first, first_axis), *others in signature.equal_axes:
        for at, axis in others:
            if size(at, axis) != size(first, first_axis):
                raise ArgumentError(
                    f"{inputs[at].what} must have {size(first, first_axis)} elements on axis {axis}, as "
                    f"{inputs[first].what.partition(': ')[2]} has on axis {first_axis}, but has {size(at, axis)}.\n"
                    "Pad or slice them to the same size."
                )

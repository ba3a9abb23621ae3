"""Handing checked arguments to the VM: as they are where possible, else through a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray, uploaded, wrap
from shortrt.arrays.interop import footprints
from shortrt.errors import ArgumentError
from shortrt.execution.arguments import Input
from shortrt.execution.barriers import Barrier
from shortrt.execution.handles import exact_storage, is_direct, view_ref
from shortrt.hal.modules import null_ref
from shortrt.hal.runtime import ValueList, rt
from shortrt.hal.spans import buffer, scratch
from shortrt.hal.storage import Storage
from shortrt.layout import Layout, is_broadcast

_BYTE = np.dtype(np.uint8)


class Passed:
    """One array on its way through a call."""

    __slots__ = ("access", "array", "before", "effect", "home", "input", "private", "raw")

    def __init__(self, input: Input, argument: Any) -> None:
        access = None
        effect: str = input.value.effect
        if type(argument) is Barrier:
            argument, access = argument
        self.input = input
        self.raw = input.value.kind == "buffer" or isinstance(argument, Storage)  # passed as a bare buffer
        self.home: DeviceArray | None = None  # the caller's array, if the call's writes belong in it
        self.before: DeviceArray | None = None  # see `_separate`
        self.private = False  # whether it must be copied even if it could be passed as it is
        if isinstance(argument, Storage):
            argument = as_bytes(argument)
        elif not isinstance(argument, DeviceArray):
            argument, effect = uploaded(input.device, argument, "an argument"), "host"
        self.array: DeviceArray = argument  # what the VM gets
        if effect == "unknown":
            if access == "read":
                effect = "read"
            elif argument._allocation.read_only or is_broadcast(argument._layout):
                effect = "clobber"
        if effect == "clobber":
            self.private = True
        elif effect in ("write", "unknown"):
            self.home = argument
        self.effect = effect
        self.access = access or ("read" if self.home is None else "write")


def as_bytes(storage: Storage) -> DeviceArray:
    return wrap(storage._allocation, storage.offset, Layout(storage.nbytes), _BYTE)


def gathered(array: DeviceArray) -> DeviceArray:
    copy = wrap(scratch(array._allocation.device, array.nbytes)._allocation, 0, Layout(array.shape), array.dtype)
    copy.copy_from(array)
    return copy


class Marshalled:
    """The arguments of one call. Make it, lock `touched()`, then `stage`, invoke and `write_back`."""

    __slots__ = ("arrays", "values")

    def __init__(self, inputs: Sequence[Input], arguments: Sequence[Any]) -> None:
        self.arrays: list[Passed] = []
        self.values = list(map(self._take, inputs, arguments))
        if len(self.arrays) > 1 and any(passed.home is not None for passed in self.arrays):
            for written, near in zip(self.arrays, neighbours([passed.array for passed in self.arrays]), strict=True):
                if written.home is not None:
                    self._separate(written, [self.arrays[at] for at in near])

    def _take(self, input: Input, argument: Any) -> Any:
        if type(argument) is list:
            return [self._take(input, item) for item in argument]
        if argument is None or isinstance(argument, int | float | bytes):
            return argument
        self.arrays.append(passed := Passed(input, argument))
        return passed

    def _separate(self, written: Passed, others: list[Passed]) -> None:
        """As in NumPy, a call sees its other arguments as they were before it wrote this one."""
        for other in others:
            if other.private or not share_memory(written.array, other.array):
                continue
            if written.effect == other.effect == "write":
                raise ArgumentError(
                    f"{written.input.what} and {other.input.what.partition(': ')[2]} are both written, "
                    "but share memory.\nPass separate arrays."
                )
            if written.effect == "write" or other.home is None:
                other.private, other.home = True, None
            elif not is_direct(written.array):
                # Either might be written. Writing back a copy that was not would undo the write to the other.
                written.before = written.array

    def touched(self) -> tuple[list[Storage], list[Storage]]:
        reads, writes = list[Storage](), list[Storage]()
        for passed in self.arrays:
            if passed.effect != "host":
                (writes if passed.home is not None else reads).append(passed.array.storage)
        return reads, writes

    def stage(self) -> tuple[Any, list[Storage], list[Storage]]:
        """The VM's argument list, and the memory to order the call by as read and as written."""
        reads, writes = [], []
        for passed in self.arrays:
            if passed.private or not is_direct(passed.array, passed.input.alignment):
                if passed.before is not None:
                    passed.before = gathered(passed.array)
                passed.array = gathered(passed.array)
                writes.append(passed.array.storage)
            elif passed.effect == "host" or (passed.access == "write" and not passed.array._allocation.read_only):
                writes.append(passed.array.storage)
            elif passed.access != "no" or passed.array._allocation.uncommitted:
                reads.append(passed.array.storage)
        return _value_list(self.values), reads, writes

    def write_back(self) -> None:
        changed = []
        for passed in self.arrays:
            if passed.home is None or passed.array is passed.home:
                continue
            if passed.before is None or passed.before.numpy().tobytes() != passed.array.numpy().tobytes():
                changed.append((passed.home, passed.array))
        for home, copy in changed:
            home.copy_from(copy)


def neighbours(arrays: Sequence[DeviceArray]) -> list[list[int]]:
    """For each array, the places of those whose range of bytes meets its own. Only those can share memory with it."""
    homes: dict[object, list[int]] = {}
    for at, array in enumerate(arrays):
        homes.setdefault(array._allocation.shared or array._allocation, []).append(at)
    found: list[list[int]] = [[] for _ in arrays]
    for home, places in homes.items():
        if len(places) > 1:
            starts = {
                at: arrays[at].storage.offset + (home is True and arrays[at]._allocation.address()) for at in places
            }
            open_: list[int] = []
            for at in sorted(places, key=starts.__getitem__):
                open_ = [other for other in open_ if starts[other] + arrays[other].storage.nbytes > starts[at]]
                for other in open_:
                    found[other].append(at)
                found[at] += open_
                open_.append(at)
    return list(map(sorted, found))


def share_memory(a: DeviceArray, b: DeviceArray) -> bool:
    if a._allocation is not b._allocation and not a._allocation.shared:
        return False
    if not a.storage._overlaps(b.storage):
        return False
    if a.is_contiguous and b.is_contiguous:
        return bool(a.size and b.size) and exact_storage(a)._overlaps(exact_storage(b))
    try:
        first, second = footprints([a._region(), b._region()])
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _value_list(values: Sequence[Any]) -> Any:
    result = ValueList(len(values) + 2)
    for value in values:
        if type(value) is Passed:
            result.push_ref(buffer(exact_storage(value.array)) if value.raw else view_ref(value.array))
        elif isinstance(value, int):
            result.push_int(value)
        elif isinstance(value, float):
            result.push_float(value)
        elif isinstance(value, list):
            result.push_list(_value_list(value))
        elif value is None:
            result.push_ref(null_ref())
        else:
            data = rt.VmBuffer(len(value))
            memoryview(data)[:] = value
            result.push_ref(data)
    return result

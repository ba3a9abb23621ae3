"""IREE's bindings, the process's one VM instance, and its status messages made readable."""

import ctypes
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from iree.runtime import _binding

_T = TypeVar("_T")

rt: Any = _binding
ValueList: Any = rt.VmVariantList
BufferView: Any = rt.HalBufferView

# What the bindings raise for a failed status, depending on its code.
FAILURES = (RuntimeError, ValueError, IndexError)


def pin(value: _T) -> _T:
    """Keep `value` alive for good.

    A device must outlive its buffers and semaphores, and the interpreter tears down in no fixed order.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


rt.disable_leak_checker()  # it would report what is pinned
INSTANCE = pin(rt.VmInstance())


def value_list(values: Sequence[Any]) -> Any:
    """Integers and references as the VM takes them, with room for two fences."""
    result = ValueList(len(values) + 2)
    for value in values:
        if isinstance(value, int):
            result.push_int(value)
        else:
            result.push_ref(value)
    return result


def python_module(name: str, functions: Mapping[str, tuple[str, Callable[..., Any]]]) -> Any:
    """A VM module of Python functions, each given with its calling convention."""
    interface = rt.PyModuleInterface(name, lambda _: None)
    for export, (convention, function) in functions.items():
        interface.export(export, convention, lambda _state, *arguments, function=function: function(*arguments))
    return interface.create()


def reason(error: BaseException) -> str:
    """What went wrong, without IREE's source positions and VM backtrace."""
    text = str(error)
    if re.search(r"raised from Python module.*^KeyboardInterrupt", text, re.S | re.M):  # Ctrl-C came during our own
        raise KeyboardInterrupt from None
    status = re.search(r"\b([A-Z][A-Z_]{5,})(?:; |$)", text)
    if status:
        text = text[status.end() :] or status[1].lower().replace("_", " ")
    text = re.split(r";\s*(?:while invoking|while calling|\n?\[ ?0\])|\n", text)[0].strip("; ")
    if "empty buffer range" in text:
        return "this driver cannot run a kernel on an empty array. Skip the call, or use local-task"
    if limit := re.search(r"allocation size (\d+) above .*max allocation size (\d+)", text):
        return f"one buffer on this device holds at most {int(limit[2]):,} bytes, and {int(limit[1]):,} are needed"
    if re.search(r"CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|VK_ERROR_OUT_OF_DEVICE_MEMORY", str(error)):
        return "the device does not have that much memory free"
    return text

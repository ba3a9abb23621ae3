"""Python's memory that IREE holds: modules and parameters.

A worker lets go of what an operation used only after it has signalled the operation's end. The program may be gone by
then, and so the worker is the one who frees that memory.

- For a module it takes the GIL first. That aborts the process if the interpreter has begun to shut down.
- For a parameter it does not take the GIL at all, so it must never hold the last reference.
"""

import ctypes
import os
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from shortrt.dtypes import Array
from shortrt.hal.events import exiting
from shortrt.hal.runtime import INSTANCE, pin, rt

# The waits end sooner unless a result is that memory itself, as one of a program from elsewhere can be.
_SECONDS_AT_EXIT = 2.0
_SECONDS_FOR_PARAMETERS = 0.1

_modules: dict[object, weakref.ref[object]] = {}  # the owner of each module that IREE has not freed
_parameters: dict[int, Array] = pin({})  # by id, the views that IREE was given
_overdue: set[int] = set()  # those whose program has gone


def lend_module(data: memoryview, owner: object) -> Any:
    """IREE's module for these bytes, which `owner` must hold on to."""
    key = object()
    module = rt.VmModule.wrap_buffer(INSTANCE, data, destroy_callback=partial(_modules.pop, key, None))
    _modules[key] = weakref.ref(owner)
    if exiting.is_set():
        pin(module)
    return module


def settle_modules() -> None:
    """At exit: keep for good the modules that are in use, and wait until the workers have freed the others."""
    dropped = [key for key, owner in _modules.copy().items() if pin(owner()) is None]
    _wait_until(lambda: not any(key in _modules for key in dropped), _SECONDS_AT_EXIT)


class ParameterLoan:
    """The parameters of one program. They are freed once this object has gone and IREE has let go of them too."""

    def __init__(self) -> None:
        self._keys: list[int] = []
        weakref.finalize(self, _call_in, self._keys).atexit = False

    def lend(self, data: Array) -> Array:
        """A view for IREE, whose references nobody else counts up or down."""
        view = data.view()
        _parameters[id(view)] = view
        self._keys.append(id(view))
        return view


def reclaim_parameters() -> None:
    """Free the parameters of past programs that IREE no longer holds."""
    for key in _overdue.copy():
        try:
            _overdue.remove(key)
        except KeyError:  # another thread is at it
            continue
        if _is_held(key):
            _overdue.add(key)
        else:
            del _parameters[key]


def _is_held(key: int) -> bool:
    # `sys.getrefcount` would itself count up and down, which races with a worker that has no GIL.
    return ctypes.c_ssize_t.from_address(key).value > 1


def _call_in(keys: list[int]) -> None:
    _wait_until(lambda: not any(map(_is_held, keys)), _SECONDS_FOR_PARAMETERS)
    _overdue.update(keys)
    reclaim_parameters()


def _wait_until(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_modules.clear)  # the workers that held them are not in the child

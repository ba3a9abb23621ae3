"""Function: one entry point of a loaded program."""

from collections.abc import Callable
from typing import Any

from shortrt.execution.caller import Caller
from shortrt.execution.paths import fast_call
from shortrt.execution.seeding import seeded_by_torch
from shortrt.execution.signature import FunctionSignature, is_pytorchs


class Function:
    """A function of a `Program`. Call it with DeviceArrays, Storage, ndarrays, numbers or lists.

    It returns None, one value or a tuple. Where the device is asynchronous it returns once the work is queued.

    >>> load("programs/counter.mlir").step(by=2).item()
    2
    """

    # `__call__` is a slot so that each function can have its own, with no method in between.
    __slots__ = ("__call__", "__weakref__", "_caller", "_flat", "_restore")
    __call__: Callable[..., Any]

    def __init__(
        self, caller: Caller, restore: Callable[..., "Function"] | None = None, seeder: Caller | None = None
    ) -> None:
        """`restore` makes the function again from its program's code and its name, for a pickle.

        `seeder` sets where the random numbers of its model start.
        """
        self._caller = caller
        self._restore = restore
        self.__call__ = self._flat = fast_call(caller) or caller.call
        if seeder and is_pytorchs(caller.signature):
            self.__call__ = self._flat = seeded_by_torch(self._flat, seeder)
        if caller.signature.structure:
            from shortrt.execution.structure import Structure

            self.__call__ = Structure(caller.signature.structure, caller.entry.label).around(self._flat)
        elif len(outputs := caller.signature.outputs) > 1 and all(each.name for each in outputs):
            from shortrt.execution.structure import with_names

            self.__call__ = with_names(self._flat, tuple(str(each.name) for each in outputs))

    @property
    def name(self) -> str:
        """Its name in its program."""
        return self._caller.signature.name

    @property
    def signature(self) -> FunctionSignature:
        """`.inputs` and `.outputs`, each with a `.name`, `.dtype` and `.shape`. Print it for a summary."""
        return self._caller.signature.public()

    def _close(self) -> None:
        self.__call__ = self._flat = self._caller.call
        self._caller.code = self._caller.context = None

    def __reduce__(self) -> tuple[Any, ...]:
        self._caller.open_context()
        return self._restore, (self._caller.code, self.name)

    def __repr__(self) -> str:
        return f"<Function {self.signature} on {self._caller.device}>"


def flat_call(function: Function) -> Callable[..., Any]:
    """The call that takes and gives what the signature lists, however a framework nested it."""
    return function._flat


def caller_of(function: Function) -> Caller:
    return function._caller

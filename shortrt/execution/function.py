"""Function: one entry point of a loaded program."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shortrt.arrays import recording
from shortrt.arrays.recording import recorders
from shortrt.errors import LoadError
from shortrt.execution.arguments import Input, bind, check_axes
from shortrt.execution.barriers import Barrier
from shortrt.execution.direct import INDIRECT, Direct
from shortrt.execution.marshal import Marshalled
from shortrt.execution.quick import quick_call
from shortrt.execution.results import Results
from shortrt.execution.signature import FunctionSignature, Signature
from shortrt.hal.modules import Context, Entry
from shortrt.hal.transfers import is_idle
from shortrt.hal.turns import Turn

if TYPE_CHECKING:
    from shortrt.execution.program import Code


class Caller:
    """Everything about calling one function that can be decided before the first call."""

    def __init__(self, context: Context, entry: Entry, signature: Signature, code: "Code | None") -> None:
        self.code = code
        self.device = context.device
        self.context: Context | None = context  # None once the program is closed
        self.entry = entry
        self.signature = signature
        self.inputs = [Input(signature, at, self.device) for at in range(len(signature.inputs))]
        self._axis_pairs = [(*first, *other) for first, *others in signature.equal_axes for other in others]
        self._direct = Direct(self.device, entry, signature, self.inputs)

    def open_context(self) -> Context:
        if (context := self.context) is None:
            raise LoadError(f"{self.entry.label} belongs to a program that was closed.\nLoad it again.")
        return context

    def call(self, /, *args: Any, **named: Any) -> Any:
        """The path that takes any arguments."""
        context, device = self.context or self.open_context(), self.device
        if named or len(args) != len(self.inputs):
            args = bind(self.signature, args, named)
        if recorders and (recorder := recording.current()):
            return recorder.call(self, args)
        arguments = list(map(Input.check, self.inputs, args))
        for a, a_axis, b, b_axis in self._axis_pairs:
            x, y = arguments[a], arguments[b]
            if type(x) is Barrier or type(y) is Barrier or x.shape[a_axis] != y.shape[b_axis]:
                check_axes(self.signature, self.inputs, arguments)
        if (results := self._direct.call(context, arguments)) is not INDIRECT:
            return results
        marshalled = Marshalled(self.inputs, arguments)
        with Turn(device._turns, *marshalled.touched()):
            inputs, reads, writes = marshalled.stage()
            if self.signature.small and device._is_async and is_idle(reads, writes):
                context = context.inline() or context
            outputs, event = context.invoke(self.entry, inputs, reads, writes)
            if event is not None:
                device._queue.charge(event, sum(p.array.nbytes for p in marshalled.arrays if p.effect == "host"))
            marshalled.write_back()
            return Results(device, self.entry.label, event, marshalled.arrays).collect(
                self.signature, outputs, marshalled.values
            )


class Function:
    """A function of a `Program`. Call it with DeviceArrays, Storage, ndarrays, numbers or lists.

    It returns None, one value or a tuple. Where the device is asynchronous it returns once the work is queued.
    """

    # `__call__` is a slot so that each function can have its own, with no method in between.
    __slots__ = ("__call__", "__weakref__", "_caller", "_signature")
    __call__: Callable[..., Any]

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._signature = caller.signature
        self.__call__ = quick_call(caller) or caller.call

    @property
    def name(self) -> str:
        return self._signature.name

    @property
    def signature(self) -> FunctionSignature:
        """`.inputs` and `.outputs`, each with a `.name`, `.dtype` and `.shape`. Print it for a summary."""
        return self._signature.public()

    def _close(self) -> None:
        self.__call__ = self._caller.call
        self._caller.code = self._caller.context = None

    def __reduce__(self) -> tuple[Any, ...]:
        from shortrt.execution.program import function_of

        self._caller.open_context()
        return function_of, (self._caller.code, self.name)

    def __repr__(self) -> str:
        return f"<Function {self.signature} on {self._caller.device}>"

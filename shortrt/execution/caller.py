"""The path of a call that takes any arguments."""

from typing import Any

from shortrt.errors import LoadError
from shortrt.execution.arguments import Input, bind, check_axes
from shortrt.execution.barriers import Barrier
from shortrt.execution.code import Code
from shortrt.execution.direct import INDIRECT, Direct
from shortrt.execution.marshal import Marshalled
from shortrt.execution.results import Results
from shortrt.execution.signature import Signature
from shortrt.hal import recording
from shortrt.hal.copies import is_idle
from shortrt.hal.locks import Locked
from shortrt.hal.modules import Context, Entry
from shortrt.hal.recording import recorders


class Caller:
    """Everything about calling one function that can be decided before the first call."""

    has_short_path = True  # whether a call may go past `call`

    def __init__(self, context: Context, entry: Entry, signature: Signature, code: Code | None) -> None:
        self.code = code
        self.device = context.device
        self.context: Context | None = context  # None once the program is closed
        self.entry = entry
        self.signature = signature
        self.inputs = [Input(signature, at, self.device) for at in range(len(signature.inputs))]
        self._names = tuple(value.name for value in signature.inputs)
        self._axis_pairs = [(*first, *other) for first, *others in signature.equal_axes for other in others]
        self.direct = Direct(context, entry, signature, self.inputs)

    def open_context(self) -> Context:
        if (context := self.context) is None:
            raise LoadError(f"{self.entry.label} belongs to a program that was closed.\nLoad it again.")
        return context

    def in_order(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments by position. Most calls that name any name them all, and in order."""
        if not args and tuple(named) == self._names:
            return tuple(named.values())
        return bind(self.signature, args, named)

    def call(self, /, *args: Any, **named: Any) -> Any:
        """The path that takes any arguments."""
        context, device = self.context or self.open_context(), self.device
        if named or len(args) != len(self.inputs):
            args = self.in_order(args, named)
        if recorders and (recorder := recording.current()):
            return recorder.call(self, args)
        arguments = list(map(Input.check, self.inputs, args))
        for a, a_axis, b, b_axis in self._axis_pairs:
            x, y = arguments[a], arguments[b]
            if type(x) is Barrier or type(y) is Barrier or x.shape[a_axis] != y.shape[b_axis]:
                check_axes(self.signature, self.inputs, arguments)
        if (results := self.direct.call(context, arguments)) is not INDIRECT:
            return results
        marshalled = Marshalled(self.inputs, arguments)
        with Locked(device.locks, *marshalled.touched()):
            inputs, reads, writes = marshalled.stage()
            values = [x.value if type(x) is Barrier else x for x in arguments]
            if device.is_async and self.signature.is_small(values) and is_idle(reads, writes):
                context = context.inline() or context
            outputs, event = context.invoke(self.entry, inputs, reads, writes)
            if event is not None:
                device.queue.charge(event, sum(p.array.nbytes for p in marshalled.arrays if p.effect == "host"))
            marshalled.write_back()
            return Results(device, self.entry.label, event, marshalled.arrays).collect(
                self.signature, outputs, marshalled.values
            )

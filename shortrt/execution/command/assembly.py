"""Writing a run of operations as one function of IREE's VM."""

from collections.abc import Callable, Sequence
from typing import Any

from shortrt.dtypes import TO_HAL
from shortrt.execution.caller import Caller
from shortrt.execution.command.operations import Number, Step, View, uses, views
from shortrt.execution.command.recording import Recording
from shortrt.execution.signature import Value
from shortrt.hal.allocation import ALIGNMENT, DEVICE_MEMORY, USAGE
from shortrt.layout import Layout

_VIEW, _BUFFER, _FENCE, _DEVICE, _ALLOCATOR = (
    f"!vm.ref<!hal.{name}>" for name in ("buffer_view", "buffer", "fence", "device", "allocator")
)
_SCALARS = {"i": "i32", "I": "i64", "f": "f32", "F": "f64"}
_QUEUE = [_DEVICE, "i64", _FENCE, _FENCE]
_HAL: dict[str, tuple[list[str], str]] = {
    "devices.get": (["i32"], _DEVICE),
    "device.allocator": ([_DEVICE], _ALLOCATOR),
    "allocator.allocate": ([_ALLOCATOR, "i64", "i32", "i32", "i64"], _BUFFER),
    "buffer.subspan": ([_BUFFER, "i64", "i64"], _BUFFER),
    "buffer_view.buffer": ([_VIEW], _BUFFER),
    "buffer_view.create": ([_BUFFER, "i64", "i64", "i32", "i32", "i64 ..."], _VIEW),
    "buffer_view.assert": ([_VIEW, "!vm.buffer", "i32", "i32", "i64 ..."], ""),
    "fence.create": ([_DEVICE, "i64"], _FENCE),
    "device.queue.barrier": ([*_QUEUE, "i64"], ""),
    "device.queue.copy": ([*_QUEUE, _BUFFER, "i64", _BUFFER, "i64", "i64", "i64"], ""),
    "device.queue.fill": ([*_QUEUE, _BUFFER, "i64", "i64", "i64", "i32", "i64"], ""),
}
_AWAIT = f"vm.import private @hal.fence.await(%t: i32, %f: i64, %all: {_FENCE} ...) -> i32 attributes {{vm.yield}}"
_ROW_MAJOR = 1

# Queued work holds on to values that are otherwise dead, so the function waits for it after this much.
_MAX_QUEUED_OPERATIONS = 64
_MAX_DEAD_BYTES = 8 << 20


def is_assemblable(operation: Step, any_foreign: bool) -> bool:
    """Whether an operation needs nothing that only the Python side can do, such as gathering a strided view.

    With a foreign program about, any two values may be the same memory.
    """
    found = list(views(operation))
    if any(
        not view.layout.is_contiguous or view.first_bit % 8 or view.dtype.name.endswith("int4") for view, _ in found
    ):
        return False
    for view, effect in found:
        others = [other for other, _ in found if other is not view]
        if effect == "write" and others and (any_foreign or any(view.may_overlap(other) for other in others)):
            return False
    if operation.kind == "fill":
        view, pattern = operation.operands
        return not (view.first_bit // 8 % 4 or view.nbytes % 4) and (pattern * 4)[:4] * len(pattern) == pattern * 4
    if operation.caller is None:
        return True
    signature, passed = operation.caller.signature, zip(operation.operands, operation.caller.inputs, strict=True)
    return (
        not any(type(operand) is View and operand.first_bit % (input.alignment * 8) for operand, input in passed)
        and not any(effect == "clobber" and not view.tag.startswith("new.") for view, effect in found)
        and all(operand is not None for operand in operation.operands)
        and all(value.kind in ("tensor", "any") for value in signature.outputs)
    )


class Assembly:
    """The text of a module whose function `run` does `operations`, and whose `drain` waits for what a failed run left.

    `run` takes the buffer views of `inputs`, then `scalars`, then two fences if `fenced`, and returns `outputs`.
    `faults` then gives a status buffer for each of the calls that can have one.
    """

    def __init__(
        self,
        recording: Recording,
        operations: Sequence[Step],
        inputs: Sequence[str],
        outputs: Sequence[str],
        symbol: Callable[[Caller, str], str],
        fenced: bool,
        lazy_results: bool,
    ) -> None:
        self.scalars: dict[tuple[Any, Value], str] = {}  # (a Number or a float, as what it is passed): its register
        self.in_parts: set[str] = set()  # the inputs that it takes subspans of
        self.faults: list[tuple[str, ...]] = []  # the messages of each status buffer
        self._recording, self._symbol, self._lazy_results = recording, symbol, lazy_results
        self._lines: list[str] = []
        self._constants: dict[str, str] = {}
        self._imports: dict[str, str] = {}
        self._count = 0
        self._inputs, self._fenced = inputs, fenced
        self._registers = {tag: f"%in{at}" for at, tag in enumerate(inputs)}
        self._pending = "%wait" if fenced else None  # the fence of the newest queued work
        self._uncommitted: dict[str, bool] = {}  # results since the last wait, and whether each is a subspan
        last_use = {
            tag: at for at, operation in enumerate(operations) for tag in (*operation.results, *uses(operation))
        }
        queued = dead = 0
        for at, operation in enumerate(operations):
            if queued >= _MAX_QUEUED_OPERATIONS or dead >= _MAX_DEAD_BYTES:
                self._wait()
                queued = dead = 0
            self._operation(operation, "%signal" if fenced and at == len(operations) - 1 else None)
            queued += 1
            ended = {tag for tag in (*operation.results, *uses(operation)) if last_use[tag] == at}
            dead += sum(self._whole(tag).nbytes for tag in ended.difference(inputs, outputs) if tag in recording.types)
        if not fenced:
            self._wait()
        elif self._pending != "%signal":
            self._queue("device.queue.barrier", "%signal")
        self._outputs = [self._registers[tag] for tag in outputs]

    def text(self, name: str) -> str:
        parameters = [f"%in{at}: {_VIEW}" for at in range(len(self._inputs))]
        parameters += [f"{register}: {_SCALARS[value.code]}" for (_, value), register in self.scalars.items()]
        parameters += [f"%wait: {_FENCE}", f"%signal: {_FENCE}"] * self._fenced
        types = ", ".join([_VIEW] * len(self._outputs))
        body = [f"{register} = {text}" for text, register in self._constants.items()] + self._lines
        return "\n".join(
            [
                f"vm.module public @{name} {{",
                _AWAIT,
                *self._imports.values(),
                'vm.rodata private @reshaped "a result differs from the one that was recorded:"',
                f"vm.global.ref private mutable @newest : {_FENCE}",
                f"vm.func @run({', '.join(parameters)}) -> ({types}) {{",
                *body,
                f"vm.return {', '.join(self._outputs)}{f' : {types}' * bool(types)}",
                "}",
                "vm.func @drain() {",
                "%forever = vm.const.i32 -1",
                "%flags = vm.const.i64 0",
                f"%fence = vm.global.load.ref @newest : {_FENCE}",
                _await("%forever", "%flags", "%fence", "^done", "%status"),
                "vm.return",
                "}",
                "vm.export @run",
                "vm.export @drain",
                *self._faults_function(),
                "}",
            ]
        )

    def _faults_function(self) -> list[str]:
        if not (places := range(len(self.faults))):
            return []
        types = ", ".join(_BUFFER for _ in places)
        return [
            *(f"vm.global.ref private mutable @status{at} : {_BUFFER}" for at in places),
            f"vm.func @faults() -> ({types}) {{",
            *(f"%status{at} = vm.global.load.ref @status{at} : {_BUFFER}" for at in places),
            f"vm.return {', '.join(f'%status{at}' for at in places)} : {types}",
            "}",
            "vm.export @faults",
        ]

    def _operation(self, operation: Step, signal: str | None) -> None:
        for view, _ in views(operation):
            if view.tag not in self._registers:
                self._allocate(view.tag)
        if operation.caller is not None:
            self._call(operation, operation.caller, signal)
        elif (target := operation.operands[0]).nbytes:
            source, into = operation.operands[1], [self._buffer(target), target.first_bit // 8]
            if operation.kind == "fill":
                self._queue(
                    "device.queue.fill", signal, *into, target.nbytes, int.from_bytes((source * 4)[:4], "little"), 4
                )
            else:
                self._queue(
                    "device.queue.copy", signal, self._buffer(source), source.first_bit // 8, *into, target.nbytes
                )

    def _call(self, operation: Step, caller: Caller, signal: str | None) -> None:
        signature = caller.signature
        # local-task cannot bind a subspan of a result that has no memory yet.
        parts = [view.tag for view, _ in views(operation) if view.nbytes != self._whole(view.tag).nbytes]
        self.in_parts.update(tag for tag in parts if tag in self._inputs)
        early = (tag in parts or self._uncommitted[tag] for tag in uses(operation) if tag in self._uncommitted)
        if not signature.fenced or (self._lazy_results and any(early)):
            self._wait()
        arguments = list(map(self._operand, operation.operands, caller.inputs))
        if signature.fenced and signature.small and not self._fenced:  # done when it returns
            arguments += [(self._constant(f"vm.const.ref.zero : {_FENCE}"), _FENCE)] * 2
        elif signature.fenced:
            arguments += [(fence, _FENCE) for fence in self._fences(signal)]
        results = self._emit(self._symbol(caller, caller.entry.symbol), arguments, [_VIEW] * len(operation.results))
        self._note_queued()
        if faults := caller.entry.faults:
            (status,) = self._emit(self._symbol(caller, faults.symbol), [], [_BUFFER])
            self._lines.append(f"vm.global.store.ref {status}, @status{len(self.faults)} : {_BUFFER}")
            self.faults += faults.messages
        for tag, register in zip(operation.results, results, strict=True):
            self._registers[tag] = register
            if signature.fenced:
                self._uncommitted[tag] = len(results) > 1
            if tag in self._recording.measured:
                shape, dtype = self._recording.types[tag]
                message = self._constant("vm.const.ref.rodata @reshaped : !vm.buffer")
                self._hal("buffer_view.assert", register, message, TO_HAL[dtype], _ROW_MAJOR, shape)

    def _operand(self, operand: Any, input: Any) -> tuple[str, str]:
        """The register and type of one argument."""
        value = input.value
        if type(operand) is View:
            place = operand.first_bit // 8, operand.nbytes
            if operand.raw or value.kind == "buffer":
                return self._hal("buffer.subspan", self._buffer(operand), *place), _BUFFER
            whole = self._whole(operand.tag)
            if (place[0], operand.layout.shape, operand.dtype) == (0, whole.layout.shape, whole.dtype):
                return self._registers[operand.tag], _VIEW
            form = TO_HAL[operand.dtype], _ROW_MAJOR, operand.layout.shape
            return self._hal("buffer_view.create", self._buffer(operand), *place, *form), _VIEW
        kind = _SCALARS[value.code]
        if type(operand) is Number or value.code in "fF":
            key = (operand if type(operand) is Number else float(operand).hex(), value._replace(name=None))
            return self.scalars.setdefault(key, f"%scalar{len(self.scalars)}"), kind
        return self._integer(input.scalar(operand), kind), kind

    def _whole(self, tag: str) -> View:
        shape, dtype = self._recording.types[tag]
        return View(tag, 0, Layout(shape), dtype)

    def _buffer(self, view: View) -> str:
        return self._hal("buffer_view.buffer", self._registers[view.tag])

    def _allocate(self, tag: str) -> None:
        whole = self._whole(tag)
        allocator, padded = (
            self._hal("device.allocator", self._device()),
            whole.nbytes // ALIGNMENT * ALIGNMENT + ALIGNMENT,
        )
        memory = self._hal("allocator.allocate", allocator, -1, DEVICE_MEMORY, USAGE, padded)
        form = TO_HAL[whole.dtype], _ROW_MAJOR, whole.layout.shape
        self._registers[tag] = self._hal("buffer_view.create", memory, 0, whole.nbytes, *form)

    def _device(self) -> str:
        self._declare("hal.devices.get", ["i32"], [_DEVICE])
        return self._constant(f"vm.call @hal.devices.get({self._integer(0, 'i32')}) : (i32) -> {_DEVICE}")

    def _fences(self, signal: str | None) -> tuple[str, str]:
        """The fences for the next piece of queued work."""
        wait = self._pending or self._constant(f"vm.const.ref.zero : {_FENCE}")
        self._pending = signal or self._hal("fence.create", self._device(), 0)
        return wait, self._pending

    def _queue(self, name: str, signal: str | None, *arguments: Any) -> None:
        self._hal(name, self._device(), -1, *self._fences(signal), *arguments, 0)
        self._note_queued()

    def _note_queued(self) -> None:
        if self._pending:
            self._lines.append(f"vm.global.store.ref {self._pending}, @newest : {_FENCE}")

    def _wait(self) -> None:
        if self._pending:
            status = self._register()
            forever, flags = self._integer(-1, "i32"), self._integer(0, "i64")
            self._lines.append(_await(forever, flags, self._pending, f"^after{self._count}", status))
            self._lines.append(f'vm.cond_fail {status}, "work that it depends on failed"')
        self._pending, self._uncommitted = None, {}

    def _hal(self, name: str, *arguments: Any) -> str:
        types, result = _HAL[name]

        def register(argument: Any, kind: str) -> str:
            if isinstance(argument, tuple):
                return f"[{', '.join(self._integer(size, 'i64') for size in argument)}]"
            return argument if isinstance(argument, str) else self._integer(argument, kind)

        typed = [(register(argument, kind), kind) for argument, kind in zip(arguments, types, strict=True)]
        return "".join(self._emit(f"hal.{name}", typed, [result] * bool(result)))

    def _emit(self, symbol: str, arguments: Sequence[tuple[str, str]], results: Sequence[str]) -> list[str]:
        types = [kind for _, kind in arguments]
        self._declare(symbol, types, results)
        registers = [self._register() for _ in results]
        call = "vm.call.variadic" if "i64 ..." in types else "vm.call"
        self._lines.append(
            f"{', '.join(registers)}{' = ' * bool(registers)}{call} {_symbol(symbol)}"
            f"({', '.join(register for register, _ in arguments)}) : ({', '.join(types)}) -> ({', '.join(results)})"
        )
        return registers

    def _declare(self, symbol: str, types: Sequence[str], results: Sequence[str]) -> None:
        parameters = ", ".join(f"%a{at}: {kind}" for at, kind in enumerate(types))
        self._imports.setdefault(symbol, f"vm.import private {_symbol(symbol)}({parameters}) -> ({', '.join(results)})")

    def _integer(self, number: int, kind: str) -> str:
        half = 1 << int(kind[1:]) - 1
        return self._constant(f"vm.const.{kind} {(number + half) % (2 * half) - half}")

    def _constant(self, text: str) -> str:
        return self._constants.setdefault(text, f"%c{len(self._constants)}")

    def _register(self) -> str:
        self._count += 1
        return f"%v{self._count}"


def _symbol(name: str) -> str:
    return (
        '@"'
        + "".join(chr(byte) if 35 <= byte < 92 or 92 < byte < 127 else f"\\{byte:02X}" for byte in name.encode())
        + '"'
    )


def _await(timeout: str, flags: str, fence: str, block: str, status: str) -> str:
    return (
        f"vm.call.variadic.yieldable @hal.fence.await({timeout}, {flags}, {fence}) "
        f"<segment_sizes = dense<[-1, -1, 1]> : vector<3xi16>, segment_types = [i32, i64, {_FENCE}]> "
        f": (i32, i64, {_FENCE}) -> {block} (i32)\n{block}({status}: i32):"
    )

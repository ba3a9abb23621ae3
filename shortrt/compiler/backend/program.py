"""The host program of a model, in IREE's `vm` dialect. Its weights and its kernels are only named in it."""

import json
import re
import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from shortrt.compiler.backend.commands import EXECUTABLE, TRACE, Commands
from shortrt.compiler.backend.contents import Segment, as_stored
from shortrt.compiler.backend.entry import COUNTERS, COUNTERS_TYPE, Entry
from shortrt.compiler.backend.library import Batch
from shortrt.compiler.backend.vm import BUFFER, FENCE, VIEW, Function, quoted
from shortrt.compiler.contracts import Interface
from shortrt.formats.vmfb.module import (
    ADOPT,
    FAULTS,
    FOOTPRINT,
    KEEP,
    PREPARE,
    QUEUE_REPLAY,
    RECYCLE,
    REPLAY,
    SEED,
    STATE,
)

_DEVICE = "!vm.ref<!hal.device>"
_DEVICE_MEMORY, _CONSTANT_USAGE = 0x30, 0x80C03  # for transfers and dispatches, and it never changes
_WORDS = {
    **{
        name.upper(): f"!vm.ref<!hal.{name}>"
        for name in ("allocator", "buffer", "device", "executable", "fence", "file")
    },
    "COMMANDS": "!vm.ref<!hal.command_buffer>",
    "VIEW": VIEW,
    "LIST": "!vm.list<?>",
    "RECYCLE": RECYCLE,
    "KEEP": KEEP,
    "REPLAY": REPLAY,
    "PREPARE": PREPARE,
    "FOOTPRINT": FOOTPRINT,
    "QUEUE_REPLAY": QUEUE_REPLAY,
    "DEVICE_MEMORY": _DEVICE_MEMORY,
    "DEVICE_USAGE": 0xC03,  # transfers and dispatches
    "CONSTANT_USAGE": _CONSTANT_USAGE,
    "HOST_MEMORY": 0x56,  # which the device sees too
    "HOST_USAGE": 0x9000C03,  # and it can be mapped
}
_POOLED_FROM = 128 << 10  # bytes, from which malloc would ask the system for fresh pages
_INCOMPATIBLE = 18  # IREE's code for a failure


class Program(NamedTuple):
    text: str
    data: list[Segment]  # what takes the place of each `placeholder`


def placeholder(number: int) -> bytes:
    return f"shortrt data {number}".encode()


def write_program(
    entry: Entry, interface: Interface, reflection: Mapping[str, object], batches: Sequence[Batch], is_gpu: bool
) -> Program:
    words = _WORDS | {"POOLED_FROM": 0 if is_gpu else _POOLED_FROM}
    support = re.sub(r"\b[A-Z_]{4,}\b", lambda word: str(words.get(word[0], word[0])), _support(is_gpu))
    start = _Start(is_gpu)
    start.open_device(batches, _workgroups(entry) * is_gpu)
    start.load_kernels(batches, list(entry.contents.functions))
    start.load_data(entry.contents.segments, interface)
    start.load_parameters(entry.contents.parameters)
    functions = [start.text(), *_faults(entry.contents.faults), *_main(entry, interface, reflection)]
    if any(TRACE in line for line in entry.lines):  # Only then, since the import tells that a program can be traced.
        functions.append(f"vm.import private {TRACE}(%key: !vm.buffer, %views: {VIEW} ...)")
    if interface.is_random:
        functions.append(_seed())
    if start.state:
        functions += _sharing(start.state)
    return Program("\n".join(["vm.module public @module {", support, *functions, "}"]), start.data)


def _workgroups(entry: Entry) -> str:
    """What the kernels need of a GPU, for `load` to compare with its limits."""
    kernels = [launch.kernel for launch in entry.launches]
    threads, nbytes = (
        max(each, default=0) for each in ([k.threads for k in kernels], [k.shared_bytes for k in kernels])
    )
    return f" with workgroups of {threads} threads and {nbytes} bytes"


def _support(is_gpu: bool) -> str:
    names = ("support.mlir", "support_gpu.mlir") if is_gpu else ("support.mlir",)
    return "".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in names)


class _Start:
    """The module's globals, and the function that sets them when it is loaded."""

    def __init__(self, is_gpu: bool) -> None:
        self._f, self._globals = Function(), list[str]()
        self._commands, self._is_gpu = Commands(self._f, is_gpu), is_gpu
        self._device = self._f.call("hal.devices.get", (self._f.i32(0), "i32"), gives=_DEVICE)
        self.data: list[Segment] = []
        self.state: dict[str, str] = {}  # the globals that calls change, and their types

    def text(self) -> str:
        return "\n".join([*self._globals, "vm.initializer {", *self._f.lines, "vm.return", "}"])

    def _set(self, name: str, value: str, kind: str, is_new: bool = True) -> None:
        storage = "i64" if kind == "i64" else "ref"
        self._globals += [f"vm.global.{storage} private mutable @{name} : {kind}"] * is_new
        self._f.lines.append(f"vm.global.store.{storage} {value}, @{name} : {kind}")

    def _data(self, segment: Segment) -> tuple[str, str]:
        """Having a type of contents keeps it outside the module's FlatBuffer, where it can be replaced."""
        marker, name = placeholder(len(self.data)), f"data{len(self.data)}"
        self._globals.append(
            f'vm.rodata private @{name} <alignment = 64, mime_type = "application/octet-stream"> '
            f'dense<"0x{marker.hex()}"> : vector<{len(marker)}xi8>'
        )
        self.data.append(segment)
        return self._f.op(f"const.ref.rodata @{name} : !vm.buffer"), "!vm.buffer"

    def _table(self, data: bytes) -> tuple[str, str]:
        """Unlike `_data`, it has no padding."""
        f, (padded, kind) = self._f, self._data(Segment.of(data))
        return f.op(f"buffer.clone {padded}, {f.i64(0)}, {f.i64(len(data))}, {f.i32(8)} : {kind} -> {kind}"), kind

    def _query(self, category: str, key: str) -> tuple[str, str]:
        """Whether the device knows, and its answer."""
        f, given = self._f, ", ".join(self._commands.text(each)[0] for each in (category, key))
        knows, answer, types = f.name(), f.name(), f"({_DEVICE}, !vm.buffer, !vm.buffer) -> (i32, i64)"
        f.lines.append(f"{knows}, {answer} = vm.call @hal.device.query.i64({self._device}, {given}) : {types}")
        return knows, answer

    def open_device(self, batches: Sequence[Batch], needs: str) -> None:
        f, allocator = self._f, "!vm.ref<!hal.allocator>"
        self._set("device", self._device, _DEVICE, is_new=False)
        self._set(
            "allocator", f.call("hal.device.allocator", (self._device, _DEVICE), gives=allocator), allocator, False
        )
        knows, workers = self._query("hal.dispatch", "concurrency")
        self._set("workers", f.op(f"select.i64 {knows}, {workers}, {f.i64(1)} : i64"), "i64", is_new=False)
        if self._is_gpu:
            self._set("spare", f.call("on_device", 4, gives=BUFFER), BUFFER)
        for batch in batches[:1]:
            # In IREE's own words, which are where shortrt reads the target of any .vmfb.
            status = f.select(self._query("hal.executable.format", batch.format)[1], 0, _INCOMPATIBLE)
            message = f"HAL device `__device_0` not found or unavailable: {batch.device}{needs}"
            f.lines.append(f"vm.cond_fail {f.i32(status)}, {quoted(message)}")

    def load_kernels(self, batches: Sequence[Batch], names: Sequence[str]) -> None:
        f, text, homes = self._f, self._commands.text, dict[str, str]()
        for batch in batches:
            given = (
                text(batch.format),
                self._data(Segment.of(batch.code)),
                (f.pure("const.ref.zero : !vm.buffer"), "!vm.buffer"),
            )
            executable = f.call("hal.executable.create", (self._device, _DEVICE), -1, *given, gives=EXECUTABLE)
            homes |= dict.fromkeys(batch.names, executable)
        for number, name in enumerate(names):
            found = f.call("hal.executable.lookup.function", (homes[name], EXECUTABLE), text(name), gives="i64")
            self._set(f"executable{number}", homes[name], EXECUTABLE)
            self._set(f"function{number}", found, "i64")

    def load_parameters(self, sizes: Mapping[str, int]) -> None:
        if not sizes:
            return
        f, keys = self._f, [key.encode() for key in sizes]
        starts = accumulate(map(len, keys), initial=0)
        table = b"".join(struct.pack("<II", start, len(key)) for start, key in zip(starts, keys, strict=False))
        spans = b"".join(struct.pack("<QQQ", 0, 0, nbytes) for nbytes in sizes.values())
        done, buffers = f.call("fence", gives=FENCE), f"!vm.list<{BUFFER}>"
        queue = (self._device, _DEVICE), (f.i64(-1), "i64"), (f.pure(f"const.ref.zero : {FENCE}"), FENCE), (done, FENCE)
        scope = f.pure("const.ref.zero : !vm.buffer"), "!vm.buffer"
        memory = (f.i64(-1), "i64"), (f.i32(_DEVICE_MEMORY), "i32"), (f.i32(_CONSTANT_USAGE), "i32")
        given = [*queue, scope, *memory, *(self._table(each) for each in (table, b"".join(keys), spans))]
        declared = ", ".join(f"%argument{at}: {kind}" for at, (_, kind) in enumerate(given))
        self._globals.append(f"vm.import private @io_parameters.load({declared}) -> {buffers}")
        loaded = f.call("io_parameters.load", *given, gives=buffers)
        f.call("await", (done, FENCE))
        for at in range(len(keys)):
            self._set(
                f"parameter{at}", f.op(f"list.get.ref {loaded}, {f.i32(at)} : ({buffers}, i32) -> {BUFFER}"), BUFFER
            )

    def load_data(self, weights: Sequence[Segment], interface: Interface) -> None:
        f = self._f
        for at, segment in enumerate(weights):
            self._set(f"weights{at}", f.call("mapped", self._data(segment), segment.nbytes, gives=BUFFER), BUFFER)
        for at, array in enumerate(interface.state):
            segment = Segment.of(as_stored(array))
            self._set(f"state{at}", f.call("uploaded", self._data(segment), segment.nbytes, gives=BUFFER), BUFFER)
            self.state[f"state{at}"] = BUFFER
        if interface.is_random:
            self._set(COUNTERS, f.op(f"buffer.alloc {f.i64(16)}, {f.i32(8)} : {COUNTERS_TYPE}"), COUNTERS_TYPE)
            self.state[COUNTERS] = COUNTERS_TYPE


def _seed() -> str:
    return f"""vm.export @{SEED}
        vm.func @{SEED}(%key: i64) {{
          %words = vm.global.load.ref @{COUNTERS} : {COUNTERS_TYPE}
          %first = vm.const.i64 0
          vm.buffer.store.i64 %key, %words[%first] : i64 -> {COUNTERS_TYPE}
          vm.return
        }}"""


def _sharing(state: Mapping[str, str]) -> list[str]:
    """With these, a context on the calling thread works on the same state as the one on the workers."""
    names, types = ", ".join(f"%{name}" for name in state), ", ".join(state.values())
    parameters = ", ".join(f"%{name}: {kind}" for name, kind in state.items())
    return [
        f"vm.export @{STATE}",
        f"vm.func @{STATE}() -> ({types}) {{",
        *(f"%{name} = vm.global.load.ref @{name} : {kind}" for name, kind in state.items()),
        f"vm.return {names} : {types}",
        "}",
        f"vm.export @{ADOPT}",
        f"vm.func @{ADOPT}({parameters}) {{",
        *(f"vm.global.store.ref %{name}, @{name} : {kind}" for name, kind in state.items()),
        "vm.return",
        "}",
    ]


def _faults(messages: Sequence[str]) -> list[str]:
    reset, check = Function(), Function()
    exported = ""
    if messages:
        reset.call("new_status")
        status = check.call(FAULTS, gives=BUFFER)
        word = check.call("hal.buffer.load", (status, BUFFER), 0, (check.i32(4), "i32"), gives="i32")
        number = check.op(f"ext.i32.i64.u {word} : i32 -> i64")
        for code, message in enumerate(messages, 1):
            check.require(check.apply("ne", number, code), message)
        exported = f"""vm.export @{FAULTS}
            vm.func @{FAULTS}() -> {BUFFER} {{
              %status = vm.global.load.ref @status : {BUFFER}
              vm.return %status : {BUFFER}
            }}"""
    pairs = ("reset_status", reset), ("raise_fault", check)
    return [exported, *("\n".join([f"vm.func private @{name}() {{", *f.lines, "vm.return }"]) for name, f in pairs)]


def _main(entry: Entry, interface: Interface, reflection: Mapping[str, object]) -> list[str]:
    """`main$async` returns once its work is queued. `main` waits for it, as IREE's tools expect."""
    texts = {
        key: each if isinstance(each, str) else json.dumps(each, separators=(",", ":"))
        for key, each in reflection.items()
    }
    inputs = [f"%input{at}" for at in range(len(interface.input_names))]
    results = [f"%output{at}" for at in range(len(interface.output_names))]
    gives, takes = ", ".join([VIEW] * len(results)), [VIEW] * len(inputs)

    def head(name: str, names: Sequence[str], types: Sequence[str], facts: Mapping[str, str]) -> str:
        parameters = ", ".join(map("{}: {}".format, names, types))
        attributes = ", ".join(f"{key} = {quoted(text)}" for key, text in facts.items())
        return f"""vm.export @{name} as("{name}")
            vm.func @{name}({parameters}) -> ({gives}) attributes {{noinline, iree.reflection = {{{attributes}}}}} {{"""

    fenced = [*inputs, "%wait", "%signal"], [*takes, FENCE, FENCE]
    first, *others = interface.names
    call = f"vm.call @{first}$async({', '.join(fenced[0])}) : ({', '.join(fenced[1])}) -> ({gives})"
    call = f"{', '.join(results)} = {call}" if results else call
    ending = f"vm.return {', '.join(results)} : {gives}" if results else "vm.return"
    queued, brief = (
        {"iree.abi.model": "coarse-fences"},
        {k: text for k, text in texts.items() if k != "shortrt.origins"},
    )
    lines = [head(f"{first}$async", *fenced, texts | queued), *entry.lines, "}"]
    for name in others:
        lines += [head(f"{name}$async", *fenced, brief | queued), call, ending, "}"]
    for name in interface.names:
        lines += [
            head(name, inputs, takes, brief),
            f"%wait = vm.const.ref.zero : {FENCE}",
            f"%signal = vm.call @fence() : () -> {FENCE}",
            call,
            f"vm.call @await(%signal) : ({FENCE}) -> ()",
            "vm.call @raise_fault() : () -> ()",
            ending,
            "}",
        ]
    return lines

"""The function that a caller sees: its arguments, its results, and what it writes that outlives it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_ir import Value

from shortrt.compiler.backend import nodes
from shortrt.compiler.backend.arena import Storage
from shortrt.compiler.backend.commands import ROW_MAJOR, Commands
from shortrt.compiler.backend.contents import Contents
from shortrt.compiler.backend.control import Control, known_to_host, move_to_host
from shortrt.compiler.backend.dispatches import Dispatcher, Launch
from shortrt.compiler.backend.fusion import fuse
from shortrt.compiler.backend.lasting import updates_in_place
from shortrt.compiler.backend.memory import LASTING, Memory, byte_count
from shortrt.compiler.backend.steps import Body, plan_body
from shortrt.compiler.backend.vm import BUFFER, FENCE, VIEW, Function
from shortrt.compiler.contracts import Interface
from shortrt.compiler.graph.core import Graph, dims, dtype, kind, operands, refusal
from shortrt.compiler.graph.operators.bodies import ending
from shortrt.dtypes import TO_HAL
from shortrt.kernels.targets.machine import Machine

# The key and the call of a model's random numbers, as two words of 64 bits that contexts can share.
COUNTERS, COUNTERS_TYPE = "counters", "!vm.buffer"
_DEVICE_VISIBLE, _STORAGE = 16, 3075  # the HAL's kind of memory and its uses, as an argument needs them


class Entry(NamedTuple):
    lines: list[str]  # of a function whose arguments are %input0 and so on, %wait and %signal
    contents: Contents
    launches: list[Launch]
    waits: int  # the places at which the host waits for the device


def write_entry(graph: Graph, interface: Interface, machine: Machine, traces: bool) -> Entry:
    f, contents, inputs = Function(), Contents(), list(graph.model.graph.inputs)
    count = len(interface.input_names)
    parameters = inputs[count + len(interface.state) :][: len(interface.parameters)]
    counters = inputs[count + len(interface.state) + len(parameters) :]
    lasting = [*(inputs[at] for at in interface.written), *inputs[count : count + len(interface.state)]]
    for counter in counters:
        known_to_host(graph, counter)
    move_to_host(graph)
    ends = operands(ending(graph.model.graph))
    results, news = ends[: len(interface.output_names)], ends[len(interface.output_names) :]
    updates = updates_in_place(lasting, news)
    for node in graph.nodes():
        if kind(node) not in nodes.ALL:
            raise refusal(node, "with these types or attributes")
        for value in (*nodes.data(node), *node.outputs[: kind(node) != nodes.END]):
            if dtype(value) not in TO_HAL:
                raise refusal(node, f"of {dtype(value).name}, which a device cannot hold")
    fused = fuse(graph, machine, by_node=traces)
    body = plan_body(graph.model.graph, fused, set())
    if updates and _has_faults(body):
        body = plan_body(graph.model.graph, fused, set(updates))

    commands = Commands(f, machine.gpu)
    memory = Memory(graph, commands, contents)
    memory.body = body
    for key, value in zip(interface.parameters, parameters, strict=True):
        memory.take_parameter(key, value)
    f.call("begin", ("%wait", FENCE))
    f.call("reset_status")
    for at, (value, name) in enumerate(zip(inputs, interface.input_names, strict=False)):
        _argument(commands, memory, value, f"%input{at}", name)
    for at, value in enumerate(inputs[count : count + len(interface.state)]):
        buffer = f.op(f"global.load.ref @state{at} : {BUFFER}")
        memory.define(value, Storage(memory.size(byte_count(value)), owner=interface, buffer=buffer))
    for at, counter in enumerate(counters):
        words = f.pure(f"global.load.ref @{COUNTERS} : {COUNTERS_TYPE}")
        place = f"{words}[{f.i64(at)}]"
        advanced = f.apply("addi", f.op(f"buffer.load.i64 {place} : {COUNTERS_TYPE} -> i64"), 1)
        f.lines.append(f"vm.buffer.store.i64 {advanced}, {place} : i64 -> {COUNTERS_TYPE}")
        memory.size.known[graph.elements(counter)[0]] = advanced
    memory.writable = {node: memory.storages[old] for node, old in updates.items()}

    aliases = {result: inputs[at] for result, at in interface.aliases.items()}
    dispatcher = Dispatcher(graph, machine, commands, contents, memory, traces)
    Control(f, graph, memory, dispatcher).run(body)
    _finish(commands, memory, dispatcher, results, list(zip(lasting, news, strict=True)), aliases)
    return Entry(f.lines, contents, dispatcher.launches, memory.waits)


def _has_faults(body: Body) -> bool:
    return any((step.traced and step.traced.faults) or any(map(_has_faults, step.inner)) for step in body.steps)


def _argument(commands: Commands, memory: Memory, value: Value, view: str, name: str) -> None:
    f = commands.f
    shape = [
        size
        if isinstance(size, int)
        else f.call("hal.buffer_view.dim", (view, VIEW), (f.i32(axis), "i32"), gives="i64")
        for axis, size in enumerate(dims(value))
    ]
    given = [view, commands.text(name)[0], f.i32(TO_HAL[dtype(value)]), f.i32(ROW_MAJOR)]
    f.lines.append(
        f"vm.call.variadic @hal.buffer_view.assert({', '.join(given)}, [{', '.join(map(f.i64, shape))}])"
        f" : ({VIEW}, !vm.buffer, i32, i32, i64 ...)"
    )
    memory.bind(value, shape)
    storage = Storage(
        memory.size(byte_count(value)), buffer=f.call("hal.buffer_view.buffer", (view, VIEW), gives=BUFFER)
    )
    allocator = f.pure("global.load.ref @allocator : !vm.ref<!hal.allocator>"), "!vm.ref<!hal.allocator>"
    needs = [(f.i32(each), "i32") for each in (_DEVICE_VISIBLE, _STORAGE)]
    f.call("hal.buffer.assert", (storage.buffer, BUFFER), commands.text(name), allocator, storage.nbytes, *needs)
    memory.define(value, storage)


def _finish(
    commands: Commands,
    memory: Memory,
    dispatcher: Dispatcher,
    results: Sequence[Value],
    changes: Sequence[tuple[Value, Value]],
    aliases: Mapping[int, Value],
) -> None:
    """The lasting memory changes last, since a result or another new value may be what it held."""
    f = commands.f
    shapes = [list(map(memory.size, dims(value))) for value in results]
    storages = memory.take([value for at, value in enumerate(results) if at not in aliases], set())
    for storage in storages:
        storage.last = LASTING
    for at, argument in sorted(aliases.items()):
        storages.insert(at, memory.of(argument))
    targets = [memory.of(old) for old, _ in changes]
    sources = [memory.of(new) for _, new in changes]
    for at, (_, new) in enumerate(changes):
        if sources[at] is not targets[at] and sources[at] in targets:
            (sources[at],) = memory.take([new], set())
    for (old, _), source, target in zip(changes, sources, targets, strict=True):
        if source is not target:
            f.require(f.apply("eq", source.nbytes, target.nbytes), "a tensor that is written would change its size")
            dispatcher.overwrite(old, source, target)
    memory.step += 1  # All but the results can now lie in the arena.
    memory.flush()
    views = list(map(commands.view, storages, map(dtype, results), shapes))
    f.call("end", ("%signal", FENCE))
    f.lines.append(f"vm.return {', '.join(views)} : {', '.join([VIEW] * len(views))}" if views else "vm.return")

"""The dispatch of a layer's kernel or of a nest."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_ir import Node, Value

from shortrt.compiler.backend import accounts, limits, nodes, positions
from shortrt.compiler.backend.accounts import Account
from shortrt.compiler.backend.arena import Storage
from shortrt.compiler.backend.commands import Commands
from shortrt.compiler.backend.contents import Contents
from shortrt.compiler.backend.formulas import in_kernel
from shortrt.compiler.backend.lasting import SOURCE, guarded_copy
from shortrt.compiler.backend.memory import LASTING, Memory, byte_count
from shortrt.compiler.backend.nests import Traced
from shortrt.compiler.backend.steps import Step
from shortrt.compiler.backend.vm import BUFFER, Number
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, dims, dtype, label
from shortrt.compiler.graph.costs import spelled
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.kernels.language import values as language
from shortrt.kernels.language.kernel import Buffer, Kernel
from shortrt.kernels.language.pointers import WIDTHS
from shortrt.kernels.nests import nest_kernel
from shortrt.kernels.primitives.expressions import STATUS, TARGET, Nest
from shortrt.kernels.targets.machine import Machine

_NAMES = {
    "Attend": "attention",
    "Scan": "scan",
    "Scatter": "scatter",
    "Reduce": "reduce",
    "Window": "window",
    "Take": "gather",
}


class Launch(NamedTuple):
    kernel: Kernel
    numbers: dict[str, Size]  # by their names in its code


class Dispatcher:
    def __init__(
        self, graph: Graph, machine: Machine, commands: Commands, contents: Contents, memory: Memory, traces: bool
    ) -> None:
        self._graph, self._machine, self._traces = graph, machine, traces
        self._commands, self._contents, self._memory, self._f = commands, contents, memory, commands.f
        self._order = {name: at for at, name in enumerate(graph.costs)}
        self.launches: list[Launch] = []

    def nest(self, step: Step, traced: Traced) -> None:
        memory, (result,) = self._memory, step.node.outputs
        present = {node.op_type for node in traced.nodes}
        name = next((name for operator, name in _NAMES.items() if operator in present), "map")
        if name != "attention" and any(node.meta.get("details", {}).get("is_tiled") for node in traced.nodes):
            name = "product"
        given = traced.parameters | {name: self._contents.fault(text) for name, text in traced.faults.items()}
        launch = self._for_nest(name, traced.nest, given)
        self._compute_sizes([*launch.numbers.values(), byte_count(result)])
        if self._machine.index_bits == 32:
            for count in limits.counts(traced.nest):
                self._require_at_most(memory.size(count), limits.MOST_IN_32_BITS, "elements", step.node)
        (target,) = memory.take(step.takes, step.shares) or [memory.like(result)]
        storages = {TARGET: target} | {name: memory.of(value) for name, value in traced.buffers.items()}
        bindings = self._bindings(launch.kernel, storages)
        account = accounts.of_nest(self._graph, traced, result)
        self._compute(step.node, launch, account, list(traced.buffers.values()), bindings, target)

    def overwrite(self, value: Value, source: Storage, target: Storage) -> None:
        """Copy the new value of memory that outlives the call."""
        if not self._contents.faults:
            self._memory.copy(source, target)
            return
        launch = self._for_nest("update", guarded_copy(value), {})
        self._launch(launch, Account(), self._bindings(launch.kernel, {SOURCE: source, TARGET: target}))

    def _for_nest(self, name: str, nest: Nest, given: Mapping[str, Size]) -> Launch:
        kernel, meanings = nest_kernel(self._machine, name, nest)
        numbers = {}
        for operand, argument in zip(kernel.operands, kernel.arguments, strict=True):
            if not isinstance(argument, Buffer):
                size = meanings[str(operand)]
                numbers[argument.name] = given[size] if isinstance(size, str) else positions.unwrap(size)
        return Launch(kernel, numbers)

    def _bindings(self, kernel: Kernel, storages: dict[str, Storage]) -> list[Storage]:
        if STATUS in kernel.operands:
            storages[STATUS] = Storage(4, buffer=self._f.pure(f"global.load.ref @status : {BUFFER}"))
        return [storages[name] for name in kernel.operands if isinstance(name, str) and name in storages]

    def layer(self, step: Step) -> None:
        memory, node, kernel = self._memory, step.node, step.node.meta["details"]["kernel"]
        given, numbers = nodes.data(node), dict[str, sizes.Size]()
        for x, buffer in zip(given, kernel.arguments, strict=True):
            pairs = zip(buffer.shape, dims(x), strict=False)
            numbers |= {size.name: formula for size, formula in pairs if isinstance(size, language.Value)}
        self._compute_sizes(list(numbers.values()))
        compute = in_kernel(self._f, self._given(Launch(kernel, numbers)))
        for condition, message in kernel.checks:
            self._f.require(compute(condition), f"{message} in {label(node)}")
        taken = iter(memory.take(step.takes, step.shares))
        storages = {
            buffer: next(taken) if buffer in kernel.outputs else memory.of(x)
            for x, buffer in zip(given, kernel.arguments, strict=True)
        }
        for buffer in kernel.outputs:
            if buffer not in storages:
                nbytes: int | str = WIDTHS[buffer.pointer.element]
                for size in buffer.shape:
                    nbytes = self._f.apply("muli", nbytes, compute(size))
                storages[buffer] = memory.new(nbytes, sizes.likely(byte_count(node.outputs[0])))
        self._contents.layers.append(kernel.name)
        bindings = [storages[buffer] for buffer in kernel.buffers()]
        account = accounts.of_layer(self._graph, node, kernel.name)
        self._compute(node, Launch(kernel, numbers), account, given, bindings, storages[kernel.outputs[0]])
        for value, buffer in zip(node.outputs[1:], kernel.outputs[1:], strict=False):
            memory.define(value, storages[buffer])

    def _given(self, launch: Launch) -> dict[str, Number]:
        given = {name: self._memory.size(size) for name, size in launch.numbers.items()}
        return given | {launch.kernel.workers.name: self._f.pure("global.load.i64 @workers : i64")}

    def _require_at_most(self, amount: Number, most: int, unit: str, node: Node) -> None:
        message = f"{label(node)} needs a tensor of over {most:,} {unit}, which is beyond this device's kernels"
        self._f.require(self._f.apply("sle", amount, most), f"{message}. Pass smaller inputs, or use another device")

    def _compute_sizes(self, needed: Sequence[Size]) -> None:
        """Before any memory is taken for the step, since a size may make the host wait for the device."""
        for size in needed:
            self._memory.size(size)

    def _compute(
        self,
        node: Node,
        launch: Launch,
        account: Account,
        inputs: Sequence[Value],
        bindings: list[Storage],
        target: Storage,
    ) -> None:
        memory, sources = self._memory, sorted(account.nodes, key=lambda name: self._order.get(name, LASTING))
        for buffer, storage in zip(launch.kernel.buffers(), bindings, strict=True) if self._machine.most_bytes else ():
            most = min(self._machine.most_bytes, limits.MOST_IN_32_BITS * WIDTHS[buffer.pointer.element])
            self._require_at_most(storage.nbytes, most, "bytes", node)
        before = [self._staged(x, dims(x), memory.of(x)) for x in inputs] if self._traces else []
        name = self._launch(launch, account._replace(nodes=sources), bindings)
        memory.define(node.outputs[0], target)
        if self._traces:
            after = self._staged(node.outputs[0], accounts.shape_to_show(node), target)
            memory.flush()
            self._f.call("catch_up")
            key = f"kernels::{name} #{json.dumps([len(self.launches), *sources])}"
            self._commands.show(f"{key} inputs", before)
            self._commands.show(f"{key} {'scratch' if accounts.is_scratch(node) else 'outputs'}", [after])

    def _launch(self, launch: Launch, account: Account, bindings: list[Storage]) -> str:
        """Gives the name of the dispatch."""
        f, memory, kernel = self._f, self._memory, launch.kernel
        number, function = self._contents.function(kernel)
        given = self._given(launch)
        indices, grid = kernel.indices(), in_kernel(f, given)(kernel.grid)
        words = [f.i32(given[indices[at].name], shift) for at, shift in function.words]
        facts = account._replace(nbytes=spelled(self._graph, account.nbytes))._asdict()
        self._contents.dispatches.append({"name": function.name, **facts})
        self.launches.append(launch)
        if function.reads_table:
            table, written = memory.new(4 * len(words), 4 * len(words)), words
            memory.later(lambda: self._commands.write(written, table))
            bindings, words = [*bindings, table], []
        memory.later(lambda: self._commands.dispatch(number, grid, words, bindings, kernel.may_idle))
        return function.name

    def _staged(self, value: Value, shape: Dims, storage: Storage) -> str:
        """A view of a copy that the host can read."""
        copy = self._commands.on_host(storage.nbytes)
        self._memory.copy(storage, copy)
        return self._commands.view(copy, dtype(value), list(map(self._memory.size, shape)))

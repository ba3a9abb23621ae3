"""Writing the steps of a body in order, with its branches and loops."""

from collections.abc import Sequence

from onnx_ir import Node, Value

from shortrt.compiler.backend import nodes
from shortrt.compiler.backend.arena import Storage
from shortrt.compiler.backend.dispatches import Dispatcher
from shortrt.compiler.backend.memory import LASTING, Memory, byte_count
from shortrt.compiler.backend.steps import Body, Step
from shortrt.compiler.backend.vm import BUFFER, Function, Number
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, bodies, dims, kind, known_elements, label, operands
from shortrt.compiler.graph.operators.bodies import ending


def move_to_host(graph: Graph) -> None:
    """Make formulas of the numbers that steer a branch or a loop. The first `on_host` inputs of a node are such."""

    def steer(node: Node, count: int) -> None:
        with graph.at(node):
            for at in range(count):
                node.replace_input_with(at, graph.integers(*graph.elements(operands(node)[at])))
        node.meta["on_host"] = count

    for node in graph.nodes():
        if kind(node) == "If":
            steer(node, 1)
        elif kind(node) == "Loop":
            (body,) = bodies(node)
            body.inputs[1].replace_all_uses_with(graph.constant(True))
            known_to_host(graph, body.inputs[0])
            steer(node, 2)
            steer(ending(body), 1)
    graph.prune()


def known_to_host(graph: Graph, number: Value) -> None:
    """Have kernels be passed an input of a body that is only a number on the host."""
    assert number.graph is not None
    uses = [(user, at) for user, at in number.uses() if at < len(user.inputs) - len(user.meta.get("symbols", ()))]
    with graph.at(number.graph[0]):
        tensor = graph.integers(*graph.elements(number))
    for user, at in uses:
        user.replace_input_with(at, tensor)


class Control:
    """A tensor passes into or out of a body as a buffer that nothing else needs, and a number for each axis."""

    def __init__(self, f: Function, graph: Graph, memory: Memory, dispatcher: Dispatcher) -> None:
        self._f, self._graph, self._memory, self._dispatcher = f, graph, memory, dispatcher

    def run(self, body: Body) -> None:
        """Write all but the last step, which gives the results."""
        memory = self._memory
        for at, step in enumerate(body.steps):
            memory.body, memory.step = body, at
            node, name = step.node, kind(step.node)
            if step.traced is not None:
                self._dispatcher.nest(step, step.traced)
            elif name == nodes.KERNEL:
                self._dispatcher.layer(step)
            elif name == nodes.REQUIRE:
                place = "" if label(node).startswith("Assert ") else f" in {label(node)}"
                self._f.require(memory.size(*node.meta["formulas"]), node.meta["details"]["fault"] + place)
            elif name == nodes.EMPTY:
                memory.define(node.outputs[0], memory.like(node.outputs[0]))
            elif name in nodes.CONTROL:
                types = self._types(node.outputs)
                results = self._if(step, types) if name == "If" else self._loop(step, types)
                memory.body, memory.step = body, at
                self._receive(node.outputs, results)

    def _steering(self, node: Node) -> Number:
        known = known_elements(operands(node)[0])
        assert known is not None
        return self._memory.size(sizes.normal(known.item()))

    @staticmethod
    def _types(values: Sequence[Value]) -> list[str]:
        return [kind for value in values for kind in (BUFFER, *["i64"] * len(dims(value)))]

    def _hand_on(self, step: Step) -> list[Number]:
        memory = self._memory
        shapes = [list(map(memory.size, dims(value))) for value in step.takes]
        storages = memory.take(step.takes, step.shares)
        for storage in storages:
            storage.last = LASTING
        memory.read_back()
        return [each for storage, shape in zip(storages, shapes, strict=True) for each in (storage.buffer, *shape)]

    def _receive(self, values: Sequence[Value], given: Sequence[str]) -> None:
        memory, rest, buffers = self._memory, iter(given), []
        for value in values:
            buffers.append(next(rest))
            memory.bind(value, [next(rest) for _ in dims(value)])
        for value, buffer in zip(values, buffers, strict=True):
            memory.define(value, Storage(memory.size(byte_count(value)), owner=memory.body, buffer=buffer))

    def _if(self, step: Step, types: Sequence[str]) -> list[str]:
        f, condition = self._f, self._steering(step.node)
        self._memory.read_back()
        arms, after = [f.label(), f.label()], f.label()
        f.branch(condition, *arms)
        for arm, body in zip(arms, step.inner, strict=True):
            with self._memory.size.block():
                f.start(arm)
                self.run(body)
                f.jump(after, self._hand_on(body.steps[-1]), types)
        return f.start(after, types)

    def _loop(self, step: Step, types: Sequence[str]) -> list[str]:
        f, memory, (body,) = self._f, self._memory, step.inner
        limit, types = self._steering(step.node), ["i64", "i64", *types]
        head, inside, after = f.label(), f.label(), f.label()
        f.jump(head, [0, 1, *self._hand_on(step)], types)
        counter, goes_on, *carried = f.start(head, types)
        f.branch(f.select(goes_on, f.apply("slt", counter, limit), 0), inside, after)
        with memory.size.block():
            f.start(inside)
            memory.body, memory.step = body, 0
            memory.size.known[self._graph.elements(body.graph.inputs[0])[0]] = counter
            self._receive(body.graph.inputs[2:], carried)
            self.run(body)
            again = self._steering(body.steps[-1].node)
            results = self._hand_on(body.steps[-1])
            f.call("limit_memory")
            f.jump(head, [f.apply("addi", counter, 1), again, *results], types)
        f.start(after)
        return carried

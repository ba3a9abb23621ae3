"""Putting kernels into a graph, each with the element-wise operators that follow it as its epilogue."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import (
    OWN,
    Graph,
    attributes,
    constant,
    dims,
    dtype,
    is_tensor,
    kind,
    label,
    operands,
    rank,
    scalar,
)
from shortrt.compiler.graph.operators.levels import activation_levels
from shortrt.compiler.graph.operators.shaping import expand, reshape
from shortrt.compiler.graph.operators.tensors import as_operand, results_of
from shortrt.compiler.graph.recognition.layers import Unsuited
from shortrt.compiler.graph.selection.requantizing import shorten_roundings
from shortrt.compiler.graph.selection.reuse import Call, Writer
from shortrt.compiler.graph.sizes import Dims
from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.layers.epilogue import OPERATORS, Epilogue, Step

WIDEN = f"{OWN}.Widen"
_MOST_STEPS = 32
_MOST_TENSORS = 3  # each is a binding of the dispatch, and a stream of memory for its loop


def is_elementwise(node: Node | None) -> bool:
    """Whether an epilogue has this operator."""
    return kind(node).removeprefix(f"{OWN}.") in OPERATORS


def _is_scaled_row(factors: tuple[Value, ...]) -> bool:
    return rank(factors[0]) == 0 and constant(factors[1]) is not None


class Fuser:
    """Grows epilogues, and remembers which nodes have become part of a kernel. Kernels know values by name."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._nodes = list(graph.nodes())
        self._order = {node: index for index, node in enumerate(self._nodes)}
        self._taken: set[Node] = set()
        self.fused: list[Node] = []  # since the selector last looked
        self.kernels: list[str] = []  # likewise
        self._names: dict[Value, str] = {}
        self.values: dict[str, Value] = {}
        self.write = Writer(self.values)

    def free_nodes(self) -> Iterator[Node]:
        return (node for node in self.graph.nodes() if node not in self._taken)

    def free_users(self, value: Value) -> list[Node]:
        """In their order."""
        known = (self._nodes[at] for at in self._users(value) if at < len(self._nodes))
        return [node for node in known if node not in self._taken]

    def take(self, *nodes: Node) -> None:
        self._taken.update(nodes)
        self.fused += nodes

    def name(self, value: Value) -> str:
        self.values[name := self._names.setdefault(value, str(len(self._names)))] = value
        return name

    def tensor(self, value: Value | None) -> Tensor | None:
        """A value as a kernel's operand, if it can be one: float32 and not empty."""
        if value is None or not is_tensor(value) or 0 in dims(value) or dtype(value) != np.float32:
            return None
        return self.any_tensor(value)

    def any_tensor(self, value: Value) -> Tensor:
        return as_operand(self.name(value), value)

    def operand(self, value: Value) -> Tensor:
        if (tensor := self.tensor(value)) is None:
            raise Unsuited("it is empty, or not float32")
        return tensor

    def step(self, node: Node) -> Step:
        return Step(node.op_type, tuple(map(self.name, operands(node))), self.name(node.outputs[0]), attributes(node))

    def add(self, call: Call, shape: Dims) -> Value:
        """The result of a kernel."""
        return self.add_many(call, [shape])[0]

    def add_many(self, call: Call, shapes: Sequence[Dims]) -> list[Value]:
        self.kernels.append(call.kernel.name)
        return results_of(self.graph, *call, self.values, shapes)

    def define(self, name: str, call: Call) -> None:
        """Have a kernel compute a value."""
        self.graph.replace(self.values[name], self.add(call, dims(self.values[name])))

    def grow(
        self,
        epilogue: Epilogue,
        channel_axis: int,
        stored: Callable[[Value], Value] = lambda x: x,
        beside: Sequence[Value] = (),
        before: Node | None = None,
    ) -> Epilogue:
        """Extend an epilogue by the longest run of operators of which only the last result is used elsewhere.

        `stored(value)` is the tensor that holds a value in the kernel's own order of axes. The kernel may compute
        other values `beside` the source. If it has other results too, it takes only tensors from `before` a node.
        """
        start = self.values[epilogue.result]
        shape, inside, nodes, usable = dims(start), {start, *beside}, list[Node](), 0
        waiting, others = sorted({at for value in inside for at in self._users(value)}), set[Value]()
        while waiting and len(nodes) < _MOST_STEPS and (at := heapq.heappop(waiting)) < len(self._nodes):
            node = self._nodes[at]
            outside = [value for value in operands(node) if value not in inside]
            others.update(value for value in outside if value and constant(value) is None and rank(value))
            if not self._fits(node, outside, shape) or len(others) > _MOST_TENSORS:
                break
            if before and not all(self._precedes(value, before) for value in outside):
                break
            nodes.append(node)
            inside.add(node.outputs[0])
            if not waiting and kind(node) != WIDEN:  # the next kernel would rather read the integers
                usable = len(nodes)
            waiting = sorted({*waiting, *self._users(node.outputs[0])})

        self.take(*nodes[:usable])
        for node in nodes[:usable]:
            for value in operands(node):
                if value not in inside:
                    self.provide(epilogue, value, shape, channel_axis, stored)
            epilogue.steps.append(self.step(node))
        epilogue.element = self.any_tensor(self.values[epilogue.result]).element
        shorten_roundings(self.graph, epilogue)
        return epilogue

    def provide(
        self, epilogue: Epilogue, value: Value, shape: Dims, channel_axis: int, stored: Callable[[Value], Value]
    ) -> str:
        """Give an epilogue a value that broadcasts to its shape, by its name. One that is cheaper to compute is."""
        name, node, array = self.name(value), value.producer(), constant(value)
        padded = (1,) * (len(shape) - rank(value)) + dims(value)
        if (number := scalar(value)) is not None:
            epilogue.scalars[name] = number
        elif array is not None and array.size == padded[channel_axis] == shape[channel_axis]:
            epilogue.channels[name] = array
        elif levels := activation_levels(self.graph, value):
            inputs = tuple(self.provide(epilogue, each, shape, channel_axis, stored) for each in levels)
            epilogue.steps.append(Step("Widen", inputs, name))
        elif node and kind(node) == "Mul" and any(map(_is_scaled_row, permutations(operands(node)))):
            for each in operands(node):
                self.provide(epilogue, each, shape, channel_axis, stored)
            epilogue.steps.append(self.step(node))
        else:
            # An axis of it that is spelled otherwise may prove to be 1, which the kernel would not repeat.
            wanted = [1 if own == 1 else whole for own, whole in zip(padded, shape, strict=True)]
            whole = reshape(self.graph, value, padded)
            epilogue.tensors[name] = self.any_tensor(stored(expand(self.graph, whole, wanted)))
        return name

    def _users(self, value: Value) -> list[int]:
        """The places of a value's users in the graph's order. A node that is newer than that order comes last."""
        return sorted({self._order.get(user, len(self._nodes)) for user in value.consumers()})

    def _precedes(self, value: Value, node: Node) -> bool:
        source = value.producer()
        return source is None or self._order.get(source, len(self._nodes)) < self._order[node]

    def _fits(self, node: Node, outside: list[Value], shape: Dims) -> bool:
        if not is_elementwise(node) or node in self._taken or node.graph is not self.graph.cursor.graph:
            return False
        if self.graph.options.by_node and label(node) != label(self.graph.cursor):
            return False
        return dims(node.outputs[0]) == shape and all(self.tensor(x) and rank(x) <= len(shape) for x in outside)


def with_bias(result: str, bias: Array | None) -> Epilogue:
    """An epilogue that gives `result` by adding a bias to each channel, if there is one."""
    if bias is None:
        return Epilogue(result)
    return Epilogue("\0product", [Step("Add", ("\0product", "\0bias"), result)], channels={"\0bias": bias})

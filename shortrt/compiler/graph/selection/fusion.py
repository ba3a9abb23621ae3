"""Putting kernels into a graph, each with the element-wise operators that follow it as its epilogue."""

import heapq
from collections.abc import Callable, Iterator

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import Graph, attributes, constant, dims, dtype, is_tensor, kind, operands, scalar
from shortrt.compiler.graph.operators.tensors import result_of
from shortrt.compiler.graph.recognition.layers import Unsuited
from shortrt.compiler.graph.sizes import Dims
from shortrt.dtypes import Array
from shortrt.kernels.epilogue import OPERATORS, Epilogue, Step
from shortrt.kernels.kernel import Kernel, Tensor

_MOST_STEPS = 24
_MOST_TENSORS = 3  # each is a binding of the dispatch, and a stream of memory for its loop


def fixed_sizes(shape: Dims) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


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

    def free_nodes(self) -> Iterator[Node]:
        return (node for node in self.graph.nodes() if node not in self._taken)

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
        return Tensor(self.name(value), fixed_sizes(dims(value)))

    def operand(self, value: Value) -> Tensor:
        if (tensor := self.tensor(value)) is None:
            raise Unsuited("it is empty, or not float32")
        return tensor

    def step(self, node: Node) -> Step:
        return Step(node.op_type, tuple(map(self.name, operands(node))), self.name(node.outputs[0]), attributes(node))

    def add(self, kernel: Kernel, shape: Dims) -> Value:
        """The result of a kernel."""
        self.kernels.append(kernel.name)
        return result_of(self.graph, kernel, self.values, shape)

    def define(self, name: str, kernel: Kernel) -> None:
        """Have a kernel compute a value."""
        self.graph.replace(self.values[name], self.add(kernel, dims(self.values[name])))

    def grow(self, epilogue: Epilogue, channel_axis: int, stored: Callable[[Value], Value] = lambda x: x) -> Epilogue:
        """Extend an epilogue by the longest run of operators of which only the last result is used elsewhere.

        `stored(value)` is the tensor that holds a value in the kernel's own order of axes.
        """
        start = self.values[epilogue.result]
        shape, inside, nodes, usable = dims(start), {start}, list[Node](), 0
        waiting, others = self._users(start), set[Value]()
        while waiting and len(nodes) < _MOST_STEPS and (at := heapq.heappop(waiting)) < len(self._nodes):
            node = self._nodes[at]
            outside = [value for value in operands(node) if value not in inside]
            others.update(value for value in outside if constant(value) is None)
            if not self._fits(node, outside, shape, channel_axis) or len(others) > _MOST_TENSORS:
                break
            nodes.append(node)
            inside.add(node.outputs[0])
            if not waiting:
                usable = len(nodes)
            waiting = sorted({*waiting, *self._users(node.outputs[0])})

        for node in nodes[:usable]:
            self.take(node)
            for value in operands(node):
                if value in inside:
                    continue
                if (number := scalar(value)) is not None:
                    epilogue.scalars[self.name(value)] = number
                elif (array := constant(value)) is not None and array.size == shape[channel_axis]:
                    epilogue.channels[self.name(value)] = array
                else:
                    tensor = self.tensor(stored(value))
                    assert tensor is not None
                    epilogue.tensors[self.name(value)] = tensor
            epilogue.steps.append(self.step(node))
        return epilogue

    def _users(self, value: Value) -> list[int]:
        """The places of a value's users in the graph's order. A node that is newer than that order comes last."""
        return sorted({self._order.get(user, len(self._nodes)) for user in value.consumers()})

    def _fits(self, node: Node, outside: list[Value], shape: Dims, channel_axis: int) -> bool:
        if kind(node) not in OPERATORS or node in self._taken or node.graph is not self.graph.cursor.graph:
            return False
        along_channels = [1] * len(shape)
        along_channels[channel_axis] = shape[channel_axis]
        for value in outside:
            if self.tensor(value) is None or len(own := dims(value)) > len(shape):
                return False
            padded = [1] * (len(shape) - len(own)) + list(own)
            small = constant(value) is not None and (set(own) <= {1} or padded == along_channels)
            # The kernel checks that the dynamic sizes agree.
            if not small and fixed_sizes(own) != fixed_sizes(shape):
                return False
        return True


def with_bias(result: str, bias: Array | None) -> Epilogue:
    """An epilogue that gives `result` by adding a bias to each channel, if there is one."""
    if bias is None:
        return Epilogue(result)
    return Epilogue("\0product", [Step("Add", ("\0product", "\0bias"), result)], channels={"\0bias": bias})

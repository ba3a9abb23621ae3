"""Choosing the element-wise operators that follow a kernel into its epilogue."""

import heapq
import math
from collections.abc import Callable

import numpy as np
from onnx import NodeProto

from shortrt.compiler.kernels.epilogue import OPERATORS, Epilogue, Step
from shortrt.compiler.onnx_graph import Dims, Graph, attributes, kind

_MOST_STEPS = 24
_MOST_TENSORS = 3  # each is a binding of the dispatch, and a stream of memory for its loop


class Fuser:
    """Grows epilogues, and remembers which nodes have become part of a kernel."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._taken: set[int] = set()
        self._order = {id(node): index for index, node in enumerate(graph.nodes)}

    def take(self, *nodes: NodeProto) -> None:
        self._taken.update(map(id, nodes))

    def is_taken(self, node: NodeProto) -> bool:
        return id(node) in self._taken

    def grow(self, epilogue: Epilogue, channel_axis: int, stored: Callable[[str], str] = str) -> Epilogue:
        """Extend an epilogue by the longest run of operators of which only the last result is used elsewhere.

        `stored(name)` is the tensor that holds a value in the kernel's own order of axes.
        """
        graph, start = self.graph, epilogue.result
        dims = graph.dims(start)
        assert dims is not None
        inside, nodes, usable = {start}, list[NodeProto](), 0
        waiting = sorted(self._order[id(user)] for user in graph.users[start])
        others: set[str] = set()
        # In the graph's own order, so that no operand from outside can depend on a value from inside.
        while waiting and len(nodes) < _MOST_STEPS and inside.isdisjoint(graph.outputs):
            node = graph.nodes[heapq.heappop(waiting)]
            operands = [name for name in node.input if name not in inside]
            others.update(name for name in operands if graph.constant(name) is None)
            if not self._fits(node, operands, dims, channel_axis) or len(others) > _MOST_TENSORS:
                break
            nodes.append(node)
            inside.add(node.output[0])
            if not waiting:
                usable = len(nodes)
            waiting = sorted({*waiting, *(self._order[id(user)] for user in graph.users[node.output[0]])})

        for node in nodes[:usable]:
            self.take(node)
            for name in set(node.input) - inside:
                constant, tensor = graph.constant(name), None
                if (scalar := graph.scalar(name)) is not None:
                    epilogue.scalars[name] = scalar
                elif constant is not None and constant.size == dims[channel_axis]:
                    epilogue.channels[name] = constant
                else:
                    tensor = graph.tensor(stored(name))
                    assert tensor is not None
                    epilogue.tensors[name] = tensor
            epilogue.steps.append(Step(node.op_type, tuple(node.input), node.output[0], attributes(node)))
        return epilogue

    def _fits(self, node: NodeProto, operands: list[str], dims: Dims, channel_axis: int) -> bool:
        if kind(node) not in OPERATORS or self.is_taken(node):
            return False
        along_channels: list[int | str | None] = [1] * len(dims)
        along_channels[channel_axis] = dims[channel_axis]
        for name in operands:
            own = self.graph.dims(name)
            if own is None or len(own) > len(dims) or self.graph.tensor(name) is None:
                return False
            padded = (1,) * (len(dims) - len(own)) + own
            small = self.graph.constant(name) is not None and (math.prod(own) == 1 or list(padded) == along_channels)  # type: ignore[arg-type]
            if not small and (own != dims or None in dims):
                return False
        return True


def with_bias(result: str, bias: np.ndarray | None) -> Epilogue:
    """An epilogue that gives `result` by adding a bias to each channel, if there is one."""
    if bias is None:
        return Epilogue(result)
    source, name = f"{result}\0product", f"{result}\0bias"  # no name in a graph has a NUL
    return Epilogue(source, [Step("Add", (source, name), result)], channels={name: bias})

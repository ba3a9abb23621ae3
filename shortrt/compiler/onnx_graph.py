"""An ONNX graph that is rewritten by giving a value a new definition. What is then unused drops out at the end."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from shortrt.compiler.kernels.kernel import Kernel, Tensor
from shortrt.compiler.onnx_reading import subgraphs

Dims = tuple[int | str | None, ...]  # a size, the name of one, or nothing
KERNEL = "ShortrtKernel"


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def reads(node: NodeProto) -> Iterator[str]:
    """Every name that a node uses, also from inside its bodies."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from reads(inner)


def kind(node: NodeProto | None) -> str:
    """The name of a standard operator, else the empty string."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


class Graph:
    """`nodes` and `users` describe the graph as it was when this object was made; `producer` follows the rewrites."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        graph = model.graph
        self.opset = next((opset.version for opset in model.opset_import if not opset.domain), 0)
        self.nodes = list(graph.node)
        self.outputs = [value.name for value in graph.output]
        self.kernels: dict[str, Kernel] = {}  # by result
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        self._types = {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}
        self._constants: dict[str, TensorProto] = {}
        for tensor in graph.initializer:
            self._set_constant(tensor.name, tensor)
        self.users: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(reads(node)):
                self.users[name].append(node)
            if kind(node) == "Constant" and node.attribute[0].name == "value":
                self._set_constant(node.output[0], node.attribute[0].t)

    def _set_constant(self, name: str, tensor: TensorProto) -> None:
        self._constants[name] = tensor
        self._types[name] = helper.make_tensor_type_proto(tensor.data_type, list(tensor.dims))

    def producer(self, name: str) -> NodeProto | None:
        return self._producers.get(name)

    def only_user(self, name: str) -> NodeProto | None:
        users = self.users[name]
        return users[0] if len(users) == 1 and name not in self.outputs else None

    def follows_input_values(self, name: str) -> bool:
        """Whether a value depends on more of the inputs than their shapes."""
        pending, seen = [name], {name, ""}
        while pending:
            node = self.producer(name := pending.pop())
            if node is None and name not in self._constants:
                return True
            if node is not None and kind(node) not in ("Shape", "Size"):
                pending += [source for source in node.input if source not in seen]
                seen.update(node.input)
        return False

    def element_type(self, name: str) -> int:
        return int(self._types.get(name, TypeProto()).tensor_type.elem_type)

    def dims(self, name: str) -> Dims | None:
        """None if not even the rank is known."""
        tensor = self._types.get(name, TypeProto()).tensor_type
        if not tensor.HasField("shape"):
            return None
        return tuple(d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim)

    def tensor(self, name: str) -> Tensor | None:
        """A value as a kernel's operand, if it can be one: float32, of known rank and not empty."""
        dims = self.dims(name)
        if dims is None or 0 in dims or self.element_type(name) != TensorProto.FLOAT:
            return None
        return Tensor(name, tuple(size if isinstance(size, int) else None for size in dims))

    def constant(self, name: str) -> NDArray[Any] | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def scalar(self, name: str) -> float | None:
        """The value of a constant with one element."""
        tensor = self._constants.get(name)
        return None if tensor is None or math.prod(tensor.dims) != 1 else float(numpy_helper.to_array(tensor).item())

    def declare(self, hint: str, element_type: int, dims: Iterable[int | str | None]) -> str:
        """A new name, with a type but as yet no definition."""
        names = (f"{hint}.{i}" for i in itertools.count(len(self._types)))
        name = next(name for name in names if name not in self._types and name not in self._producers)
        self._types[name] = helper.make_tensor_type_proto(element_type, list(dims))
        return name

    def add_constant(self, array: NDArray[Any]) -> str:
        name = self.declare("constant", TensorProto.UNDEFINED, ())
        self._set_constant(name, numpy_helper.from_array(array, name))
        return name

    def integers(self, values: int | Iterable[int]) -> str:
        return self.add_constant(np.array(values if isinstance(values, int) else list(values), np.int64))

    def define(self, name: str, operator: str, *inputs: str, **attributes: Any) -> str:
        """Make `name`, which keeps its type, the result of an operator."""
        self._producers[name] = helper.make_node(operator, inputs, [name], name, **attributes)
        return name

    def rename(self, node: NodeProto, element_type: int) -> str:
        """Give a node's first result a new name and type, which leaves the old name to be defined."""
        node.output[0] = name = self.declare(node.op_type, element_type, self.dims(node.output[0]) or ())
        self._producers[name] = node
        return name

    def add(self, operator: str, inputs: Sequence[str], element_type: int, dims: Dims, **attributes: Any) -> str:
        """The result of a new node."""
        return self.define(self.declare(operator, element_type, dims), operator, *inputs, **attributes)

    def define_by_kernel(self, name: str, kernel: Kernel) -> None:
        operands = [x if isinstance(x, str) else self.add_constant(x) for x in kernel.operands]
        kernel.operands.clear()  # the weights are large
        self.kernels[name] = kernel
        self.define(name, KERNEL, *operands, result=name)

    def add_kernel(self, kernel: Kernel) -> Tensor:
        """The result of a new kernel."""
        name = self.declare(kernel.name, TensorProto.FLOAT, kernel.result_shape)
        self.define_by_kernel(name, kernel)
        return Tensor(name, kernel.result_shape)

    def to_model(self) -> ModelProto:
        """The nodes and constants that the outputs need, in an order that they can run in."""
        old, model = self._model, ModelProto(ir_version=self._model.ir_version)
        model.opset_import.extend(old.opset_import)
        graph = model.graph
        graph.name = old.graph.name
        graph.input.extend(old.graph.input)
        graph.output.extend(old.graph.output)
        initializers = {name for name in self._constants if name not in self._producers}
        # Depth first, with a stack of our own: models are deeper than Python's.
        seen: set[str] = set()
        pending: list[str | NodeProto] = [*reversed(self.outputs)]
        while pending:
            item = pending.pop()
            if not isinstance(item, str):
                graph.node.append(item)
                typed = [name for name in item.output if name in self._types and name not in self.outputs]
                graph.value_info.extend(helper.make_value_info(name, self._types[name]) for name in typed)
            elif item not in seen:
                seen.add(item)
                if item in initializers:
                    graph.initializer.add().CopyFrom(self._constants[item])
                elif node := self.producer(item):
                    seen.update(node.output)
                    pending += [node, *reversed(list(reads(node)))]
        return model

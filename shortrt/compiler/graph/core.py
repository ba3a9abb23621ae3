"""Reading and editing a graph.

Every value has an element type and a size for each axis from the moment that its node is visited, and keeps them. A
constant is a value without a node. Nodes of shortrt's own domain hold formulas: their last inputs are the tensors from
which the formulas' symbols are read when the program runs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from shortrt.compiler.failures import Refusal
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.dtypes import Array, DType
from shortrt.errors import CompileError
from shortrt.kernels.targets.machine import Machine

OWN = "shortrt"  # the domain
MOST_ELEMENTS = 64  # of a tensor that is followed as a list of sizes

Result = Value | Sequence[Value | None] | None  # what replaces a node's results; None leaves the node as it is


class Conflict(CompileError):
    """The sizes of a node's operands can never fit."""


class Choice(NamedTuple):
    """The kernels that a layer got, or none if it becomes primitives, and the other source nodes that they compute."""

    kernels: Sequence[str]
    why: str
    fused: Sequence[str] = ()


class Options(NamedTuple):
    """How a graph is rewritten."""

    simplifies: bool = True
    machine: Machine | None = None  # the CPU for which its layers get kernels. Without one, they become primitives.
    device: Machine = Machine(4, 16)  # for which the primitives are scheduled
    by_node: bool = False  # no kernel may take in a second node of the source


class Origin(NamedTuple):
    """Where a symbol is read: an axis of a tensor, or an element of it in row-major order."""

    value: Value
    position: int
    is_element: bool = False


def kind(node: Node | None) -> str:
    """The operator's name, after its domain unless it is a standard one."""
    return "" if node is None else f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attributes(node: Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def operands(node: Node, count: int = 0) -> list[Any]:
    """A node's inputs, with None for those that are left out, up to `count`."""
    return [*node.inputs, *[None] * (count - len(node.inputs))]


def bodies(node: Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def label(node: Node) -> str:
    """The node of the source that this one is, or was made for."""
    return str(
        node.meta.get("source") or f"{node.op_type} {node.name or next((v.name for v in node.outputs if v.name), '')}"
    )


def refusal(node: Node, case: str, remedy: str = "Export the model without it.") -> Refusal:
    return Refusal([(label(node), f"{node.op_type} {case}".strip(), remedy)])


def is_tensor(value: Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.shape is not None


def dims(value: Value) -> Dims:
    assert value.shape is not None
    return tuple(map(sizes.from_dim, value.shape.dims))


def rank(value: Value) -> int:
    return len(dims(value))


def dtype(value: Value) -> DType:
    assert value.dtype is not None
    return value.dtype.numpy()


def declare(value: Value, element: DType, shape: Sequence[Size]) -> Value:
    value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(element)), ir.Shape(map(sizes.to_dim, shape))
    return value


def constant(value: Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def scalar(value: Value | None) -> float | None:
    """The number in a constant with one element."""
    array = constant(value)
    return None if array is None or array.size != 1 else float(array.item())


def known_elements(value: Value) -> Array | None:
    """A constant, or an array of formulas for a tensor that follows from sizes alone."""
    node = value.producer()
    if node is None or kind(node) != f"{OWN}.Sizes":
        return constant(value)
    return np.array(node.meta["formulas"], object).reshape(dims(value))


def only_user(value: Value) -> Node | None:
    """The one node that reads a value, if it runs whenever the value is computed."""
    users, source = value.consumers(), value.producer()
    return users[0] if len(users) == 1 and source is not None and users[0].graph is source.graph else None


class Graph:
    """A model under change. New nodes go before `cursor`, and `visit` sees each as soon as it is made."""

    def __init__(
        self, model: ir.Model, visit: Callable[["Graph", Node], Sequence[Value | None]], options: Options
    ) -> None:
        self.model, self.options = model, options
        self.machine, self.device = options.machine, options.machine or options.device
        self.is_gpu, self.workgroups = self.device.gpu, self.device.workgroups
        ir.set_value_magic_handler(_Arithmetic(self))
        self.opset = model.opset_imports.get("", 0)
        self.cursor: Node
        self.origins: dict[Size, Origin] = {}
        self.namesakes: dict[Size, Size] = {}  # for each dynamic axis of an input, the first one of the same name
        self.stated: dict[str | None, tuple[Any, ir.Shape | None]] = {}  # the source's word on types and shapes
        self.trusts_stated = False
        self.seen: dict[object, Node] = {}  # nodes by what they compute
        self.refusals: list[Refusal] = []
        self.choices: dict[str, Choice] = {}  # by source node
        self.costs: dict[str, Any] = {}  # likewise
        self.visit = visit
        self._small: dict[object, Value] = {}
        self._elements: dict[tuple[Value, int], Size] = {}
        self._names = (f"\0{number}" for number in itertools.count())  # no name in a model has a NUL

    def nodes(self) -> Iterator[Node]:
        """Every node that is still there, also in bodies, each while it is the cursor."""
        for node in list(self.model.graph.all_nodes()):
            if node.graph is not None:
                self.cursor = node
                yield node

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        before, self.cursor = getattr(self, "cursor", node), node
        yield
        self.cursor = before

    def constant(self, data: Any, element: DType | type | None = None) -> Value:
        array = np.asarray(data, element)
        key = array.size <= MOST_ELEMENTS and (array.dtype, array.shape, array.tobytes())  # 0.0 is not -0.0
        if key not in self._small:
            value = declare(Value(name=next(self._names), const_value=ir.tensor(array)), array.dtype, array.shape)
            if not key:
                return value
            self._small[key] = value
        return self._small[key]

    def integers(self, formulas: Any, element: DType | type = np.int64) -> Value:
        """A tensor that holds a size, or an array of them."""
        array = np.array(formulas, object)
        flat = [sizes.normal(size) for size in array.flat]
        if sizes.is_fixed(flat):
            return self.constant(np.array([wrapped(size) for size in flat]).astype(element).reshape(array.shape))
        return self.own("Sizes", [], flat, np.dtype(element), array.shape)

    def add(self, operator: str, *inputs: Any, **options: Any) -> Value:
        """The result of a standard operator. A list among the inputs holds sizes, and a number has the first's type."""
        result: Value = self.add_many(1, operator, *inputs, **options)[0]
        return result

    def add_many(self, count: int, operator: str, /, *inputs: Any, **options: Any) -> list[Any]:
        typed = next((each for each in inputs[operator == "Where" :] if isinstance(each, Value)), None)

        def lift(operand: Any) -> Value | None:
            if operand is None or isinstance(operand, Value):
                return operand
            if isinstance(operand, list | tuple):
                return self.integers(operand)
            return self.constant(operand, dtype(typed) if typed and type(operand) in (int, float) else None)

        return list(self._insert(ir.node(operator, list(map(lift, inputs)), options, num_outputs=count)))

    def again(self, node: Node, *inputs: Any, **changes: Any) -> list[Any]:
        """The results of a node's operator for other inputs. An attribute that is changed to None is left out."""
        options = {name: value for name, value in {**node.attributes, **changes}.items() if value is not None}
        return self.add_many(len(node.outputs), node.op_type, *inputs, **options)

    def cast(self, value: Value, element: DType | type) -> Value:
        if dtype(value) == element:
            return value
        return self.add("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(element))))

    def own(
        self,
        operator: str,
        inputs: Sequence[Value | None],
        formulas: Sequence[Size],
        element: DType,
        shape: Sequence[Size],
        /,
        **details: Any,
    ) -> Value:
        """The result of one of shortrt's own operators, which docs/architecture.md lists."""
        return self.own_many(operator, inputs, formulas, [(element, shape)], **details)[0]

    def own_many(
        self,
        operator: str,
        inputs: Sequence[Value | None],
        formulas: Sequence[Size],
        results: Sequence[tuple[DType, Sequence[Size]]],
        /,
        **details: Any,
    ) -> list[Value]:
        formulas = tuple(map(sizes.normal, formulas))
        read = [(each, self.origins[each]) for each in sizes.symbols_in(formulas) if each in self.origins]
        node = Node(OWN, operator, [*inputs, *(origin.value for _, origin in read)], num_outputs=len(results))
        symbols = tuple((each, origin.position, origin.is_element) for each, origin in read)
        node.meta.update(formulas=formulas, symbols=symbols, details=details)
        for value, (element, shape) in zip(node.outputs, results, strict=True):
            declare(value, element, shape)
        return [value for value in self._insert(node) if value is not None]

    def variable(self, element: DType | type, shape: Sequence[Size]) -> Value:
        """An input for a new body."""
        return declare(Value(name=next(self._names)), np.dtype(element), shape)

    def adopt(self, node: Node) -> None:
        """Have a new node stand for the cursor's source, under names that the model states nothing about."""
        node.name, node.meta["source"] = next(self._names), label(self.cursor)
        for value in node.outputs:
            value.name = value.name if value.name == "" else next(self._names)

    def place(self, node: Node) -> None:
        """Put a node in as it is."""
        self.adopt(node)
        assert self.cursor.graph is not None
        self.cursor.graph.insert_before(self.cursor, node)

    def _insert(self, node: Node) -> Sequence[Value | None]:
        if kind(node) == kind(self.cursor):  # a repair that makes its own operator again must not be repeated
            node.meta["repairs"] = self.cursor.meta.get("repairs", ())
        self.place(node)
        with self.at(node):
            return self.visit(self, node)

    def require(self, condition: Size, fault: str = "the sizes do not agree") -> None:
        """Have a call fail unless a condition holds. If it never can, fail now."""
        if (condition := sizes.normal(condition)) == 0:
            raise Conflict(f"{fault} in {label(self.cursor)}")
        if not isinstance(condition, int):
            self.own("Require", [], [condition], np.dtype(bool), (), fault=fault)

    def require_equal(self, *shapes: Sequence[Size]) -> None:
        if len({len(shape) for shape in shapes}) > 1:
            raise Conflict(f"the numbers of axes do not agree in {label(self.cursor)}")
        for first, *others in zip(*shapes, strict=True):
            for other in others:
                self.require(sizes.equal(first, other))

    def unknown(self, value: Value, axis: int) -> Size:
        """A new symbol for the size of an axis."""
        self.origins[size := sizes.symbol()] = Origin(value, axis)
        return size

    def elements(self, value: Value) -> list[Size]:
        """The integers in a small tensor. Those that depend on the inputs' values are read back from the device."""
        if (known := known_elements(value)) is not None:
            return [sizes.normal(size) for size in known.flat]
        if not sizes.is_fixed(dims(value)):
            raise CompileError(
                f"The node {label(self.cursor)!r} takes a list of sizes whose length is known only at run time.\n"
                "Fix the shapes of the model's inputs, with shapes=."
            )
        value = self.cast(value, np.int64)
        for at in range(sizes.product(dims(value))):
            if (value, at) not in self._elements:
                self._elements[value, at] = size = sizes.symbol(signed=True)
                self.origins[size] = Origin(value, at, is_element=True)
        return [self._elements[value, at] for at in range(sizes.product(dims(value)))]

    def replace(self, old: Value, new: Value) -> None:
        old.replace_all_uses_with(new)
        for size, origin in self.origins.items():
            if origin.value is old:
                self.origins[size] = origin._replace(value=new)

    def remove(self, node: Node) -> None:
        """Take a node out, with its bodies."""
        for body in bodies(node):
            self.discard(body)
        for at in range(len(node.inputs)):
            node.replace_input_with(at, None)
        assert node.graph is not None
        node.graph.remove(node)

    def discard(self, body: ir.Graph) -> None:
        """Have a body that is no longer needed let go of the values around it."""
        for node in list(body):
            self.remove(node)

    def prune(self) -> None:
        """Remove the nodes that no result needs. The checks of sizes stay, since other nodes were changed on trust."""
        self.model.graph.sort()
        self._prune(self.model.graph)

    def _prune(self, body: ir.Graph) -> None:
        for node in reversed(list(body)):
            if kind(node) == f"{OWN}.Require" or any(each.uses() or each.is_graph_output() for each in node.outputs):
                for inner in bodies(node):
                    self._prune(inner)
            else:
                self.remove(node)


class _Arithmetic:
    """Gives values Python's + - * and /. An operand that is no value is a constant of the other's type."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        def apply(*given: Any) -> Value:
            element = next(dtype(x) for x in given if isinstance(x, Value))
            return self._graph.add(operator, *(x if isinstance(x, Value) else np.asarray(x, element) for x in given))

        return apply


def wrapped(number: int) -> int:
    """As 64-bit arithmetic leaves a number."""
    return (number + 2**63) % 2**64 - 2**63

"""From a prepared graph to MLIR bytecode: standard operators through IREE's importer, shortrt's own as text."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx import helper
from onnx_ir import Node, Value, serde

from shortrt.compiler import irtools
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, bodies, constant, dims, is_tensor, kind, label, operands
from shortrt.compiler.graph.operators.bodies import END
from shortrt.compiler.graph.own_mlir import TensorType, write
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.streams import Library

_OWN = "Shortrt"  # the one operator that stands for all of ours in the importer
_TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[(.*)\],(?:[su](?=i\d))?(.*)>")


def to_mlir(graph: Graph) -> tuple[bytes, dict[str, int]]:
    """A module whose one public function is `main`, and how many times it calls each kind of kernel."""
    writer = _Writer(graph)
    info = onnx_importer.ModelInfo(writer.model)
    with ir.Context() as context, ir.Location.unknown():
        module = info.create_module(context)
        onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
        library = Library()
        kernels: Counter[str] = Counter()
        for op in list(irtools.descendants(module.operation)):
            if op.name == "torch.operator" and op.attributes["name"].value == f"onnx.{_OWN}":
                node = writer.own[op.attributes["torch.onnx.index"].value]
                if kernel := node.meta["details"].get("kernel"):
                    kernels[kernel.name] += 1
                with ir.InsertionPoint(op), op.location:
                    inputs = list(map(_from_torch, op.operands))
                    result = _call(library, kernel, inputs) if kernel else _splice(op, node, inputs)
                    if result is not None:  # The graph may know more sizes than the operation, or fewer.
                        _stand_for(_create("tensor.cast", _builtin(op.result), result), op.result)
                op.erase()
        for op in reversed(list(irtools.descendants(module.operation))):
            is_loop = op.name == "torch.operator" and op.attributes["name"].value == "onnx.Loop"
            if is_loop and all(_TORCH_TENSOR.fullmatch(str(value.type)) for value in op.results):
                _write_loop(op)
        definitions = ir.Module.parse(library.text())
        for definition in list(definitions.body.operations):
            module.body.append(definition)
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
    return stream.getvalue(), dict(kernels)


class _Writer:
    """Spells a graph as the protobuf that the importer takes, with names of its own for the values."""

    def __init__(self, graph: Graph) -> None:
        self.own: list[Node] = []
        self._names: dict[Value | None, str] = {None: ""}
        opsets = [helper.make_opsetid(*each) for each in graph.model.opset_imports.items()]
        self.model = onnx.ModelProto(ir_version=graph.model.ir_version, opset_import=opsets)
        self._graph = graph
        self._write(graph.model.graph, self.model.graph, None)
        self.model.graph.name = "main"

    def _name(self, value: Value | None) -> str:
        if value not in self._names:
            self._names[value] = f"v{len(self._names)}"
            if (array := constant(value)) is not None:
                serde.serialize_tensor_into(self.model.graph.initializer.add(), onnx_ir.tensor(array))
                self.model.graph.initializer[-1].name = self._names[value]
        return self._names[value]

    def _described(self, value: Value) -> onnx.ValueInfoProto:
        return serde.serialize_value(value, name=self._name(value))

    def _retyped(self, into: onnx.GraphProto, value: Value, like: Value, node: Node) -> Value:
        """The same tensor, with dynamic sizes where `like` has them."""
        new = Value(type=like.type, shape=like.shape)
        cast = Node(OWN, "Retype", [])
        cast.meta.update(formulas=(), symbols=(), details={})
        if is_tensor(value) and sizes.where_fixed(dims(value)) != sizes.where_fixed(dims(like)):
            self._add(into, _OWN, [value], [new], label(node), index=len(self.own))
            self.own.append(cast)
        else:
            self._add(into, "Identity", [value], [new], label(node))
        return new

    def _add(
        self,
        into: onnx.GraphProto,
        operator: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        name: str,
        **more: Any,
    ) -> onnx.NodeProto:
        names = [list(map(self._name, side)) for side in (inputs, outputs)]
        into.node.append(helper.make_node(operator, names[0], names[1], name, **more))  # a diagnostic gives the name
        into.value_info.extend(map(self._described, outputs))
        added: onnx.NodeProto = into.node[-1]
        return added

    def _write(self, body: onnx_ir.Graph, into: onnx.GraphProto, owner: Node | None) -> None:
        into.input.extend(map(self._described, body.inputs))
        for node in body:
            inputs = operands(node)
            if kind(node) == END:
                wanted = inputs if owner is None else [*inputs[: kind(owner) == "Loop"], *owner.outputs]
                ends = [self._retyped(into, *pair, node) for pair in zip(inputs, wanted, strict=True)]
                into.output.extend(map(self._described, ends))
            elif kind(node) == f"{OWN}.Reshape" and sizes.is_fixed(dims(inputs[0]) + dims(node.outputs[0])):
                # IREE fuses across a reshape that it has worked out itself, and with fixed sizes it is right.
                shape = self._graph.constant(dims(node.outputs[0]), np.int64)
                self._add(into, "Reshape", [inputs[0], shape], node.outputs, label(node))
            elif node.domain == OWN:
                self._add(into, _OWN, inputs, node.outputs, label(node), index=len(self.own))
                self.own.append(node)
            else:
                if kind(node) == "Loop":
                    pairs = zip(inputs[2:], node.outputs, strict=True)
                    inputs[2:] = [self._retyped(into, *pair, node) for pair in pairs]
                proto = self._add(into, node.op_type, inputs, node.outputs, label(node))
                proto.domain = node.domain
                for name, attribute in node.attributes.items():
                    if attribute.value in bodies(node):
                        inner = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
                        self._write(attribute.value, inner, node)
                    else:
                        proto.attribute.append(serde.serialize_attribute(attribute))


def _create(name: str, type: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [type], list(operands), attributes).result


def _tensor_type(value: ir.Value) -> TensorType:
    """The ordinary type of one of torch's tensors, whose integers have no sign."""
    match = _TORCH_TENSOR.fullmatch(str(value.type))
    assert match is not None
    return TensorType(tuple(None if size == "?" else int(size) for size in match[1].split(",") if size), match[2])


def _builtin(value: ir.Value) -> ir.Type:
    return ir.Type.parse(str(_tensor_type(value)))


def _from_torch(value: ir.Value) -> ir.Value:
    return _create("torch_c.to_builtin_tensor", _builtin(value), value)


def _stand_for(tensor: ir.Value, old: ir.Value) -> None:
    old.replace_all_uses_with(_create("torch_c.from_builtin_tensor", old.type, tensor))


def _write_loop(op: ir.Operation) -> None:
    """A Loop as an `scf.while`. IREE's own conversion takes a body of nothing but its own operators."""
    body, (*inside, end) = op.regions[0].blocks[0], irtools.children(op)
    i1, i64 = map(ir.IntegerType.get_signless, (1, 64))

    def number(value: int, type: ir.Type) -> ir.Value:
        return _create("arith.constant", type, value=ir.IntegerAttr.get(type, value))

    with ir.InsertionPoint(op), op.location:
        limit, _, *initial = map(_from_torch, op.operands)
        # The tensors come first. IREE crashes if it drops the condition from the results, and so moves those after it.
        limit, state = _create("tensor.extract", i64, limit), [*initial, number(0, i64), number(1, i1)]
        types = [value.type for value in state]
        loop = ir.Operation.create("scf.while", types, state, regions=2)
        for old, new in zip(op.results, loop.results[: len(initial)], strict=True):
            _stand_for(new, old)
        before, after = (region.blocks.append(*types) for region in loop.regions)
        with ir.InsertionPoint(before):
            *_, counter, holds = before.arguments
            within = _create("arith.cmpi", i1, counter, limit, predicate=ir.IntegerAttr.get(i64, 2))  # slt
            ir.Operation.create("scf.condition", [], [_create("arith.andi", i1, within, holds), *before.arguments])
        with ir.InsertionPoint(after):
            *carried, counter, holds = after.arguments
            scalars = [
                _create("tensor.from_elements", _builtin(old), value)
                for old, value in zip(body.arguments, (counter, holds), strict=False)
            ]
            for old, new in zip(body.arguments, scalars + carried, strict=True):
                _stand_for(new, old)
            for each in inside:
                after.append(each)
            holds, *carried = map(_from_torch, end.operands)
            state = [_create("arith.addi", i64, counter, number(1, i64)), _create("tensor.extract", i1, holds)]
            ir.Operation.create("scf.yield", [], carried + state)
    op.erase()


def _call(library: Library, kernel: Kernel, inputs: list[ir.Value]) -> ir.Value:
    callee = ir.FlatSymbolRefAttr.get(library.symbol(kernel))
    types = [ir.Type.parse(each.type) for each in kernel.results]
    return ir.Operation.create("util.call", types, inputs, {"callee": callee}).results[0]


def _splice(op: ir.Operation, node: Node, inputs: list[ir.Value]) -> ir.Value | None:
    if node.op_type == "Retype":
        return inputs[0]
    text, result = write(node, list(map(_tensor_type, op.operands)), _tensor_type(op.result))
    return irtools.splice(op, text, result, **{f"in{at}": value for at, value in enumerate(inputs)})

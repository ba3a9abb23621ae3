"""From a prepared ONNX model to MLIR bytecode, through IREE's importer."""

import io
from collections.abc import Collection, Mapping

from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx import ModelProto, helper

from shortrt.compiler.kernels.kernel import Kernel, tensor_type
from shortrt.compiler.onnx_graph import KERNEL


def to_mlir(model: ModelProto, kernels: Mapping[str, Kernel], unfused: Collection[str] = ()) -> bytes:
    """A module whose one public function is `main`. `kernels` has the kernel for each value that one computes.

    The operators that compute the values named in `unfused` are not fused with those that make their operands.
    """
    model.graph.name = "main"
    for node in model.graph.node:
        if node.output[0] in unfused:
            node.attribute.append(helper.make_attribute("unfused", 1))
        node.name = f"{node.op_type} {node.name or node.output[0]}"  # all that a diagnostic will say of it
    info = onnx_importer.ModelInfo(model)
    with ir.Context() as context, ir.Location.unknown():
        module = info.create_module(context)
        onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
        symbols: dict[str, str] = {}  # layers of one shape share a kernel
        for op in list(module.body.operations[0].regions[0].blocks[0].operations):
            if op.operation.name == "torch.operator" and op.attributes["name"].value == f"onnx.{KERNEL}":
                kernel = kernels[op.attributes["torch.onnx.result"].value]
                text = kernel.mlir("kernel")
                if text not in symbols:
                    symbols[text] = f"{kernel.name}_{len(symbols)}"
                    definitions = ir.Module.parse(kernel.mlir(symbols[text]))
                    for definition in list(definitions.body.operations):
                        module.body.append(definition)
                _replace_by_call(op, symbols[text], kernel)
            elif "torch.onnx.unfused" in op.attributes:
                _fence_operands(op)
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
    return stream.getvalue()


def _create(name: str, type: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [type], list(operands), attributes).result


def _builtin(value: ir.Value) -> ir.Type:
    """The ordinary type of one of torch's float32 tensors."""
    sizes = str(value.type).partition("[")[2].partition("]")[0].split(",")
    return ir.Type.parse(tensor_type([None if size == "?" else int(size) for size in sizes if size]))


def _replace_by_call(op: ir.Operation, symbol: str, kernel: Kernel) -> None:
    with ir.InsertionPoint(op), op.location:
        operands = [_create("torch_c.to_builtin_tensor", _builtin(value), value) for value in op.operands]
        result_type = ir.Type.parse(tensor_type(kernel.result_shape))
        result = _create("util.call", result_type, *operands, callee=ir.FlatSymbolRefAttr.get(symbol))
        # The graph may know more sizes than the kernel, or fewer.
        result = _create("tensor.cast", _builtin(op.result), result)
        op.result.replace_all_uses_with(_create("torch_c.from_builtin_tensor", op.result.type, result))
    op.erase()


def _fence_operands(op: ir.Operation) -> None:
    del op.attributes["torch.onnx.unfused"]
    with ir.InsertionPoint(op), op.location:
        for at, value in enumerate(list(op.operands)[:2]):
            tensor = _create("torch_c.to_builtin_tensor", _builtin(value), value)
            fenced = _create("util.optimization_barrier", tensor.type, tensor)
            op.operands[at] = _create("torch_c.from_builtin_tensor", value.type, fenced)

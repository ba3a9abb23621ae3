"""Replacing the heavy float32 operators of a graph by CPU kernels. Whatever does not match is left to IREE."""

import numpy as np
from onnx_ir import Node

from shortrt.compiler.graph.attention import lower_attention
from shortrt.compiler.graph.core import Graph, attributes, constant, dims, kind, operands
from shortrt.compiler.graph.fusion import Fuser, with_bias
from shortrt.compiler.graph.images import Images
from shortrt.compiler.graph.normalization import lower_layer_normalization, lower_spelled_normalization
from shortrt.compiler.kernels.epilogue import Step
from shortrt.compiler.kernels.product import dense
from shortrt.compiler.recipes import Machine


def select_kernels(graph: Graph, machine: Machine) -> None:
    # Attention goes first, while the transposes and scalings around it are still there to be seen.
    fuser = Fuser(graph)
    for node in fuser.free_nodes():
        if kind(node) == "MatMul":
            lower_attention(fuser, node, machine)
    graph.prune()
    fuser = Fuser(graph)
    images = Images(fuser, machine)
    for node in fuser.free_nodes():
        if kind(node) in ("MatMul", "Gemm"):
            _lower_dense(fuser, node, machine)
        elif kind(node) == "LayerNormalization":
            lower_layer_normalization(fuser, node, machine)
        elif kind(node) == "ReduceMean":
            lower_spelled_normalization(fuser, node, machine)
        else:
            images.lower(node)


def _lower_dense(fuser: Fuser, node: Node, machine: Machine) -> None:
    (source, given, added), options, (result,) = operands(node, 3), attributes(node), node.outputs
    x, weights = fuser.tensor(source), constant(given)
    if x is None or weights is None or weights.ndim != 2 or options.get("transA") or not fuser.tensor(result):
        return
    bias = None
    if added is not None:
        if (bias := constant(added)) is None or bias.shape[:-1] not in ((), (1,)):
            return
        bias = np.broadcast_to(bias * np.float32(options.get("beta", 1)), (1, dims(result)[-1]))
    epilogue = with_bias(fuser.name(result), bias)
    if (alpha := options.get("alpha", 1)) != 1:
        epilogue.steps.insert(0, Step("Mul", ("\0unscaled", "\0alpha"), epilogue.source))
        epilogue.source, epilogue.scalars["\0alpha"] = "\0unscaled", alpha
    fuser.grow(epilogue, channel_axis=-1)
    fuser.define(epilogue.result, dense(machine, x, (weights.T if options.get("transB") else weights)[None], epilogue))

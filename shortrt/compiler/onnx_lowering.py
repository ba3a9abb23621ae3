"""Replacing the heavy float32 operators of a graph by CPU kernels. Whatever does not match is left to IREE."""

import numpy as np
from onnx import NodeProto

from shortrt.compiler.kernels.product import dense
from shortrt.compiler.onnx_attention import lower_attention
from shortrt.compiler.onnx_fusion import Fuser, with_bias
from shortrt.compiler.onnx_graph import Graph, attributes, kind
from shortrt.compiler.onnx_images import Images
from shortrt.compiler.onnx_normalization import lower_layer_normalization, lower_spelled_normalization
from shortrt.compiler.recipes import Machine


def lower_to_kernels(graph: Graph, machine: Machine) -> None:
    fuser = Fuser(graph)
    # Attention goes first, while the transposes and scalings around it are still there to be seen.
    for node in graph.nodes:
        if kind(node) == "MatMul" and not fuser.is_taken(node):
            lower_attention(fuser, node, machine)
    images = Images(fuser, machine)
    for node in graph.nodes:
        if fuser.is_taken(node):
            continue
        if kind(node) in ("MatMul", "Gemm"):
            _lower_dense(fuser, node, machine)
        elif kind(node) == "LayerNormalization":
            lower_layer_normalization(fuser, node, machine)
        elif kind(node) == "ReduceMean":
            lower_spelled_normalization(fuser, node, machine)
        else:
            images.lower(node)


def _lower_dense(fuser: Fuser, node: NodeProto, machine: Machine) -> None:
    graph, options = fuser.graph, attributes(node)
    x, weights, y = graph.tensor(node.input[0]), graph.constant(node.input[1]), graph.tensor(node.output[0])
    if x is None or y is None or weights is None or weights.ndim != 2 or options.get("transA"):
        return
    if options.get("transB"):
        weights = weights.T
    if not x.shape or x.shape[-1] not in (None, len(weights)) or y.shape[-1:] != weights.shape[1:]:
        return
    bias = None
    if any(node.input[2:]):
        bias = graph.constant(node.input[2])
        if bias is None or bias.shape[:-1] not in ((), (1,)):
            return
        bias = np.broadcast_to(bias * options.get("beta", 1.0), (1, weights.shape[1]))
    epilogue = fuser.grow(with_bias(y.name, bias), channel_axis=-1)
    graph.define_by_kernel(epilogue.result, dense(machine, x, weights[None] * options.get("alpha", 1.0), epilogue))

"""Constant weights that are quantised in blocks. They stay a node, `Blocks`, until a kernel has had its chance."""

import ml_dtypes
import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import OWN, Graph, Result, attributes, constant, dims, dtype, kind, operands, rank
from shortrt.compiler.graph.operators.shaping import reshape, take_runs
from shortrt.compiler.graph.operators.tensors import take
from shortrt.dtypes import Array
from shortrt.kernels.weights.affine import SHORTEST_BLOCK, Affine, in_bytes, unpacked

BLOCKS = f"{OWN}.Blocks"
_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


def as_affine(numbers: Array, scales: Array, zeros: Array | None, block: int, axis: int) -> Affine:
    """Arrays of as many axes, with the blocks along `axis`, which becomes the last."""
    bits, lowest = _BITS[numbers.dtype.name], int(ml_dtypes.iinfo(numbers.dtype).min)
    zeros = np.zeros(scales.shape, np.int8) if zeros is None else zeros
    levels, zeros = (np.moveaxis((x.astype(np.int16) - lowest).astype(np.uint8), axis, -1) for x in (numbers, zeros))
    scales = np.moveaxis(scales.astype(np.float32), axis, -1)
    return Affine(in_bytes(levels, bits), scales, zeros, bits, block, levels.shape[-1])


def as_factor(graph: Graph, weights: Affine, may_round: bool) -> Value:
    """The transpose of a matrix, as float32. If it `may_round`, the other factor may be rounded to 8 bits."""
    is_moderate = (np.abs(weights.scales) < 1e35).all()  # the kernels multiply a scale by a zero
    if not (graph.machine or graph.workgroups) or weights.block % SHORTEST_BLOCK or not is_moderate:
        return graph.constant(weights.floats().T)
    arrays, shape = list(map(graph.constant, weights[:3])), (weights.length, len(weights.data))
    return graph.own("Blocks", arrays, (), np.dtype(np.float32), shape, sizes=weights[3:], may_round=may_round)


def affine_of(node: Node) -> Affine:
    return Affine._make([*map(constant, operands(node)), *node.meta["details"]["sizes"]])


def as_floats(graph: Graph, node: Node) -> Result:
    return _unpacking(graph, affine_of(node)) if graph.workgroups else graph.constant(affine_of(node).floats().T)


def _unpacking(graph: Graph, weights: Affine) -> Value:
    """As primitives that a GPU computes within whatever reads them. It loads a word for each run of levels."""
    (columns, blocks), in_a_word, real = weights.scales.shape, 32 // weights.bits, np.dtype(np.float32)
    lacking = blocks * weights.block * weights.bits // 8 - weights.data.shape[1]
    words = graph.constant(np.pad(weights.data, [(0, 0), (0, lacking)]).view("<u4").reshape(columns, blocks, -1, 1))
    places = graph.own("Iota", [], [in_a_word], np.dtype(np.int64), [in_a_word])
    shifted = graph.add("BitShift", words, graph.cast(places, np.uint32) * weights.bits, direction="RIGHT")
    levels = graph.cast(graph.add("BitwiseAnd", shifted, 2**weights.bits - 1), real)
    zeros = graph.constant(weights.zeros[..., None, None])
    if (weights.zeros == weights.zeros.flat[0]).all():
        zeros = graph.constant(weights.zeros.flat[0], real)
    elif dtype(zeros) != real:
        zeros = graph.own("Convert", [zeros], (), real, dims(zeros))
    rows = reshape(graph, (levels - zeros) * weights.scales[..., None, None], [columns, blocks * weights.block])
    waiting = [result := graph.add("Transpose", take_runs(graph, rows, {1: (0, weights.length, 1)}))]
    while waiting:
        if (node := waiting.pop().producer()) is not None:
            node.meta["unpacks"] = True
            waiting += operands(node)
    return result


def dequantized_factor(graph: Graph, node: Node) -> Value | None:
    """The float32 result of a DequantizeLinear in blocks, if that is only ever the weights of products."""
    given, options, (result,) = operands(node, 3), attributes(node), node.outputs
    (numbers, scales, zeros), block = map(constant, given), options.get("block_size")
    if numbers is None or scales is None or (zeros is None and given[2] is not None):
        return None
    if numbers.ndim != 2 or not numbers.size or numbers.dtype.name not in _BITS:
        return None
    is_along_depth = options.get("axis", 1) % 2 == 0
    if graph.workgroups and not block and (scales.size == 1 or not is_along_depth):  # A column is then one block.
        block, is_along_depth = len(numbers) + -len(numbers) % SHORTEST_BLOCK, True
        scales = np.broadcast_to(scales.reshape(1, -1), (1, numbers.shape[1]))
        zeros = None if zeros is None else np.broadcast_to(zeros.reshape(1, -1), scales.shape)
    if not block or not is_along_depth:
        return None
    shape = (-(-len(numbers) // block), numbers.shape[1])
    if scales.shape != shape or (zeros is not None and zeros.shape != shape):
        return None
    if not all(kind(user) == "MatMul" and at == 1 for user, at in result.uses()):
        return None
    return as_factor(graph, as_affine(numbers, scales, zeros, block, axis=0), may_round=False)


def gathered(graph: Graph, table: Affine, places: Value, axis: int) -> Value:
    """A Gather along any axis but the last, which widens only the rows that it takes."""
    data, scales, zeros = (graph.add("Gather", x, places, axis=axis) for x in table[:3])
    outer, blocks = dims(scales)[:-1], table.scales.shape[-1]
    each_byte = unpacked(np.arange(256, dtype=np.uint8)[:, None], table.bits).astype(np.float32)
    levels = take(graph, graph.constant(each_byte), graph.cast(data, np.int32))
    levels = reshape(graph, levels, [*outer, count := table.data.shape[-1] * 8 // table.bits])
    levels = graph.add("Pad", levels, [0] * (2 * rank(levels) - 1) + [blocks * table.block - count])
    scales, zeros = (reshape(graph, graph.cast(x, np.float32), [*outer, blocks, 1]) for x in (scales, zeros))
    real = (reshape(graph, levels, [*outer, blocks, table.block]) - zeros) * scales
    return take_runs(graph, reshape(graph, real, [*outer, blocks * table.block]), {-1: (0, table.length, 1)})

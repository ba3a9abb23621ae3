"""Random numbers, as a hash of where and when each is drawn.

Each operator first becomes arithmetic on a `Bits` node. Once the loops around those are known, `draw_bits` makes them
integer arithmetic on two further inputs: a key that differs for each call, and the number of that call.
"""

import itertools
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, Result, attributes, bodies, dims, dtype, kind, operands, scalar
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import expand, reshape
from shortrt.compiler.graph.operators.tensors import arange, new_axis, pick
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import DType

BITS = f"{OWN}.Bits"
_FLOAT32 = np.dtype(np.float32)

# The step and the mixing function of the generator SplitMix64.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31


def _fractions(graph: Graph, node: Node, shape: Sequence[Size], element: DType, stream: int = 0) -> Value:
    """Uniform from 0 to below 1, also once they are rounded to `element`. They are at least float32."""
    digits, seed = ml_dtypes.finfo(element).nmant + 1, attributes(node).get("seed")
    start = None if seed is None else int(np.float32(seed).view(np.uint32)) * 2 + stream
    bits = graph.own("Bits", [], shape, np.dtype(np.uint64), shape, start=start)
    whole = graph.add("BitShift", bits, 64 - digits, direction="RIGHT")
    return graph.add("Mul", graph.cast(whole, element if element == np.float64 else np.float32), 2.0**-digits)


def _result_type(node: Node, default: DType) -> DType:
    stated = attributes(node).get("dtype")
    return default if stated is None else ir.DataType(stated).numpy()


def _wanted(node: Node) -> tuple[Sequence[Size], DType]:
    """The shape and the type of a result, which follow an operand if there is one."""
    (like,) = operands(node, 1)
    if like is None:
        return tuple(attributes(node)["shape"]), _result_type(node, _FLOAT32)
    return dims(like), _result_type(node, dtype(like))


def _uniform(graph: Graph, node: Node) -> Result:
    (shape, element), options = _wanted(node), attributes(node)
    low, high = options.get("low", 0.0), options.get("high", 1.0)
    return graph.cast(_fractions(graph, node, shape, element) * (high - low) + low, element)


def _normal(graph: Graph, node: Node) -> Result:
    """By the method of Box and Muller, in float32, whose logarithm and cosine every device has."""
    (shape, element), options = _wanted(node), attributes(node)
    first, second = (_fractions(graph, node, shape, _FLOAT32, stream) for stream in range(2))
    radius = graph.add("Sqrt", graph.add("Abs", graph.add("Log", 1 - first) * 2))
    standard = radius * graph.add("Cos", second * math.tau)
    wide = graph.cast(standard, element if element == np.float64 else np.float32)
    return graph.cast(wide * options.get("scale", 1.0) + options.get("mean", 0.0), element)


def _bernoulli(graph: Graph, node: Node) -> Result:
    """The function by which ONNX defines it gives 1 with the opposite probability."""
    (shape, element), chances = _wanted(node), graph.cast(operands(node)[0], np.float32)
    return graph.cast(graph.add("Less", _fractions(graph, node, shape, _FLOAT32), chances), element)


def _multinomial(graph: Graph, node: Node) -> Result:
    """A sample is the count of classes whose running total is not above a random share of the whole."""
    logits = graph.cast(operands(node)[0], np.float32)
    (rows, classes), count = dims(logits), attributes(node).get("sample_size", 1)
    weights = graph.add("Exp", logits - reduce(graph, "ReduceMax", logits, (1,)))
    totals = new_axis(graph, graph.add("CumSum", weights, graph.constant(1)), 1)
    shares = _fractions(graph, node, (rows, count, 1), _FLOAT32) * new_axis(
        graph, pick(graph, totals, 2, classes - 1), 2
    )
    passed = graph.cast(graph.add("LessOrEqual", totals, shares), np.int32)
    samples = reshape(graph, reduce(graph, "ReduceSum", passed, (2,)), (rows, count))
    return graph.cast(samples, _result_type(node, np.dtype(np.int32)))


def _dropout(graph: Graph, node: Node) -> Result:
    x, ratio, training = operands(node, 3)
    if training is None or scalar(training) == 0 or scalar(ratio) == 0:
        return [x, expand(graph, graph.constant(True), dims(x))][: len(node.outputs)]
    ratio = graph.add("Where", training, graph.cast(ratio or graph.constant(0.5), np.float32), 0)
    kept = graph.add("GreaterOrEqual", _fractions(graph, node, dims(x), _FLOAT32), ratio)
    return [graph.add("Where", kept, x * graph.cast(1 / (1 - ratio), dtype(x)), 0), kept][: len(node.outputs)]


RANDOMNESS = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
}


def _number(graph: Graph, start: Value, position: Value) -> Value:
    """The number at some position of the sequence that begins at `start`."""
    x = start + position * _STEP
    for shift, factor in _ROUNDS:
        x = _folded(graph, x, shift) * factor
    return _folded(graph, x, _LAST_SHIFT)


def _folded(graph: Graph, x: Value, shift: int) -> Value:
    """x ^ (x >> shift)."""
    return graph.add("BitwiseXor", x, graph.add("BitShift", x, shift, direction="RIGHT"))


def draw_bits(graph: Graph) -> None:
    """Compute the `Bits` nodes. A graph that has any gets the key and the number of the call as its last inputs."""
    if not any(kind(node) == BITS for node in graph.nodes()):
        return
    key, call = graph.variable(np.int64, ()), graph.variable(np.int64, ())
    graph.model.graph.inputs.extend([key, call])
    sites = itertools.count(1)

    def draw(node: Node, rounds: Sequence[Value]) -> Value:
        start, shape = node.meta["details"]["start"], dims(node.outputs[0])
        # With a seed of its own, a node gives the same sequence of results in every process.
        source, *places = [key, graph.constant(next(sites))] if start is None else [call, graph.constant(start)]
        state = _number(graph, graph.constant(_STEP, np.uint64), graph.cast(source, np.uint64))
        for place in (*places, *rounds):
            state = _number(graph, state, graph.cast(place, np.uint64))
        positions = reshape(graph, arange(graph, sizes.product(shape), np.uint64), shape)
        return _number(graph, state, positions)

    def visit(body: ir.Graph, rounds: Sequence[Value]) -> None:
        for node in list(body):
            for inner in bodies(node):
                visit(inner, [*rounds, inner.inputs[0]] if kind(node) == "Loop" else rounds)
            if kind(node) == BITS:
                with graph.at(node):
                    graph.replace(node.outputs[0], draw(node, rounds))
                graph.remove(node)

    visit(graph.model.graph, [])
    graph.prune()

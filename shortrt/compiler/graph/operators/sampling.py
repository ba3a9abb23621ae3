"""GridSample as gathers. IREE's own reads beyond the image, and rounds a tie up instead of to even."""

import itertools

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, refusal
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.sizes import Size


def grid_sample(graph: Graph, node: Node) -> Result:
    add, (x, grid), options = graph.add, operands(node), attributes(node)
    if "cubic" in options.get("mode", "") or options.get("padding_mode") == "reflection":
        raise refusal(node, "with cubic weights or reflection")
    batch, channels, *image = dims(x)
    graph.require_equal([batch, len(image)], [dims(grid)[0], dims(grid)[-1]])
    count = sizes.product(dims(grid)[1:-1])
    working = np.float64 if np.float64 in (dtype(x), dtype(grid)) else np.float32
    pixels = graph.cast(reshape(graph, x, [batch, channels, sizes.product(image)]), working)
    points = graph.cast(reshape(graph, grid, [batch, 1, count, len(image)]), working)

    def taps(axis: int, size: Size) -> list[tuple[Value, Value, Value]]:
        """Along one axis: each neighbour's offset, its weight, and whether it is inside the image."""
        place = reshape(graph, take_runs(graph, points, {3: (len(image) - 1 - axis, 1, 1)}), [batch, 1, count])
        length, last = (graph.cast(graph.integers(each), working) for each in (size, size - 1))
        place = add("Add", place, 1)
        place = add("Mul", place, last) if options.get("align_corners") else add("Sub", add("Mul", place, length), 1)
        place = add("Div", place, 2)
        if options.get("padding_mode") == "border":
            place = add("Min", add("Max", place, 0), last)
        if options.get("mode") == "nearest":
            found = [(add("Round", place), graph.constant(1, working))]
        else:
            share = add("Sub", place, below := add("Floor", place))
            found = [(below, add("Sub", 1, share)), (add("Add", below, 1), share)]
        result = []
        for position, weight in found:
            inside = add("And", add("GreaterOrEqual", position, 0), add("LessOrEqual", position, last))
            index = graph.cast(add("Where", inside, position, 0), np.int64)
            result.append((add("Mul", index, graph.integers(sizes.product(image[axis + 1 :]))), weight, inside))
        return result

    terms = []
    for corner in itertools.product(*itertools.starmap(taps, enumerate(image))):
        offset, weight, inside = corner[0]
        for other in corner[1:]:
            offset, weight, inside = map(add, ("Add", "Mul", "And"), (offset, weight, inside), other)
        values = add("GatherElements", pixels, expand(graph, offset, [batch, channels, count]), axis=2)
        terms.append(add("Where", inside, add("Mul", values, weight), 0))
    return graph.cast(reshape(graph, add("Sum", *terms), dims(node.outputs[0])), dtype(x))

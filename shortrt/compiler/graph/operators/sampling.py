"""GridSample as gathers."""

import itertools
from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands
from shortrt.compiler.graph.operators.primitives import looked_up
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.tensors import number, pick


def cubic(graph: Graph, distance: Value, a: float = -0.75) -> Value:
    """Keys's kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    far = graph.add("Where", graph.add("GreaterOrEqual", distance, 2), 0, far)  # NaN stays
    return graph.add("Where", graph.add("LessOrEqual", distance, 1), near, far)


def _reflected(graph: Graph, place: Value, low: float, high: Value) -> Value:
    span = high - low
    turned = graph.add("Abs", place - low)
    turned = turned - graph.add("Floor", turned / (span * 2)) * (span * 2)
    return graph.add("Where", graph.add("Greater", span, 0), span - graph.add("Abs", span - turned) + low, 0)


def sample(
    graph: Graph, x: Value, places: Sequence[Value], mode: str = "linear", padding: str = "zeros", corners: bool = False
) -> Value:
    """x[batch, channel, *image] at places[axis][batch, 1, point], counted in pixels."""
    add, (batch, channels, *image), count = graph.add, dims(x), dims(places[0])[-1]
    pixels = reshape(graph, x, [batch, channels, sizes.product(image)])

    def taps(axis: int, place: Value) -> list[tuple[Value, Value, Value]]:
        """Along one axis: each neighbour's offset, its weight, and whether it is inside the image."""
        last, margin = number(graph, image[axis] - 1, dtype(x)), 0 if corners else 0.5

        def bounded(position: Value) -> Value:
            position = _reflected(graph, position, -margin, last + margin) if padding == "reflection" else position
            return position if padding == "zeros" else add("Min", add("Max", position, 0), last)

        below = add("Floor", place := place if "cubic" in mode or mode == "nearest" else bounded(place))
        if mode == "nearest":
            found = [(bounded(add("Round", place)), graph.constant(1, dtype(x)))]
        elif "cubic" in mode:
            found = [(bounded(below + at), cubic(graph, add("Abs", place - below - at))) for at in range(-1, 3)]
        else:
            found = [(below, 1 - (place - below)), (below + 1, place - below)]
        result = []
        for position, weight in found:
            inside = add("And", add("GreaterOrEqual", position, 0), add("LessOrEqual", position, last))
            index = graph.cast(add("Where", inside, position, 0), np.int64)
            result.append((index * graph.integers(sizes.product(image[axis + 1 :])), weight, inside))
        return result

    terms = []
    for corner in itertools.product(*itertools.starmap(taps, enumerate(places))):
        offset, weight, inside = corner[0]
        for other in corner[1:]:
            offset, weight, inside = map(add, ("Add", "Mul", "And"), (offset, weight, inside), other)
        values = looked_up(graph, pixels, [batch, channels, count], [0, 1, offset])
        terms.append(add("Where", inside, values, 0) * weight)  # a place that is NaN gives NaN
    return add("Sum", *terms)


def grid_sample(graph: Graph, node: Node) -> Result:
    (x, grid), options = operands(node), attributes(node)
    (batch, channels, *image), corners, places = dims(x), bool(options.get("align_corners")), []
    graph.require_equal([batch, len(image)], [dims(grid)[0], dims(grid)[-1]])
    working = np.float64 if np.float64 in (dtype(x), dtype(grid)) else np.float32
    points = graph.cast(reshape(graph, grid, [batch, 1, sizes.product(dims(grid)[1:-1]), len(image)]), working)
    for axis, size in enumerate(image):
        place = (pick(graph, points, 3, len(image) - 1 - axis) + 1) * number(graph, size - int(corners), working)
        places.append((place if corners else place - 1) / 2)
    modes = options.get("mode", "linear"), options.get("padding_mode", "zeros")
    y = sample(graph, graph.cast(x, working), places, *modes, corners)
    return graph.cast(reshape(graph, y, [batch, channels, *dims(grid)[1:-1]]), dtype(x))

"""A detector's operators on boxes."""

from collections.abc import Callable

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands
from shortrt.compiler.graph.operators.bodies import loop
from shortrt.compiler.graph.operators.ordering import cumulate, places_of, unravel
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import reshape, split, take_runs
from shortrt.compiler.graph.operators.sorting import sort_places
from shortrt.compiler.graph.operators.tensors import arange, full, new_axis, number, pick, run_kernel, take
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.layers.heaps import suppression


def _suppress(graph: Graph, node: Node) -> Result:
    add, (boxes, scores, most, overlap, threshold) = graph.add, operands(node, 5)
    batch, classes, count = dims(scores)
    graph.require_equal(dims(boxes), [batch, count, 4])
    first, second = split(graph, boxes, 2, [2, 2])
    if attributes(node).get("center_point_box"):
        boxes = add("Concat", first - second / 2, first + second / 2, axis=2)
    else:
        boxes = add("Concat", add("Min", first, second), add("Max", first, second), axis=2)
    most = 0 if most is None else sizes.clamp(graph.elements(most)[0], 0, count)
    if most == 0:
        return graph.constant(np.empty((0, 3), np.int64))
    overlap = graph.constant(0, np.float32) if overlap is None else reshape(graph, overlap, ())
    passes = (
        full(graph, dims(scores), True, bool)
        if threshold is None
        else add("Greater", scores, reshape(graph, threshold, ()))
    )
    if graph.machine:
        kept = full(graph, [batch, classes, most], -1, np.int32)
        kept = run_kernel(graph, suppression, dims(kept), boxes, scores, graph.cast(passes, np.uint8), overlap, kept)
    else:
        kept = _all_pairs(graph, boxes, scores, passes, overlap, most)
    places = places_of(graph, add("GreaterOrEqual", kept, 0))
    chosen = graph.cast(take(graph, reshape(graph, kept, [sizes.product(dims(kept))]), places), np.int64)
    owners = take_runs(graph, unravel(graph, places, dims(kept)), {0: (0, 2, 1)})
    return add("Concat", add("Transpose", owners), new_axis(graph, chosen, 1), axis=1)


def _all_pairs(graph: Graph, boxes: Value, scores: Value, passes: Value, overlap: Value, most: Size) -> Value:
    """The boxes by falling score, with -1 for those that go. All are judged at once, until no verdict changes."""
    add, (batch, _, count) = graph.add, dims(scores)
    order = sort_places(graph, scores, count, descending=True)
    passes = add("GatherElements", graph.cast(passes, np.int32), order, axis=2)
    boxes = take(
        graph, reshape(graph, boxes, [batch * count, 4]), order + arange(graph, batch, ones=2) * graph.integers(count)
    )

    def judge(_: Value, kept: Value) -> list[Value]:
        own, other = ([new_axis(graph, pick(graph, boxes, 3, at), axis) for at in range(4)] for axis in (3, 2))
        height, width = (
            add("Relu", add("Min", own[i + 2], other[i + 2]) - add("Max", own[i], other[i])) for i in (0, 1)
        )
        areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (own, other)]
        close = add("Greater", height * width / (areas[0] + areas[1] - height * width), overlap)
        beaten = add("And", close, add("Less", arange(graph, count), arange(graph, count, ones=1)))
        new = passes * (1 - reduce(graph, "ReduceMax", add("Where", beaten, new_axis(graph, kept, 2), 0), (3,), 0))
        return [add("Greater", reduce(graph, "ReduceSum", add("Abs", new - kept), (0, 1, 2), 0), 0), new]

    (kept,) = loop(graph, count, [passes], judge, stops=True)
    within = add("LessOrEqual", cumulate(graph, kept, 2), number(graph, most, np.int32))
    return add("Where", add("And", add("Greater", kept, 0), within), order, -1)


def _roi_align(graph: Graph, node: Node) -> Result:
    add, (x, boxes, images), options = graph.add, operands(node), attributes(node)
    (batch, channels, height, width), (count, _), real = dims(x), dims(boxes), dtype(x)
    shifted = options.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    boxes = boxes * options.get("spatial_scale", 1.0) - 0.5 * shifted

    def taps(corner: int, size: Size, bins: int) -> tuple[Value, Value, Value]:
        """Along one axis, as [box, bin, tap]: the places, their weights, and the number of samples of a bin."""
        start, end = (reshape(graph, pick(graph, boxes, 1, at), [count, 1, 1]) for at in (corner, corner + 2))
        span = (end - start if shifted else add("Max", end - start, 1)) / bins
        most = options.get("sampling_ratio", 0)
        samples = full(graph, dims(span), most, real) if most else add("Max", add("Ceil", span), 0)
        if not most:
            padded = add("Concat", samples, np.ones((1, 1, 1), real), axis=0)
            most = sizes.greatest(*graph.elements(reduce(graph, "ReduceMax", padded, (0,))), 1)
        steps, last = arange(graph, most, real), number(graph, size - 1, real)
        place = start + arange(graph, bins, real, ones=1) * span + (steps + 0.5) * span / add("Max", samples, 1)
        inside = add("And", add("GreaterOrEqual", place, -1), add("LessOrEqual", place, last + 1))
        place = add("Min", add("Max", add("Where", inside, place, 0), 0), last)
        low, taken = add("Floor", place), add("Less", steps, samples)
        weights = [
            add("Where", taken, add("Where", inside, each, 0), np.nan) for each in (1 - (place - low), place - low)
        ]
        places = add("Concat", low, add("Min", low + 1, last), axis=2)
        return graph.cast(places, np.int64), add("Concat", *weights, axis=2), add("Max", samples, 1)

    def crossed(down: Value, across: Value) -> tuple[Value, Value]:
        """As [box, row, column, tap down, tap across, channel]."""
        return add("Unsqueeze", down, [2, 4, 5]), add("Unsqueeze", across, [1, 3, 5])

    sides = taps(1, height, options.get("output_height", 1)), taps(0, width, options.get("output_width", 1))
    (rows, columns), (tall, wide), (down, across) = (crossed(*pair) for pair in zip(*sides, strict=True))
    first = reshape(graph, images, [count, 1, 1, 1, 1, 1]) * graph.integers(height)
    places = pick(graph, (first + rows) * graph.integers(width) + columns, 5, 0)
    pixels = reshape(graph, add("Transpose", x, perm=[0, 2, 3, 1]), [batch * height * width, channels])
    # A weight of NaN marks a tap that this box does not have.
    terms, unused = add("Gather", pixels, places) * (tall * wide), add("IsNaN", tall * wide)
    if options.get("mode") == "max":
        result = reduce(graph, "ReduceMax", add("Where", unused, -np.inf, terms), (3, 4))
        result = add("Where", add("Equal", result, -np.inf), 0, result)
    else:
        result = reduce(graph, "ReduceSum", add("Where", unused, 0, terms), (3, 4)) / (down * across)
    return add("Transpose", reshape(graph, result, [*dims(result)[:3], channels]), perm=[0, 3, 1, 2])


BOXES: dict[str, Callable[[Graph, Node], Result]] = {"NonMaxSuppression": _suppress, "RoiAlign": _roi_align}

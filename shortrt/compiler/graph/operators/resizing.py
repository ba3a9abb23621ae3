"""Resize, one axis after the other, as a weighted sum of gathers."""

from fractions import Fraction
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.contracts import NEAREST_BY_STEPS
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, kind, operands, rank, scalar
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.sampling import cubic
from shortrt.compiler.graph.operators.shaping import permutation, reshape
from shortrt.compiler.graph.operators.tensors import arange, number, pick, take
from shortrt.compiler.graph.sizes import Size

_UNROLLED = 4  # taps
_ROUNDINGS = {"floor": ("Floor", 0), "ceil": ("Ceil", 0), "round_prefer_ceil": ("Floor", 0.5)}


def plan_resize(graph: Graph, node: Node) -> Result:
    """Work out each axis's size and scale. The rest waits until kernels have settled the order of the axes."""
    add, (x, region, scales, wanted), options = graph.add, operands(node, 4), attributes(node)
    axes, shape = [axis % rank(x) for axis in options.get("axes", range(rank(x)))], list(dims(x))
    crops = options.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    before = graph.cast(graph.integers([shape[axis] for axis in axes]), np.float32)
    if wanted is not None and dims(wanted) != (0,):
        lengths = graph.elements(wanted)
        if scales is None or dims(scales) == (0,):  # PyTorch gives both
            scales = graph.cast(wanted, np.float32) / before
        unchanged = [length == shape[axis] for axis, length in zip(axes, lengths, strict=True)]
        if (policy := options.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = reduce(graph, "ReduceMin" if policy == "not_larger" else "ReduceMax", scales, (0,))
            scales, unchanged = add("Expand", scales, [len(axes)]), [False] * len(axes)
            lengths = graph.elements(add("Floor", scales * before + 0.5))
    else:
        factors = [
            None if constant(scales) is None else Fraction(scalar(pick(graph, scales, 0, at)) or 0)
            for at in range(len(axes))
        ]
        # A product with a short binary fraction is exact, so it needs no float.
        lengths = [
            sizes.quotient(shape[axis] * factor.numerator, factor.denominator)
            if factor is not None and factor.denominator <= 16
            else graph.elements(pick(graph, scales, 0, at) * number(graph, shape[axis], np.float32))[0]
            for at, (axis, factor) in enumerate(zip(axes, factors, strict=True))
        ]
        unchanged = [factor == 1 for factor in factors]
    for axis, length in zip(axes, lengths, strict=True):
        graph.require(sizes.less(-1, length), "a size is negative")
        shape[axis] = length
    if options.get("coordinate_transformation_mode") == NEAREST_BY_STEPS:
        after = graph.cast(graph.integers(lengths), np.float32)
        scales = graph.constant(options["steps"], np.float32) if "steps" in options else before / after
    plan = [(at, axis) for at, axis in enumerate(axes) if crops or not unchanged[at]]
    inputs = [x, scales, *([graph.cast(region, np.float32)] if crops else [])]
    return (
        graph.own("Resize", inputs, shape, dtype(x), shape, options=options, plan=plan, count=len(axes)) if plan else x
    )


def resize(graph: Graph, node: Node) -> Value:
    (x, scales, region), details, shape = operands(node, 3)[:3], node.meta["details"], dims(node.outputs[0])
    options, order, real = details["options"], list(range(rank(x))), dtype(x)
    if kind(source := x.producer()) == "Transpose":
        x, order = operands(source)[0], permutation(source)
    x = x if options.get("mode", "nearest") == "nearest" or real == np.float64 else graph.cast(x, np.float32)
    for at, axis in sorted(details["plan"], key=lambda pair: -order[pair[1]]):
        crop = None
        if options.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            crop = pick(graph, region, 0, at), pick(graph, region, 0, details["count"] + at)
        x = _resize_axis(graph, x, order[axis], shape[axis], pick(graph, scales, 0, at), crop, options)
    return graph.add("Transpose", graph.cast(x, real), perm=order)


def _sources(
    graph: Graph, size: Size, length: Size, scale: Value, crop: tuple[Value, Value] | None, mode: str
) -> Value:
    """Where in the input each result lies, rounded at each step as in ONNX Runtime."""
    steps, (before, after) = (
        arange(graph, length, np.float32),
        (number(graph, each, np.float32) for each in (size, length)),
    )
    several = graph.integers(sizes.less(1, length), bool)
    if crop:
        spread = crop[0] * (before - 1) + steps * (crop[1] - crop[0]) * (before - 1) / (after - 1)
        return graph.add("Where", several, spread, (crop[0] + crop[1]) * 0.5 * (before - 1))
    if mode == NEAREST_BY_STEPS:
        return graph.add("Mul", steps, scale)
    if mode == "align_corners":
        return graph.add("Where", several, steps * (before - 1) / (after - 1), 0)
    place = steps / scale if mode == "asymmetric" else (steps + 0.5) / scale
    if mode == "half_pixel_symmetric":
        place = place + before / 2 * (1 - after / (scale * before))
    place = place if mode in ("asymmetric", "tf_half_pixel_for_nn") else place - 0.5
    return graph.add("Where", several, place, 0) if mode == "pytorch_half_pixel" else place


def resize_taps(graph: Graph, node: Node) -> dict[int, tuple[Value, Value | None]] | None:
    """For each axis that changes, its places and their weights, unless the Resize crops."""
    (x, scales), details, shape = operands(node)[:2], node.meta["details"], dims(node.outputs[0])
    if details["options"].get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    return {
        axis: _taps(graph, dims(x)[axis], shape[axis], pick(graph, scales, 0, at), None, details["options"])[:2]
        for at, axis in details["plan"]
    }


def _taps(
    graph: Graph, size: Size, length: Size, scale: Value, crop: tuple[Value, Value] | None, options: dict[str, Any]
) -> tuple[Value, Value | None, Value]:
    """[tap, result] of places and of weights, and whether each result lies within the input."""
    add, mode, weights = graph.add, options.get("mode", "nearest"), None
    graph.require(sizes.either([sizes.less(0, size), sizes.equal(length, 0)]), "an empty axis is resized")
    place = _sources(graph, size, length, scale, crop, options.get("coordinate_transformation_mode", "half_pixel"))

    def inside(position: Value) -> Value:
        last = number(graph, size - 1, np.float32)
        return add("And", add("GreaterOrEqual", position, 0), add("LessOrEqual", position, last))

    if mode == "nearest":
        rounding, shift = _ROUNDINGS.get(options.get("nearest_mode", ""), ("Ceil", -0.5))
        taps = reshape(graph, add(rounding, place + shift), [1, length])
    else:
        reach: Size = 2 if mode == "cubic" else 1
        narrowing = add("Min", scale, 1) if options.get("antialias") else graph.constant(1, np.float32)
        reach = sizes.greatest(*graph.elements(add("Ceil", reach / narrowing)), 1)
        steps = arange(graph, 2 * reach, np.float32, ones=1) + number(graph, 1 - reach, np.float32)
        if mode == "linear" and not options.get("antialias") and not crop:
            place = add("Max", place, 0)  # At the edge the second pixel has no weight, but its NaN still counts.
        taps = add("Floor", place) + steps
        distance = add("Abs", taps - place) * narrowing
        weights = (
            cubic(graph, distance, options.get("cubic_coeff_a", -0.75))
            if mode == "cubic"
            else add("Relu", 1 - distance)
        )
        weights = add("Where", inside(taps), weights, 0) if options.get("exclude_outside") else weights
        if options.get("exclude_outside") or options.get("antialias"):
            weights = weights / reduce(graph, "ReduceSum", weights, (0,))
    return add("Clip", graph.cast(taps, np.int32), 0, number(graph, size - 1, np.int32)), weights, inside(place)


def _resize_axis(
    graph: Graph,
    x: Value,
    axis: int,
    length: Size,
    scale: Value,
    crop: tuple[Value, Value] | None,
    options: dict[str, Any],
) -> Value:
    places, weights, within = _taps(graph, dims(x)[axis], length, scale, crop, options)
    count, ones = dims(places)[0], [1] * (rank(x) - 1 - axis)
    if weights is None:
        y = take(graph, x, pick(graph, places, 0, 0), axis)
    else:
        weights = reshape(graph, graph.cast(weights, dtype(x)), [count, length, *ones])
        if isinstance(count, int) and count <= _UNROLLED:
            terms = (
                take(graph, x, pick(graph, places, 0, at), axis) * pick(graph, weights, 0, at) for at in range(count)
            )
            y = graph.add("Sum", *terms)
        else:
            y = reduce(graph, "ReduceSum", take(graph, x, places, axis) * weights, (axis,), 0)
    filler = options.get("extrapolation_value", 0.0)
    return graph.add("Where", reshape(graph, within, [length, *ones]), y, filler) if crop else y

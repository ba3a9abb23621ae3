"""Pad in every mode, with widths that may be negative or known only at run time."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, rank, refusal
from shortrt.compiler.graph.operators.shaping import expand, remap, reshape, take_runs
from shortrt.compiler.graph.sizes import Size


def _widened(size: Size, before: Size, after: Size) -> Size:
    """Known not to be negative, and one term however many its widths have, which keeps products of sizes short."""
    return size if before == after == 0 else sizes.greatest(size + before + after, 0)


def pad(graph: Graph, x: Value, before: Sequence[Size], after: Sequence[Size], filler: Value | str) -> Value:
    """Pad with a scalar, or in a mode of ONNX's. A negative width takes elements away."""
    cuts = [(sizes.greatest(-a, 0), sizes.greatest(-b, 0)) for a, b in zip(before, after, strict=True)]
    if isinstance(filler, Value) and any(cut != (0, 0) for cut in cuts):  # one side may crop what the other adds
        shape = tuple(_widened(size, a, b) for size, a, b in zip(dims(x), before, after, strict=True))
        for size, a, b in zip(dims(x), before, after, strict=True):
            graph.require(sizes.less(-1, size + a + b), "more is cropped than there is")
        before, after = ([sizes.greatest(width, 0) for width in side] for side in (before, after))
        runs = {axis: (cuts[axis][0], size, 1) for axis, size in enumerate(shape)}
        return take_runs(graph, pad(graph, x, before, after, filler), runs)
    kept = [size - front - back for size, (front, back) in zip(dims(x), cuts, strict=True)]
    for size in kept:
        graph.require(sizes.less(-1, size), "more is cropped than there is")
    kept = [size if cut == (0, 0) else sizes.greatest(size, 0) for size, cut in zip(kept, cuts, strict=True)]
    shape = tuple(_widened(size, a, b) for size, a, b in zip(dims(x), before, after, strict=True))
    x = take_runs(graph, x, {axis: (cuts[axis][0], size, 1) for axis, size in enumerate(kept)})
    before, after = ([sizes.greatest(width, 0) for width in side] for side in (before, after))
    if shape == dims(x):
        return x
    if isinstance(filler, Value):
        if 0 in kept:
            return expand(graph, filler, shape)
        array, number = constant(x), constant(filler)
        if array is not None and number is not None and sizes.is_fixed(shape):
            return graph.constant(np.pad(array, list(zip(before, after, strict=True)), constant_values=number))
        return graph.own("Pad", [x, filler], [*before, *after], dtype(x), shape)
    for size, padded in zip(kept, shape, strict=True):
        graph.require(sizes.either([sizes.less(0, size), sizes.equal(size, padded)]), "an empty axis is padded")

    def position(axis: int, index: Size) -> Size:
        size, place = kept[axis], index - before[axis]
        if shape[axis] == sizes.normal(size):
            return index
        if filler == "edge":
            return sizes.clamp(place, 0, size - 1)
        if filler == "wrap":
            return sizes.modulo(place, size)
        period = sizes.greatest(2 * size - 2, 1)
        # It takes a division only where the padding is as wide as the axis, and so is reflected more than once.
        is_once = sizes.less(sizes.greatest(before[axis], after[axis]), size)
        place = sizes.select(is_once, sizes.greatest(place, -place), sizes.modulo(place, period))
        return sizes.least(place, period - place)

    return remap(graph, x, shape, position)


def pad_operator(graph: Graph, node: Node) -> Result:
    (x, widths, filler, axes), mode = operands(node, 4), attributes(node).get("mode", "constant")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise refusal(node, f"in the mode {mode!r}")
    given, named = graph.elements(widths), list(range(rank(x))) if axes is None else graph.elements(axes)
    graph.require(len(given) == 2 * len(named), "the widths do not match the axes")
    before, after = (
        [
            sum(width * sizes.equal(sizes.modulo(each, rank(x)), axis) for each, width in zip(named, side, strict=True))
            for axis in range(rank(x))
        ]
        for side in (given[: len(named)], given[len(named) :])
    )
    filler = graph.constant(0, dtype(x)) if filler is None or 0 in dims(filler) else reshape(graph, filler, ())
    return pad(graph, x, before, after, filler if mode == "constant" else mode)

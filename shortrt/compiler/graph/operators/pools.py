"""Pools, and the padding that they share with convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, kind, operands, rank
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.primitives import Taps, window
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.tensors import arange, full, indexed, pick, take_along
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.kernels.layers.image import Window
from shortrt.kernels.primitives.reductions import neutral

_SMALL_WINDOW = 9  # elements
_NARROW_PADDING = 64  # likewise


def per_axis(options: dict[str, Any], count: int, *names: str) -> list[list[int]]:
    return [list(options.get(name) or [1] * count) for name in names]


def padding(options: dict[str, Any], window: Dims, image: Dims) -> tuple[list[Size], list[Size]]:
    """What a Conv or a pool adds before and after each spatial axis."""
    count, mode = len(window), options.get("auto_pad", "NOTSET")
    pads = options.get("pads", [0] * 2 * count)
    before, after = list(pads[:count]), list(pads[count:])
    for axis, size in enumerate(image if mode.startswith("SAME") else ()):
        stride, dilation = (options.get(name, [1] * count)[axis] for name in ("strides", "dilations"))
        total = sizes.greatest((sizes.steps(size, stride) - 1) * stride + (window[axis] - 1) * dilation + 1 - size, 0)
        before[axis] = sizes.quotient(total + int(mode == "SAME_LOWER"), 2)
        after[axis] = sizes.normal(total - before[axis])
    return before, after


def read_window(options: dict[str, Any], window: Dims, image: Dims) -> Window | None:
    """The window of a Conv or a pool with its padding spelled out, unless that depends on a size not yet known."""
    strides, dilations = (tuple(options.get(name, [1] * len(window))) for name in ("strides", "dilations"))
    before, after = padding(options, window, image)
    if not sizes.is_fixed(before + after) or min(strides + dilations) < 1 or min(before + after) < 0:
        return None
    return Window(window, strides, dilations, tuple(before), tuple(after))


def round_pools_down(graph: Graph, node: Node) -> Result:
    """Spell `ceil_mode` as padding.

    Before opset 22, ONNX's shapes count a last window that starts in the padding, which PyTorch and ONNX Runtime drop.
    An average never counts the overhang of a window, even if it counts the padding.
    """
    (x,), options = operands(node), attributes(node)
    if not options.get("ceil_mode"):
        return None
    if options.get("auto_pad", "").startswith("SAME"):
        return graph.again(node, x, ceil_mode=None)
    window = np.array(options["kernel_shape"])
    before, after = np.reshape(options.get("pads", [0] * 2 * len(window)), (2, -1))
    end = np.minimum(after + options.get("strides", 1) - 1, (window - 1) * options.get("dilations", 1))
    after = np.minimum(after, end)
    if options.get("count_include_pad") and (before.any() or after.any()):
        x = graph.add("Pad", x, [0, 0, *before, 0, 0, *after])
        before, end = 0 * before, end - after
    pads = [*before.tolist(), *end.tolist()]
    return graph.again(node, x, pads=pads, ceil_mode=None, auto_pad=None, count_include_pad=None)


def pool(graph: Graph, node: Node) -> Result:
    add, (x,), options = graph.add, operands(node), attributes(node)
    image, positions, lengths = dims(x)[2:], dims(node.outputs[0])[2:], options["kernel_shape"]
    before, after = padding(options, lengths, image)
    strides, dilations = per_axis(options, len(lengths), "strides", "dilations")
    axes = dict(enumerate(map(_taps, image, positions, lengths, strides, dilations, before, after), 2))

    last = rank(x) - 1
    narrow = _NARROW_PADDING if not isinstance(image[-1], int) else max(image[-1], _NARROW_PADDING // 4)
    pads_rows = not graph.is_gpu and 0 < sizes.likely(before[-1] + after[-1]) <= narrow

    def over(operator: str, y: Value) -> Value:
        """A window is taken one axis after the other, from the first, along which whole rows are vectors."""
        if math.prod(lengths) <= _SMALL_WINDOW and not pads_rows:
            return window(graph, operator, y, axes)
        for axis, taps in axes.items():
            if axis == last and pads_rows:  # The lanes of a vector then all have the same taps.
                filler = graph.constant(neutral(operator, dtype(y)), dtype(y))
                y = pad(graph, y, [*[0] * last, before[-1]], [*[0] * last, after[-1]], filler)
                taps = _taps(dims(y)[-1], positions[-1], lengths[-1], strides[-1], dilations[-1], 0, 0)
            y = window(graph, operator, y, {axis: taps})
        return y

    if kind(node) == "LpPool":
        return add("Pow", over("Add", add("Pow", add("Abs", x), options.get("p", 2))), 1 / options.get("p", 2))
    if kind(node) == "AveragePool":
        is_whole = options.get("count_include_pad") or all(width == 0 for width in before + after)
        count = math.prod(lengths) if is_whole else over("Add", full(graph, [1, 1, *image], 1, dtype(x)))
        return add("Div", over("Add", x), count)
    largest = over("Max", x)
    return [largest, _places_of_maxima(graph, node, list(axes.values()))] if len(node.outputs) > 1 else largest


def _taps(size: Size, count: Size, length: int, stride: int, dilation: int, before: Size, after: Size) -> Taps:
    """Only those that lie on the image, so that padding costs nothing."""
    return Taps(
        count,
        length,
        start=lambda at: sizes.steps(before - at * stride, dilation),
        stop=lambda at: (
            length if after == 0 else sizes.least(sizes.steps(size + before - at * stride, dilation), length)
        ),
        place=lambda at, tap: at * stride + tap * dilation - before,
        overlaps=length > stride,
    )


def _places_of_maxima(graph: Graph, node: Node, axes: Sequence[Taps]) -> Value:
    """A tap in the padding stands for the nearest that is not, which leaves the first of the largest where it is."""
    (x,), options, shape = operands(node), attributes(node), dims(node.outputs[0])
    lengths = [taps.most for taps in axes]

    def places(image: Size, channel: Size, *rest: Size) -> list[Size]:
        found = [image, channel]
        for axis, (taps, at) in enumerate(zip(axes, rest, strict=False)):
            tap = sizes.remainder(sizes.quotient(rest[-1], math.prod(lengths[axis + 1 :])), taps.most)
            place = taps.place(at, sizes.clamp(tap, taps.start(at), taps.stop(at) - 1))
            found.append(sizes.clamp(place, 0, dims(x)[2 + axis] - 1))
        return found

    order = [0, 1, *range(2, rank(x))[:: -1 if options.get("storage_order") else 1]]
    numbers = reshape(graph, arange(graph, sizes.product(dims(x))), [dims(x)[axis] for axis in order])
    numbers = graph.add("Transpose", numbers, perm=order)
    values, numbers = (indexed(graph, y, [*shape, math.prod(lengths)], places) for y in (x, numbers))
    return pick(graph, take_along(graph, numbers, graph.add("ArgMax", values, axis=-1), -1), -1, 0)

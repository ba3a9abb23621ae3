"""The relatives of a convolution and of a pool."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, rank
from shortrt.compiler.graph.operators.pools import per_axis
from shortrt.compiler.graph.operators.sampling import sample
from shortrt.compiler.graph.operators.shaping import reshape, take_runs
from shortrt.compiler.graph.operators.tensors import arange, flip, full, indexed, move_axis, pick
from shortrt.compiler.graph.sizes import Size


def _unpool(graph: Graph, node: Node) -> Result:
    (x, places, wanted), options = operands(node, 3), attributes(node)
    taps, count = options["kernel_shape"], rank(x) - 2
    (strides,), pads = per_axis(options, count, "strides"), options.get("pads", [0] * 2 * count)
    image = [(n - 1) * strides[i] + taps[i] - pads[i] - pads[count + i] for i, n in enumerate(dims(x)[2:])]
    shape = [*dims(x)[:2], *image] if wanted is None else graph.elements(wanted)
    flat = [reshape(graph, each, [sizes.product(dims(x))]) for each in (places, x)]
    return reshape(graph, graph.add("ScatterElements", full(graph, [sizes.product(shape)], 0, dtype(x)), *flat), shape)


class _Transposed(NamedTuple):
    """Of a transposed convolution, whose result is made in blocks of one stride along each axis."""

    strides: list[int]
    dilations: list[int]
    groups: int
    steps: list[int]  # the blocks that one pixel reaches
    after: list[int]  # the blocks beyond that of the last pixel


def transposed_convolution(graph: Graph, node: Node) -> Result:
    (x, w, bias), options = operands(node, 3), attributes(node)
    image, taps, groups = dims(x)[2:], list(dims(w)[2:]), options.get("group", 1)
    count, mode = len(taps), options.get("auto_pad", "NOTSET")
    strides, dilations = per_axis(options, count, "strides", "dilations")
    pads, extra = options.get("pads", [0] * 2 * count), options.get("output_padding", [0] * count)
    reaches, starts, lengths = [(n - 1) * step + 1 for n, step in zip(taps, dilations, strict=True)], [], []
    for axis, (size, stride) in enumerate(zip(image, strides, strict=True)):
        whole = (size - 1) * stride + reaches[axis] + extra[axis]
        if "output_shape" in options or mode.startswith("SAME"):
            length = (
                options["output_shape"][axis - count]
                if "output_shape" in options
                else sizes.least(size * stride, whole)
            )
            starts.append(sizes.quotient(sizes.greatest(whole - length, 0) + int(mode != "SAME_UPPER"), 2))
        else:
            length = sizes.greatest(whole - pads[axis] - pads[count + axis], 0)
            starts.append(pads[axis])
        lengths.append(length)

    steps = [sizes.steps(reach, stride) for reach, stride in zip(reaches, strides, strict=True)]
    overhang = [max(e, s - 1) if "output_shape" in options else e for s, e in zip(strides, extra, strict=True)]
    after = [m - 1 + sizes.steps(e, s) for m, s, e in zip(steps, strides, overhang, strict=True)]
    layer = _Transposed(strides, dilations, groups, steps, after)
    is_even = all(n == m * stride for n, m, stride in zip(taps, steps, strides, strict=True)) and reaches == taps
    # Channels stay last throughout, as the kernels on either side want them.
    y = (_by_phases if is_even else _by_taps)(graph, x, w, bias, layer)
    for start, length, size in zip(starts, lengths, dims(y)[1:], strict=False):
        graph.require(sizes.less(start + length, size + 1), "the result is larger than the input can fill")
    return move_axis(graph, take_runs(graph, y, {1 + i: (starts[i], lengths[i], 1) for i in range(count)}), -1, 1)


def _by_phases(graph: Graph, x: Value, w: Value, bias: Value | None, layer: _Transposed) -> Value:
    """A plain convolution computes the results at each phase of the strides as channels, which are then interleaved."""
    (strides, _, groups, steps, after), batch, (channels, columns, *_) = layer, dims(x)[0], dims(w)
    count, phases = len(strides), math.prod(strides)
    w = reshape(graph, w, [groups, channels // groups, columns, *_pairs(steps, strides)])
    w = graph.add("Transpose", w, perm=[0, *range(4, rank(w), 2), 2, 1, *range(3, rank(w), 2)])
    w = flip(graph, reshape(graph, w, [groups * phases * columns, channels // groups, *steps]), *range(2, 2 + count))
    if bias is not None:
        bias = graph.add("Expand", reshape(graph, bias, [groups, 1, columns]), [groups, phases, columns])
        bias = reshape(graph, bias, [groups * phases * columns])
    y = move_axis(graph, graph.add("Conv", x, w, bias, group=groups, pads=[m - 1 for m in steps] + after), 1, -1)
    y = reshape(graph, y, [batch, *(blocks := dims(y)[1:-1]), groups, *strides, columns])
    order = [0, *_pairs(range(1, 1 + count), range(2 + count, 2 + 2 * count)), 1 + count, 2 + 2 * count]
    y = graph.add("Transpose", y, perm=order) if count > 1 or groups > 1 else y
    return reshape(graph, y, [batch, *(n * s for n, s in zip(blocks, strides, strict=True)), groups * columns])


def _by_taps(graph: Graph, x: Value, w: Value, bias: Value | None, layer: _Transposed) -> Value:
    """Each pixel is multiplied by every tap, and each result adds up the products that fall on it.

    That is for phases with unlike taps. Weights of zero for those that they lack would carry a NaN to other results.
    """
    add, (strides, dilations, groups, steps, after) = graph.add, layer
    (batch, _, *image), (channels, columns, *taps), count = dims(x), dims(w), len(strides)
    w = reshape(graph, w, [groups, channels // groups, columns, sizes.product(taps)])
    w = add("Transpose", w, perm=[0, 3, 2, 1])
    w = reshape(graph, w, [groups * sizes.product(taps) * columns, channels // groups, *[1] * count])
    products = move_axis(graph, add("Conv", x, w, group=groups), 1, -1)
    products = reshape(graph, products, [batch, *image, groups, *taps, columns])

    # Each axis becomes three: the block of one stride, the phase within it, and the step back to an earlier pixel.
    blocks = [size + more for size, more in zip(image, after, strict=True)]
    axes = [size for triple in zip(blocks, strides, steps, strict=True) for size in triple]

    def places(sample: Size, *rest: Size) -> list[Size]:
        pixels, chosen = [], []
        for axis in range(count):
            block, phase, step = rest[3 * axis : 3 * axis + 3]
            pixels.append(sizes.clamp(block - step, 0, image[axis] - 1))
            chosen.append(sizes.least(sizes.quotient(step * strides[axis] + phase, dilations[axis]), taps[axis] - 1))
        return [sample, *pixels, rest[-2], *chosen, rest[-1]]

    terms = indexed(graph, products, [batch, *axes, groups, columns], places)
    for axis in range(count):
        block, phase, step = (arange(graph, axes[at], ones=3 * count + 1 - at) for at in range(3 * axis, 3 * axis + 3))
        pixel, offset = block - step, step * strides[axis] + phase
        is_pixel = add("And", add("GreaterOrEqual", pixel, 0), add("Less", pixel, graph.integers(image[axis])))
        is_within = add("Less", offset, graph.integers(taps[axis] * dilations[axis]))
        is_tap = add("And", is_within, add("Equal", add("Mod", offset, dilations[axis]), 0))
        terms = add("Where", add("And", is_pixel, is_tap), terms, 0)
    y = add("ReduceSum", terms, list(range(3, 3 * count + 1, 3)))
    y = y if bias is None else y + reshape(graph, bias, [groups, columns])
    return reshape(graph, y, [batch, *(n * s for n, s in zip(blocks, strides, strict=True)), groups * columns])


def _pairs(first: Sequence[Size], second: Sequence[Size]) -> list[Size]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _columns_to_image(graph: Graph, node: Node) -> Result:
    """Each element of a block is added to its pixel."""
    (x, image, block), options = operands(node), attributes(node)
    image, block, (batch, depth, _) = graph.elements(image), graph.elements(block), dims(x)
    count, places = len(image), graph.constant(0)
    (strides, dilations), pads = per_axis(options, count, "strides", "dilations"), options.get("pads", [0] * 2 * count)
    padded = [size + pads[axis] + pads[count + axis] for axis, size in enumerate(image)]
    for axis, size in enumerate(padded):
        blocks = sizes.quotient(size - (block[axis] - 1) * dilations[axis] - 1, strides[axis]) + 1
        within = arange(graph, block[axis], ones=2 * count - 1 - axis) * dilations[axis]
        places = places * graph.integers(size) + within + arange(graph, blocks, ones=count - 1 - axis) * strides[axis]
    shape = [batch, channels := sizes.quotient(depth, sizes.product(block)), length := sizes.product(dims(places))]
    places = graph.add("Expand", reshape(graph, places, [length]), shape)
    empty = full(graph, [batch, channels, sizes.product(padded)], 0, dtype(x))
    y = graph.add("ScatterElements", empty, places, reshape(graph, x, shape), axis=2, reduction="add")
    y = reshape(graph, y, [batch, channels, *padded])
    return take_runs(graph, y, {2 + axis: (pads[axis], size, 1) for axis, size in enumerate(image)})


def _deformable_convolution(graph: Graph, node: Node) -> Result:
    add, (x, w, offsets, bias, mask), options = graph.add, operands(node, 5), attributes(node)
    (batch, channels, *image), (columns, depth, *taps), (_, _, *positions) = dims(x), dims(w), dims(offsets)
    count, groups, shifts, real = len(image), options.get("group", 1), options.get("offset_group", 1), dtype(x)
    (strides, dilations), pads = per_axis(options, count, "strides", "dilations"), options.get("pads", [0] * 2 * count)
    offsets, places = reshape(graph, offsets, [batch * shifts, *taps, count, *positions]), []
    for axis in range(count):
        place = arange(graph, taps[axis], real, ones=2 * count - 1 - axis) * dilations[axis] - pads[axis]
        place = place + arange(graph, positions[axis], real, ones=count - 1 - axis) * strides[axis]
        place = place + pick(graph, offsets, 1 + count, axis)
        places.append(reshape(graph, place, [batch * shifts, 1, points := sizes.product(taps + positions)]))
    seen = sample(graph, reshape(graph, x, [batch * shifts, sizes.quotient(channels, shifts), *image]), places)
    seen = seen * reshape(graph, mask, [batch * shifts, 1, points]) if mask else seen
    seen = reshape(graph, seen, [batch, groups, length := depth * sizes.product(taps), sizes.product(positions)])
    y = reshape(
        graph, add("MatMul", reshape(graph, w, [groups, columns // groups, length]), seen), [batch, columns, *positions]
    )
    return y + reshape(graph, bias, [columns] + [1] * count) if bias else y


WINDOWS: dict[str, Callable[[Graph, Node], Result]] = {
    "Col2Im": _columns_to_image,
    "ConvTranspose": transposed_convolution,
    "DeformConv": _deformable_convolution,
    "MaxUnpool": _unpool,
}

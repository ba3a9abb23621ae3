"""The operators that make and rearrange shapes, with every size and position worked out and checked here.

They become four of shortrt's own: Reshape, Slice and Expand with explicit sizes, and Remap, which reads each element
from a position that a formula gives.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    MOST_ELEMENTS,
    OWN,
    Graph,
    Result,
    attributes,
    constant,
    dims,
    dtype,
    kind,
    known_elements,
    operands,
    rank,
    refusal,
)
from shortrt.compiler.graph.folding import folded, is_worth_folding
from shortrt.compiler.graph.inference import broadcast, stated_shape
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.dtypes import Array

_ENDLESS = 1 << 62  # how exporters say "to the end"


def reshape(graph: Graph, x: Value, shape: Sequence[Size]) -> Value:
    shape = tuple(map(sizes.normal, shape))
    if shape == dims(x):
        return x
    graph.require(sizes.equal(sizes.product(shape), sizes.product(dims(x))))
    if sizes.is_fixed(shape) and 0 in shape:
        return graph.constant(np.empty(shape, dtype(x)))
    if sizes.is_fixed(shape) and (known := known_elements(x)) is not None:
        return folded(graph, known.reshape(shape), x)
    if (source := x.producer()) is not None and kind(source) == f"{OWN}.Reshape":
        return reshape(graph, operands(source)[0], shape)
    return graph.own("Reshape", [x], shape, dtype(x), shape)


def _may_grow(known: Array, shape: Sequence[Size]) -> bool:
    """Whether a constant, or an array of formulas, should be folded into one of this shape."""
    if not isinstance(count := sizes.product(shape), int) or not sizes.is_fixed(shape):
        return False
    return count <= MOST_ELEMENTS if known.dtype == object else is_worth_folding(count * known.itemsize, known)


def expand(graph: Graph, x: Value, shape: Sequence[Size]) -> Value:
    """Repeat the axes of `x` that have the size 1. Each other one must have its size in `shape` when it runs."""
    shape = tuple(map(sizes.normal, shape))
    if sizes.product(shape) == sizes.product(dims(x)):
        return reshape(graph, x, shape)
    if (known := known_elements(x)) is not None and _may_grow(known, shape):
        return folded(graph, np.broadcast_to(known, shape), x)
    return graph.own("Expand", [x], shape, dtype(x), shape)


def remap(graph: Graph, x: Value, shape: Sequence[Size], position: Callable[[int, Size], Size]) -> Value:
    """A tensor whose index `i` along each axis reads `x` at `position(axis, i)`."""
    indices = tuple(sizes.symbol() for _ in shape)
    places = [sizes.normal(position(axis, index)) for axis, index in enumerate(indices)]
    known, count = known_elements(x), sizes.product(shape)
    if count == 0:
        return reshape(graph, graph.constant([], dtype(x)), shape)
    if known is not None and _may_grow(known, shape) and set(sizes.symbols_in(places)) <= set(indices):
        axes = [[position(axis, i) for i in range(size)] for axis, size in enumerate(shape)]
        return folded(graph, known[np.ix_(*axes)], x)
    return graph.own("Remap", [x], [*shape, *places], dtype(x), shape, indices=indices)


def take_runs(graph: Graph, x: Value, runs: dict[int, tuple[Size, Size, Size]]) -> Value:
    """A slice, given a start, a length and a step for some axes. They must lie within `x`."""
    whole = {axis: (0, size, 1) for axis, size in enumerate(dims(x))}
    every = whole | {axis % rank(x): tuple(map(sizes.normal, run)) for axis, run in runs.items()}
    if every == whole:
        return x
    starts, shape, strides = zip(*every.values(), strict=True)
    if 0 in shape and sizes.is_fixed(shape):
        return graph.constant(np.empty(shape, dtype(x)))
    if sizes.is_fixed(starts + shape + strides) and (known := known_elements(x)) is not None:
        return folded(graph, known[tuple(slice(a, None, c) for a, _, c in every.values())][*map(slice, shape)], x)
    if all(stride == 1 for stride in strides):
        return graph.own("Slice", [x], [*shape, *starts], dtype(x), shape)
    return remap(graph, x, shape, lambda axis, i: starts[axis] + i * strides[axis])


def _sizes_of(graph: Graph, value: Value) -> list[Size]:
    found = graph.elements(value)
    for size in found:
        graph.require(sizes.less(-1, size), "a size is negative")
    return found


def _shape(graph: Graph, node: Node) -> Result:
    options = attributes(node)
    return graph.integers(dims(operands(node)[0])[options.get("start") : options.get("end")])


def _reshape(graph: Graph, node: Node) -> Result:
    x, wanted = operands(node)
    given, before = graph.elements(wanted), dims(x)
    # A computed size could also prove to be 0 or -1. Only one that is read from a tensor is likely to, and for the
    # others the checks below refuse the call.
    plain = [not isinstance(size, int) and all(s.is_nonnegative for s in sizes.symbols_in([size])) for size in given]
    if not attributes(node).get("allowzero"):
        for axis, size in enumerate(given[: len(before)]):
            given[axis] = size if plain[axis] else sizes.select(sizes.equal(size, 0), before[axis], size)
    free = [0 if plain[axis] else sizes.equal(size, -1) for axis, size in enumerate(given)]
    graph.require(sizes.less(sum(free), 2), "more than one size is -1")
    others = sizes.product(sizes.select(is_free, 1, size) for is_free, size in zip(free, given, strict=True))
    rest = sizes.quotient(sizes.product(before), others)
    # Axes that the model gives one name usually cancel, and a fixed size is worth much. The count is checked anyway.
    if isinstance(likely := sizes.substitute(rest, graph.namesakes), int):
        rest = likely
    shape = [sizes.select(is_free, rest, size) for is_free, size in zip(free, given, strict=True)]
    for size in shape:
        graph.require(sizes.less(-1, size), "a size is negative")
    return reshape(graph, x, shape)


def _flatten(graph: Graph, node: Node) -> Result:
    (x,), axis = operands(node), attributes(node).get("axis", 1)
    return reshape(graph, x, [sizes.product(dims(x)[:axis]), sizes.product(dims(x)[axis:])])


def possible_axes(
    graph: Graph, node: Node, axes: Value, count: int, shape_for: Callable[[tuple[int, ...]], Dims | None]
) -> dict[tuple[int, ...], Size]:
    """The sets of axes, out of `count`, that a tensor may name, each with the condition under which it does.

    Axes that are known only at run time are narrowed down by the shape that the model states for the result.
    """
    given = [sizes.select(sizes.less(axis, 0), axis + count, axis) for axis in graph.elements(axes)]
    if sizes.is_fixed(given):
        graph.require(all(0 <= axis < count for axis in given), "an axis is out of range")
        return {tuple(sorted(set(given))): 1}
    stated = stated_shape(graph, node.outputs[0])
    found = {
        chosen: sizes.product(sizes.either(sizes.equal(axis, each) for each in given) for axis in chosen)
        for chosen in itertools.combinations(range(count), len(given))
        if stated is not None and shape_for(chosen) == stated
    }
    if not found:
        raise refusal(node, "whose axes are known only at run time", "Export the model with constant axes.")
    graph.require(sizes.either(found.values()), "the result would not have the shape that the model states")
    return found


def _squeeze(graph: Graph, node: Node) -> Result:
    x, axes = operands(node, 2)

    def without(chosen: Sequence[int]) -> Dims:
        return tuple(size for axis, size in enumerate(dims(x)) if axis not in chosen)

    if axes is not None and dims(axes) != (0,):
        return reshape(graph, x, without(next(iter(possible_axes(graph, node, axes, rank(x), without)))))
    # The number of axes has to be fixed, so the model's word decides whether the dynamic ones go.
    chosen = [axis for axis, size in enumerate(dims(x)) if size == 1]
    dynamic = [axis for axis, size in enumerate(dims(x)) if not isinstance(size, int)]
    stated = graph.stated.get(node.outputs[0].name, (None, None))[1]
    if stated is not None and len(stated) == len(without(chosen + dynamic)):
        return reshape(graph, x, without(chosen + dynamic))
    for axis in dynamic:
        graph.require(1 - sizes.equal(dims(x)[axis], 1), "a dynamic axis of size 1 would be dropped")
    return reshape(graph, x, without(chosen))


def _unsqueeze(graph: Graph, node: Node) -> Result:
    x, axes = operands(node)
    count = rank(x) + len(graph.elements(axes))

    def with_ones(chosen: Sequence[int]) -> Dims:
        rest = iter(dims(x))
        return tuple(1 if axis in chosen else next(rest) for axis in range(count))

    return reshape(graph, x, with_ones(next(iter(possible_axes(graph, node, axes, count, with_ones)))))


def _expand(graph: Graph, node: Node) -> Result:
    x, wanted = operands(node)
    given = _sizes_of(graph, wanted)
    return expand(graph, x, broadcast(graph, dims(x), tuple(given)))


def _constant_of_shape(graph: Graph, node: Node) -> Result:
    value = attributes(node).get("value")
    filler = graph.constant(np.float32(0) if value is None else value.numpy().reshape(()))
    return expand(graph, filler, _sizes_of(graph, operands(node)[0]))


def _tile(graph: Graph, node: Node) -> Result:
    x, repeats = operands(node)
    counts, before = _sizes_of(graph, repeats), dims(x)
    graph.require(len(counts) == len(before), "the repeats do not match the axes")
    pairs = [(count, size) for count, size in zip(counts, before, strict=True)]
    spaced = reshape(graph, x, [each for count, size in pairs for each in (1, size)[count == 1 :]])
    repeated = expand(graph, spaced, [each for pair in pairs for each in pair[pair[0] == 1 :]])
    return reshape(graph, repeated, [count * size for count, size in pairs])


def _range(graph: Graph, node: Node) -> Result:
    start, limit, step = (reshape(graph, value, ()) for value in operands(node))
    if dtype(start).kind == "i":
        (first,), (last,), (stride,) = map(graph.elements, (start, limit, step))
        graph.require(1 - sizes.equal(stride, 0), "the step is zero")
        count = sizes.steps(last - first, stride)
    else:  # as ONNX Runtime counts: in float64
        wide = np.float64 if all(constant(value) is not None for value in (start, limit, step)) else np.float32
        first, last, stride = (v if dtype(v) == np.float64 else graph.cast(v, wide) for v in (start, limit, step))
        count = sizes.greatest(
            *graph.elements(graph.add("Ceil", graph.add("Div", graph.add("Sub", last, first), stride))), 0
        )
    fixed = isinstance(count, int) and is_worth_folding(8 * count)
    positions = graph.constant(np.arange(count)) if fixed else graph.own("Iota", [], [count], np.dtype("i8"), [count])
    working = np.float32 if dtype(start).itemsize == 2 and dtype(start).kind != "i" else dtype(start)
    positions, offset, factor = (graph.cast(value, working) for value in (positions, start, step))
    return graph.cast(graph.add("Add", graph.add("Mul", positions, factor), offset), dtype(start))


def _run(graph: Graph, size: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size, Size]:
    """The start, length and step of `start:end:step` on an axis, as ONNX clamps them."""
    graph.require(1 - sizes.equal(step, 0), "a step is zero")
    backwards = sizes.less(step, 0)

    def place(index: Size, low: Size) -> Size:
        if isinstance(index, int) and abs(index) >= _ENDLESS:
            return size - backwards if index > 0 else low
        inside = sizes.select(sizes.less(index, 0), index + size, index)
        return sizes.clamp(inside, low, size - backwards)

    first = place(start, 0)
    length = sizes.steps(place(end, -backwards) - first, sizes.clamp(step, -_ENDLESS, _ENDLESS))
    # x[-1:] has one element unless the input is empty, and a fixed size is worth much.
    if not isinstance(length, int) and sizes.substitute(length, {s: s + 1 for s in graph.namesakes}) == 1:
        graph.require(sizes.equal(length, 1), "an axis is empty")
        length = 1
    return first, length, 1 if length == 1 else step


def _slice(graph: Graph, node: Node) -> Result:
    x, *lists = operands(node, 5)
    starts, ends, axes, strides = (None if value is None else graph.elements(value) for value in lists)
    assert starts is not None and ends is not None
    given = list(zip(axes or range(len(starts)), starts, ends, strides or [1] * len(starts), strict=True))
    if sizes.is_fixed(axis for axis, *_ in given):
        graph.require(all(-rank(x) <= axis < rank(x) for axis, *_ in given), "an axis is out of range")
        return take_runs(graph, x, {axis: _run(graph, dims(x)[axis], *run) for axis, *run in given})
    runs = {}
    for axis, size in enumerate(dims(x)):
        run = [0, size, 1]
        for named, *other in given:
            here = sizes.either([sizes.equal(named, axis), sizes.equal(named, axis - rank(x))])
            run = [sizes.select(here, new, old) for new, old in zip(other, run, strict=True)]
        runs[axis] = _run(graph, size, *run)
    return take_runs(graph, x, runs)


def split(graph: Graph, x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    graph.require_equal([sum(lengths)], [dims(x)[axis]])
    for length in lengths:
        graph.require(sizes.less(-1, length), "a size is negative")
    starts = itertools.accumulate(lengths, initial=0)
    return [take_runs(graph, x, {axis: (start, length, 1)}) for start, length in zip(starts, lengths, strict=False)]


def _split(graph: Graph, node: Node) -> Result:
    (x, lengths), axis, count = operands(node, 2), attributes(node).get("axis", 0), len(node.outputs)
    if lengths is not None and dims(lengths) != (0,):
        return split(graph, x, axis, graph.elements(lengths))
    size = dims(x)[axis]
    each = sizes.steps(size, count)
    return split(graph, x, axis, [each] * (count - 1) + [size - each * (count - 1) if graph.opset >= 18 else each])


def _concat(graph: Graph, node: Node) -> Result:
    axis = attributes(node)["axis"]
    parts = [value for value in operands(node) if dims(value) != (0,) and dims(value)[axis] != 0] or operands(node)[:1]
    return parts[0] if len(parts) == 1 else None if len(parts) == len(node.inputs) else graph.again(node, *parts)


def _transpose(graph: Graph, node: Node) -> Result:
    (x,) = operands(node)
    order, source = permutation(node), x.producer()
    if source is not None and kind(source) == "Transpose":
        return graph.add("Transpose", operands(source)[0], perm=[permutation(source)[axis] for axis in order])
    return x if order == list(range(rank(x))) else None


def permutation(transpose: Node) -> list[int]:
    return list(attributes(transpose).get("perm", reversed(range(rank(operands(transpose)[0])))))


def _cast(graph: Graph, node: Node) -> Result:
    (x,) = operands(node)
    return x if x.dtype == attributes(node)["to"] else None


def _cast_like(graph: Graph, node: Node) -> Result:
    x, other = operands(node)
    return graph.add("Cast", x, to=int(other.dtype), **node.attributes)


SHAPING: dict[str, Callable[[Graph, Node], Result]] = {
    "Cast": _cast,
    "CastLike": _cast_like,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda graph, node: graph.integers(sizes.product(dims(operands(node)[0]))),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}

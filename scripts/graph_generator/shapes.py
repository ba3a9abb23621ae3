"""Steps that move elements, with shapes that are constants or are computed in the graph."""

import math

import numpy as np
from onnx import numpy_helper

from graph_generator.builder import Builder, Operand, Step
from graph_generator.values import ANY, F32, I32, I64, NUMBERS, Value, element_type, fixed, least, require

END = 2**63 - 1


def size_of(b: Builder, x: Value, axis: int) -> Value:
    """The size of an axis as a vector of one element, in one of the ways that exporters spell it."""
    axis %= x.rank
    if b.opset >= 15 and b.chance(0.5):
        return b.op("Shape", x, start=b.spelled(axis, x.rank), end=axis + 1)
    shape, way = b.op("Shape", x), b.between(0, 2)
    if way == 0:
        return b.op("Slice", shape, [b.spelled(axis, x.rank)], [axis + 1])
    if way == 1:
        return b.op("Gather", shape, [b.spelled(axis, x.rank)])
    return b.with_axes("Unsqueeze", b.op("Gather", shape, b.spelled(axis, x.rank)), [0])


def extent(b: Builder, x: Value, axis: int) -> Value | list[int]:
    dim = x.dims[axis]
    return [dim] if isinstance(dim, int) and b.chance(0.85) else size_of(b, x, axis)


def joined(b: Builder, pieces: list[Value | list[int]]) -> Operand:
    if all(isinstance(piece, list) for piece in pieces):
        return [size for piece in pieces if isinstance(piece, list) for size in piece]
    return b.op("Concat", *pieces, axis=0)


def reshaped(b: Builder, x: Value) -> Value:
    """Merge, split, swap or insert axes. Each size is a constant, 0, -1 or computed."""
    groups = [[axis] for axis in range(x.rank)]  # the axes of `x` whose product each new axis is
    at, way = b.between(0, x.rank - 1), b.one_of("merge", "merge", "split", "split", "shuffle", "insert", "same")
    if way == "merge":
        groups[at : at + 2] = [[axis for group in groups[at : at + 2] for axis in group]]
    elif way == "shuffle":
        b.random.shuffle(groups)
    elif way == "insert":
        groups.insert(b.between(0, x.rank), [])
    inferred = b.between(0, len(groups) - 1) if b.chance(0.65) else None
    pieces: list[Value | list[int]] = []
    for index, group in enumerate(groups):
        if way == "split" and index == at:
            common = int(np.gcd.reduce(x.dims[at], axis=None))
            factor = b.one_of(*(n for n in range(min(2, common), common + 1) if common % n == 0))
            whole = [-factor] if index == inferred else extent(b, x, at)
            rest = [whole[0] // factor] if isinstance(whole, list) else b.op("Div", whole, [factor])
            pieces += [rest, [factor]] if b.chance(0.5) else [[factor], rest]
        elif index == inferred:
            pieces.append([-1])
        elif group == [len(pieces)] and b.chance(0.5):
            pieces.append([0])
        else:
            sizes = [extent(b, x, axis) for axis in group]
            if all(isinstance(size, list) for size in sizes):
                pieces.append([math.prod(fixed(x.dims[axis]) for axis in group)])
            else:
                pieces.append(sizes[0] if len(sizes) == 1 else b.op("Mul", *sizes))
    return b.op("Reshape", x, joined(b, pieces), allowzero=1 if b.opset >= 14 and b.chance(0.2) else None)


def reshape(b: Builder) -> None:
    x = reshaped(b, b.pick(ANY))
    if b.chance(0.3):
        reshaped(b, x)


def reshape_and_back(b: Builder) -> None:
    """Work on another view of a tensor and restore its shape, as an exported GroupNorm or Linear does."""
    x = b.pick(ranks=range(2, 5))
    y = b.op("Reshape", x, b.one_of([-1], [0, -1], [0, 1, -1], [0, 2, -1], [-1, least(x.dims[-1])]))
    y = b.op("Softmax", y, axis=-1) if b.chance(0.5) else b.op("Mul", y, b.partner(y))
    b.op("Reshape", y, b.op("Shape", x))


def flatten(b: Builder) -> None:
    x = b.pick(ANY)
    b.op("Flatten", x, axis=b.one_of(None, b.between(-x.rank, x.rank)))


def squeeze(b: Builder) -> None:
    x = b.pick(ANY, range(5))
    if 1 not in x.dims or b.chance(0.3):
        x = b.with_axes("Unsqueeze", x, b.some_axes(x.rank + 2)[:2])
        if b.chance(0.6):
            return
    ones = [b.spelled(axis, x.rank) for axis, dim in enumerate(x.dims) if dim == 1]
    every = b.sets == 1 and b.chance(0.2)
    b.with_axes("Squeeze", x, None if every else b.random.sample(ones, b.between(1, len(ones))))


def transpose(b: Builder) -> None:
    x = b.pick(ANY, range(2, 6))
    for _ in range(b.one_of(1, 1, 2)):
        x = b.op("Transpose", x, perm=None if b.chance(0.15) else b.permutation(x.rank))


def expand(b: Builder) -> None:
    x = b.pick(ANY, range(1, 4))
    other = x if b.focus else b.pick(ANY)
    pieces: list[Value | list[int]] = []
    for axis, dim in list(enumerate([1] * b.between(0, 1) + list(x.dims), -x.rank))[-4:]:
        if dim == 1:
            pieces.append(extent(b, other, b.axis(other)) if b.chance(0.6) else [b.between(1, 4)])
        else:
            pieces.append([dim] if isinstance(dim, int) and axis % 2 else [1])
    y = b.op("Expand", x, b.op("Shape", b.partner(x)) if b.chance(0.3) else joined(b, pieces))
    if y.dtype in NUMBERS and b.chance(0.5):
        b.either_way(b.one_of("Add", "Mul"), y, b.partner(b.one_of(x, y)))


def tile(b: Builder) -> None:
    x = b.pick(ANY)
    repeats: list[Value | list[int]] = [[b.one_of(1, 1, 2, 3)] for _ in x.dims]
    if b.chance(0.4):
        repeats[b.axis(x)] = size_of(b, x, b.axis(x))
    b.op("Tile", x, joined(b, repeats))


def positions(b: Builder) -> None:
    """A Range as long as an axis, which is added to the tensor or picks from it."""
    x = b.pick(NUMBERS)
    axis = b.between(0, x.rank - 1)
    size = b.op("Gather", b.op("Shape", x), axis)
    if b.chance(0.4):
        backwards = b.chance(0.4)
        indices = b.op("Range", b.op("Sub", size, 1), -1, -1) if backwards else b.op("Range", 0, size, b.between(1, 3))
        b.op("Gather", x, indices, axis=axis)
        return
    ramp = b.op("Cast", b.op("Range", 0, size, 1), to=element_type(x.dtype))
    if axis < x.rank - 1:
        ramp = b.with_axes("Unsqueeze", ramp, list(range(1, x.rank - axis)))
    b.either_way(b.one_of("Add", "Mul"), x, ramp)


def filled(b: Builder) -> None:
    x = b.pick(NUMBERS)
    dtype = b.one_of(x.dtype, x.dtype, F32, I64)
    value = numpy_helper.from_array(np.array([b.one_of(0, 1, 2.5, -1.5)]).astype(dtype))
    y = b.op("ConstantOfShape", b.op("Shape", b.one_of(x, b.partner(x))), value=value)
    if dtype != x.dtype:
        y = b.op("Cast", y, to=element_type(x.dtype))
    if b.chance(0.3):
        b.op("Concat", x, y, axis=b.axis(x))
    else:
        b.either_way(b.one_of("Add", "Mul", "Sub"), x, y)


def scaled_by_size(b: Builder) -> None:
    x = b.pick()
    size = b.op("Size", x) if b.chance(0.2) else size_of(b, x, b.axis(x))
    b.op("Div", x, b.op("Sqrt", b.op("Cast", size, to=element_type(F32))))


def constant_slice(b: Builder) -> None:
    x = b.pick(ANY)
    for _ in range(b.one_of(1, 1, 2)):
        axes, bounds = b.some_axes(x.rank), []
        for axis in axes:
            size, step = least(x.dims[axis]), b.one_of(1, 1, 1, 2, 3, -1, -1, -2)
            inside = b.between(-size, size - 1)
            # Going backwards, implementations disagree on a start before the first element, and on the largest end.
            starts, ends = ((0, 0, -100), (END, 100, -1, size)) if step > 0 else ((-1, 100), (-END, -100, 0))
            bounds.append((b.one_of(inside, *starts), b.one_of(b.between(-size, size), *ends), step))
        first, last, steps = map(list, zip(*bounds, strict=True))
        x = b.op("Slice", x, first, last, axes, None if set(steps) == {1} and b.chance(0.5) else steps)


def computed_slice(b: Builder) -> None:
    x = b.pick(ANY)
    axis = b.axis(x)
    size = size_of(b, x, b.one_of(axis, axis, b.axis(x)))
    if x.dtype == F32 and b.chance(0.3):  # a table of positions, cut to the length of the input
        table = b.op("Slice", b.weights([40, *x.dims[axis % x.rank + 1 :]]), [0], size, [0])
        b.op("Add", x, table)
    elif b.chance(0.5):
        b.op("Slice", x, b.op("Div", size, [2]), [END], [axis])
    else:
        b.op("Slice", x, [0], size if b.chance(0.6) else b.op("Sub", size, [1]), [axis], [b.one_of(1, 1, 2)])


def concat(b: Builder) -> None:
    x = b.pick(ANY)
    axis, parts = b.axis(x), [x]
    for _ in range(b.between(0, 2) or b.between(0, 1)):
        dims = list(x.dims)
        dims[axis] = b.dim()
        parts.append(x if b.chance(0.3) else b.weights_or_input(dims, 0.3, x.dtype))
    b.op("Concat", *b.random.sample(parts, len(parts)), axis=axis)


def split(b: Builder) -> None:
    x = b.pick(ANY)
    axis = b.axis(x)
    if b.chance(0.4):
        count = b.between(2, 3)
        parts = b.ops("Split", [x], count, axis=axis, num_outputs=count if b.opset >= 18 else None)
    else:
        first = b.between(1, least(x.dims[axis]) - 1)
        if b.opset < 13:
            parts = b.ops("Split", [x], 2, axis=axis, split=[first, fixed(x.dims[axis]) - first])
        else:
            size = extent(b, x, axis)
            rest = [size[0] - first] if isinstance(size, list) else b.op("Sub", size, [first])
            parts = b.ops("Split", [x, joined(b, [[first], rest])], 2, axis=axis)
    if b.chance(0.4):
        b.op("Concat", *b.random.sample(parts, len(parts)), axis=axis)


def gather(b: Builder) -> None:
    x = b.weights([b.size(), b.size()]) if not b.focus and b.chance(0.2) else b.pick(ANY)
    axis, dtype = b.axis(x), b.one_of(I64, I64, I32)
    size, rank = least(x.dims[axis]), b.between(0, 2)
    if x.constant or b.chance(0.4):
        indices = b.input([b.dim() for _ in range(rank)], dtype, lambda drawn: drawn % (2 * size) - size)
    else:
        indices = b.constant(b.arrays.integers(-size, size, [b.between(1, 4) for _ in range(rank)]), dtype)
    b.op("Gather", x, indices, axis=axis)


def pad(b: Builder) -> None:
    x = b.pick(NUMBERS)
    mode = b.one_of("constant", "constant", "constant", "reflect", "edge", *["wrap"] * (b.opset >= 19))
    axes = b.some_axes(x.rank) if b.opset >= 18 and b.chance(0.3) else None
    sizes = [least(x.dims[axis]) for axis in axes or range(x.rank)]
    if mode == "constant":
        widths = [b.one_of(0, 0, 0, 1, 2, -1 if size > 2 else 0) for size in sizes * 2]
    else:
        widths = [min(b.one_of(0, 0, 1, 2), size - 1) for size in sizes * 2]
    b.op("Pad", x, widths, b.one_of(None, 0, 2) if mode == "constant" else None, axes, mode=mode)


def triangle(b: Builder) -> None:
    require(b.opset >= 14)
    b.op("Trilu", b.pick((F32, I64), range(2, 5)), b.constant(b.between(-1, 1), I64), upper=b.one_of(0, 1))


STEPS: dict[Step, float] = {
    reshape: 9,
    reshape_and_back: 3,
    flatten: 1.5,
    squeeze: 3,
    transpose: 4,
    expand: 3,
    tile: 1.5,
    positions: 2,
    filled: 1.5,
    scaled_by_size: 0.7,
    constant_slice: 5,
    computed_slice: 2,
    concat: 2.5,
    split: 3,
    gather: 2.5,
    pad: 2.5,
    triangle: 0.5,
}

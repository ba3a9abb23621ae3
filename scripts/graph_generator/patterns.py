"""Steps that spell out what a compiler recognises, exactly or with a detail changed that must stop it."""

import math

import numpy as np

from graph_generator.builder import Builder, Step
from graph_generator.layers import along, epilogue, require_spread, rows
from graph_generator.values import BOOL, Dim, Value, fixed


def spelled_normalization(b: Builder) -> None:
    x = rows(b)
    require_spread(x, x.rank - 1)

    def mean(y: Value) -> Value:
        axes = [b.spelled(-1, y.rank)] if b.chance(0.85) else b.one_of([-2], [-2, -1], [0])
        return b.with_axes(b.one_of(*["ReduceMean"] * 15, "ReduceSum"), y, axes, keepdims=int(b.chance(0.95)))

    centred = x
    if b.chance(0.65):
        centre = mean(x if b.chance(0.9) else b.input(x.dims))
        centred = b.op("Sub", *b.mostly((x, centre), (centre, x)))
    if b.chance(0.5):
        square = b.op("Pow", centred, b.mostly(2, 4))
    else:
        square = b.op("Mul", *b.mostly((centred, centred), (x, x)))
    variance = mean(square)
    epsilon = b.constant(np.full([1] * b.mostly(b.between(0, 1), x.rank + 1), b.one_of(1e-5, 1e-6, 0.3)))
    root = b.op("Sqrt", b.either_way("Add", variance, epsilon)) if b.chance(0.9) else b.op("Add", variance, epsilon)
    top, way = b.mostly(centred, x), b.between(0, 3)
    if way < 2:
        y = b.op(b.mostly("Div", "Mul"), top, root)
    else:
        y = b.either_way("Mul", top, b.op("Reciprocal", root) if way == 2 else b.op("Div", b.mostly(1, 2), root))
    epilogue(b, b.either_way("Mul", y, along(b, y, -1)) if b.chance(0.7) else y, -1, x)


def spelled_gelu(b: Builder) -> None:
    x = rows(b)
    if b.chance(0.5):
        x = b.op("MatMul", x, b.weights([x.dims[-1], b.size()], scale=fixed(x.dims[-1]) ** -0.5))
    if b.chance(0.6):
        factor = b.mostly(math.sqrt(2), 1.4, 2.0)
        curve = b.op("Erf", b.op("Div", x, factor) if b.chance(0.5) else b.either_way("Mul", x, 1 / factor))
    else:
        cube = b.either_way("Mul", b.op("Pow", x, b.mostly(3, 2)), b.mostly(0.044715, 0.06))
        curve = b.op("Tanh", b.either_way("Mul", b.either_way("Add", x, cube), b.mostly(math.sqrt(2 / math.pi), 0.75)))
    gate, half = b.either_way("Add", curve, b.mostly(1, 1.01)), b.mostly(0.5, 0.51)
    first, second = b.random.sample([x if b.chance(0.88) else b.partner(x), gate], 2)
    if b.chance(0.5):
        b.op("Mul", b.op("Mul", first, second), half)
    else:
        b.op("Mul", first, b.op("Mul", second, half))


def spelled_hard_swish(b: Builder) -> None:
    x = b.pick()
    if b.chance(0.3):
        b.either_way("Mul", x, b.op("HardSigmoid", x, alpha=b.mostly(1 / 6, 0.2), beta=b.mostly(0.5, 0.4)))
        return
    gate = b.op("Clip", b.op("Add", x, b.mostly(3, 2.9)), b.mostly(0, 1), b.mostly(6, 4))
    b.op("Div", b.either_way("Mul", gate, b.mostly(x, b.partner(x))) if b.chance(0.7) else gate, b.mostly(6, 5.9))


def _masked(b: Builder, scores: Value) -> Value:
    *batch, queries, keys = scores.dims
    dims: list[Dim] = [*(b.one_of(dim, 1) for dim in batch), b.one_of(queries, 1), keys]
    dims = b.mostly(dims[b.one_of(0, 0, len(batch)) :], [queries, 1], [keys], [1, *dims], [2, *dims])
    lowest, way = b.one_of(-1e4, -1e9, -math.inf), b.one_of("bias", "add", "where", "where")
    if way == "bias":
        return b.either_way(b.mostly("Add", "Sub", "Mul"), scores, b.weights_or_input(dims, 0.5))

    def kept(drawn: np.ndarray) -> np.ndarray:
        """Most masks keep the first key, since a row without any has a result only if NaN is replaced."""
        return np.asarray((drawn > 0) | ((np.arange(drawn.shape[-1]) == 0) & b.chance(0.9)))

    if way == "add":
        mask = b.input(dims, adjust=lambda drawn: np.where(kept(drawn), 0, lowest))
    else:
        mask = b.input(dims, BOOL, kept)
    if b.chance(0.2):
        mask = b.op("Expand", mask, b.op("Shape", scores))
    if way == "add":
        return b.either_way("Add", scores, mask)
    return b.op("Where", mask, scores, lowest) if b.chance(0.7) else b.op("Where", b.op("Not", mask), lowest, scores)


def attention(b: Builder) -> None:
    depth = b.one_of(4, 8, 16, 5)
    batch = [b.one_of(1, 2, b.dim()), b.one_of(1, 2, 4)][: b.one_of(0, 1, 2, 2, 2)]
    queries = b.one_of(depth, b.dim(), b.dim(4))
    keys, rank = b.one_of(queries, queries, b.dim(2)), len(batch) + 2
    heads_inside = rank == 4 and b.chance(0.5)
    stored = [0, 2, 1, 3] if heads_inside else list(range(rank))

    def operand(length: Dim, width: int, flipped: bool, leading: list[Dim]) -> Value:
        dims = [*leading, length, width]
        x = b.input([dims[axis] for axis in stored])
        order = [*stored[:-2], stored[-1], stored[-2]] if flipped else stored
        if b.chance(0.08):
            order = b.permutation(rank)
        return x if order == sorted(order) else b.op("Transpose", x, perm=order)

    shared = b.mostly(batch, [*batch[:-1], 1][: len(batch)])
    query, key = operand(queries, depth, False, batch), operand(keys, depth, True, shared)
    value = operand(keys, b.mostly(depth, 3), False, shared)
    way = b.one_of("before", "Mul", "Div", "none")
    if way == "before":
        query = b.op("Mul", query, b.mostly(b.constant(depth**-0.25), b.weights([depth], scale=0.5)))
        key = b.op(b.mostly("Mul", "Div"), key, b.mostly(depth**-0.25, -0.5))
    scores = b.op("MatMul", query, key)
    if way in ("Mul", "Div"):
        scores = b.op(way, scores, b.mostly(depth ** (0.5 if way == "Div" else -0.5), -1.0))
    if b.chance(0.1):
        scores = b.op("Mul", b.op("Tanh", scores), 3)
    if b.chance(0.65):
        scores = _masked(b, scores)
    axis = b.mostly(b.spelled(-1, scores.rank), -2, 1, None)
    weights = b.op("Softmax" if b.chance(0.95) else "LogSoftmax", scores, axis=axis)
    if b.chance(0.25):
        weights = b.op("Where", b.op("IsNaN", weights), b.mostly(0, 0.5), weights)
    y = b.op("MatMul", weights, value) if b.chance(0.93) else b.op("MatMul", weights, weights)
    if y.rank == 4 and b.chance(0.6):
        y = b.op("Transpose", y, perm=b.mostly([0, 2, 1, 3], b.permutation(4)))
        if b.chance(0.5):
            b.op("Reshape", y, [0, 0, -1])


def flattened_softmax(b: Builder) -> None:
    x = b.pick(ranks=range(2, 5))
    y = b.op("Softmax", b.op("Flatten", x, axis=b.mostly(-1, b.axis(x))), axis=b.mostly(b.one_of(1, -1), 0))
    b.op("Reshape", y, b.op("Shape", x if b.chance(0.8) else b.op("Transpose", x)))


def reshaped_product(b: Builder) -> None:
    """Reshape, MatMul and Reshape, which are one MatMul only if the reshapes leave the rows alone."""
    x = rows(b, (3, 4))
    depth, width = fixed(x.dims[-1]), b.size()
    y = b.op("MatMul", b.op("Reshape", x, [-1, depth]), b.weights([depth, width], scale=depth**-0.5))
    leading = [dim if isinstance(dim, int) else -1 for dim in x.dims[:-1]]
    if leading.count(-1) > 1:
        b.op("Reshape", y, b.op("Concat", b.op("Slice", b.op("Shape", x), [0], [-1]), [width], axis=0))
    else:
        b.op("Reshape", y, b.mostly([*leading, width], [*leading[::-1], width], [width, *leading]))


def clamps(b: Builder) -> None:
    """Chains that merge into one Clip, with bounds that may cross or have a shape."""
    x = b.pick()
    for _ in range(b.between(2, 3)):
        kind, bounds = b.one_of("Relu", "Clip", "Clip", "Min", "Max"), [-1, -0.5, 0, 0.3, 1, 6]
        if kind == "Relu":
            x = b.op(kind, x)
        elif kind == "Clip":
            low, high = sorted(b.random.sample(bounds, 2), reverse=b.chance(0.1))
            x = b.op(kind, x, b.mostly(low, None), b.mostly(high, None))
        else:
            bound = b.constant(np.full([1] * b.mostly(0, 1, x.rank + 1), b.one_of(*bounds)))
            x = b.either_way(kind, x, b.mostly(bound, b.partner(x)))


def neutral(b: Builder) -> None:
    """x * 1 and x + 0, which do something after all if they broadcast or the constant is slightly off."""
    x = b.pick(ranks=range(5))
    kind, identity = b.one_of(("Mul", 1.0), ("Div", 1.0), ("Add", 0.0), ("Sub", 0.0))
    stretched = [3 if dim == 1 else 1 for dim in x.dims]
    shape: list[int] = b.one_of([], [], [1], [1] * (x.rank + 1), [2, *[1] * x.rank], stretched)
    constant = b.constant(np.full(shape, b.mostly(identity, identity + 0.003, 1 - identity if kind != "Div" else -1)))
    if kind == "Div":
        b.op(kind, x, constant)
    else:
        b.either_way(kind, x, constant)


def passing_through(b: Builder) -> None:
    b.op(b.one_of("Identity", "Dropout"), b.pick())


def whole_scatter(b: Builder) -> None:
    """A scatter to every row, which is a copy only if the rows are in order and none is left out."""
    x = b.pick()
    order = list(range(fixed(x.dims[0])))
    order = b.one_of(order, order[::-1], order[:-1] or order)
    updates = b.input([len(order), *x.dims[1:]])
    reduction = b.mostly(None, "add") if b.opset >= 16 else None
    b.op("ScatterND", x, b.with_axes("Unsqueeze", b.op("Identity", order), [1]), updates, reduction=reduction)


STEPS: dict[Step, float] = {
    spelled_normalization: 7,
    spelled_gelu: 3,
    spelled_hard_swish: 1,
    attention: 9,
    flattened_softmax: 1,
    reshaped_product: 1.5,
    clamps: 3,
    neutral: 2.5,
    passing_through: 0.5,
    whole_scatter: 0.5,
}

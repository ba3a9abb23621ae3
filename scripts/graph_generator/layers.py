"""Steps of products, convolutions, pools and normalisations, with what tends to be fused into them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graph_generator.builder import Builder, Step
from graph_generator.elementwise import activate
from graph_generator.values import F32, I32, I64, Dim, Value, fixed, least, require


def along(b: Builder, x: Value, axis: int) -> Value:
    """A constant for each place along one axis, or as a near miss along another or of a higher rank."""
    axis = b.mostly(axis, b.axis(x), -1, -min(2, x.rank)) % x.rank
    dims: list[Dim] = [x.dims[axis], *[1] * (x.rank - axis - 1)]
    dims = b.mostly(dims, list(x.dims), [1], [])
    return b.weights([1] * b.mostly(b.one_of(0, x.rank - len(dims)), x.rank + 1 - len(dims)) + dims)


def epilogue(b: Builder, x: Value, channels: int, source: Value) -> None:
    for _ in range(b.between(0, 3) if x.rank else 0):
        way = b.one_of("channels", "channels", "activation", "activation", "residual")
        if way == "channels":
            x = b.either_way(b.one_of("Add", "Add", "Mul", "Mul", "Sub"), x, along(b, x, channels))
        elif way == "activation":
            x = activate(b, x)
        else:
            residual = source if source.dims == x.dims else b.input(x.dims) if b.chance(0.7) else b.partner(x)
            x = b.either_way(b.mostly("Add", "Sub", "Mul"), x, residual)


def rows(b: Builder, ranks: Sequence[int] = (2, 3, 3, 4)) -> Value:
    """A tensor whose last axis is fixed, and now and then as long as the one before, to hide a wrong axis."""
    width = b.one_of(3, 4, 8, 16, b.size() + 1)
    dims = [b.dim() for _ in range(b.one_of(*ranks) - 1)]
    dims[-1:] = [width] if dims and b.chance(0.25) else dims[-1:]
    return b.pick_shaped([*dims, width], lambda x: x.rank in ranks and isinstance(x.dims[-1], int))


def dense(b: Builder) -> None:
    x = rows(b, (1, 2, 2, 3, 3, 4))
    depth = fixed(x.dims[-1])
    dims: list[Dim] = [depth, b.one_of(depth, b.size())]
    dims = b.mostly(dims, [depth], [1, *dims], [*x.dims[-3:-2], *dims])
    if b.chance(0.15):
        weights = b.op("Transpose", b.weights(dims[::-1], scale=depth**-0.5))
    else:
        weights = b.weights(dims, scale=depth**-0.5)
    epilogue(b, b.op("MatMul", x, weights), -1, x)


def product(b: Builder) -> None:
    x = b.pick((F32, *([I64, I32] if b.chance(0.3) else [])))
    if x.rank > 1 and b.chance(0.25):
        b.either_way("MatMul", x, b.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
        return
    batch = [b.one_of(dim, dim, 1) for dim in x.dims[:-2]][b.one_of(0, 0, 1) :]
    if b.chance(0.3):
        b.op("MatMul", b.weights_or_input([*batch, b.dim(), x.dims[-min(2, x.rank)]], 0.5, x.dtype), x)
    else:
        b.op("MatMul", x, b.input(b.mostly([*batch, x.dims[-1], b.dim()], [x.dims[-1]]), x.dtype))


def gemm(b: Builder) -> None:
    x, flip_a, flip_b = rows(b, (2,)), b.chance(0.25), b.chance(0.5)
    height, depth = x.dims[:: -1 if flip_a else 1]
    width = b.one_of(b.size(), least(height))
    dims = [depth, width][:: -1 if flip_b else 1]
    weights = b.weights(dims, scale=depth**-0.5) if isinstance(depth, int) and b.chance(0.8) else b.input(dims)
    shapes: list[list[Dim]] = [[width], [width], [1, width], [height, 1], [height, width], [1], []]
    bias = None if b.chance(0.2) else b.weights_or_input(b.one_of(*shapes), 0.7)
    if b.chance(0.08):
        bias = b.constant(np.zeros(width))
    alpha, beta = b.one_of(None, None, 0.5, -2.0), b.one_of(None, None, 0.25, 0.0)
    y = b.op("Gemm", x, weights, bias, alpha=alpha, beta=beta, transA=int(flip_a), transB=int(flip_b))
    epilogue(b, batch_normalized(b, y) if b.chance(0.2) else y, -1, x)


def image(b: Builder) -> Value:
    """A 1-D or 2-D image, now and then as wide as it has channels, to hide a wrong axis."""
    channels = b.one_of(1, 2, 3, 4, 4, 6, 8, 16, 32)
    sizes = [channels if 3 <= channels <= 8 and b.chance(0.3) else b.dim(4) for _ in range(b.one_of(1, 2, 2))]

    def fits(x: Value) -> bool:
        return x.rank in (3, 4) and isinstance(x.dims[1], int)

    return b.pick_shaped([b.one_of(1, 2, b.dim()), channels, *sizes], fits)


def window(b: Builder, x: Value, dilates: bool) -> dict[str, Any]:
    rank = x.rank - 2
    if b.chance(0.3):
        return {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank}
    sizes = [b.one_of(1, 2, 3, 3, 5 if least(dim) > 4 else 1) for dim in x.dims[2:]]
    strides = [b.one_of(1, 1, 2, 3) for _ in sizes]
    if b.chance(0.25):
        # With a stride beyond the window, the standard's formula gives negative padding.
        strides = list(map(min, strides, sizes))
        return {"kernel_shape": sizes, "strides": strides, "auto_pad": b.one_of("SAME_UPPER", "SAME_LOWER", "VALID")}
    dilations = [b.one_of(1, 1, 2) if dilates else 1 for _ in sizes]
    pads = [b.between(0, size - 1) for size in sizes]
    pads += pads if b.chance(0.6) else [b.between(0, size - 1) for size in sizes]
    for axis, dim in enumerate(x.dims[2:]):
        require(least(dim) + pads[axis] + pads[axis + rank] > (sizes[axis] - 1) * dilations[axis])
    return {"kernel_shape": sizes, "strides": strides, "pads": pads, "dilations": dilations if dilates else None}


def convolved(b: Builder, x: Value) -> Value:
    channels, options = fixed(x.dims[1]), window(b, x, dilates=True)
    groups = b.one_of(1, 1, 1, channels, math.gcd(channels, 2))
    features = b.one_of(channels, groups * b.between(1, 3), groups * max(1, least(x.dims[-1]) // groups))
    dims = [features, channels // groups, *options["kernel_shape"]]
    weights = b.input(dims) if b.chance(0.08) else b.weights(dims, scale=math.prod(dims[1:]) ** -0.5)
    bias = b.one_of(None, b.weights([features], scale=b.mostly(1, 0)))
    if b.chance(0.2):
        del options["kernel_shape"]
    return b.op("Conv", x, weights, bias, group=groups, **options)


def batch_normalized(b: Builder, x: Value) -> Value:
    dims = [fixed(x.dims[1])]
    scale = b.input(dims) if b.chance(0.1) else b.weights(dims)
    statistics = b.weights(dims), b.weights(dims, positive=True)
    return b.op("BatchNormalization", x, scale, b.weights(dims), *statistics, epsilon=b.one_of(None, 1e-3, 0.3))


def padded(b: Builder, x: Value) -> Value:
    """Padding that a window's own could replace, or nearly so."""
    widths = [b.mostly(b.between(0, 2), -1) if axis % x.rank > 1 else 0 for axis in range(2 * x.rank)]
    widths[0] = b.mostly(0, 0, 1)
    mode = "constant" if min(widths) < 0 else b.mostly("constant", "edge")
    return b.op("Pad", x, widths, b.mostly(b.one_of(None, 0), 1.5) if mode == "constant" else None, mode=mode)


def convolution(b: Builder) -> None:
    source = x = image(b)
    if b.chance(0.25):
        x = padded(b, x)
    elif b.chance(0.12):  # a scale and shift before, which folds into the weights only without padding
        x = b.op("Add", b.op("Mul", x, b.weights([1])), b.weights([1]))
    x = convolved(b, x)
    epilogue(b, batch_normalized(b, x) if b.chance(0.3) else x, 1, source)


def pool(b: Builder) -> None:
    source = x = image(b)
    if b.chance(0.2):
        x = padded(b, x)
    kind = b.one_of("MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    options = {} if kind.startswith("Global") else window(b, x, dilates=kind == "MaxPool")
    if "pads" in options and b.chance(0.25):
        options["ceil_mode"] = 1
    if kind == "AveragePool":
        options["count_include_pad"] = b.one_of(0, 1)
    epilogue(b, b.op(kind, x, **options), 1, source)


def require_spread(x: Value, leading: int, groups: int = 1) -> None:
    """Normalising nearly equal numbers magnifies rounding errors, each implementation's in its own way."""
    for example in x.examples:
        grouped = example.reshape(math.prod(example.shape[:leading]) * groups, -1)
        require((grouped.var(axis=1) > 0.02 * (grouped**2).mean(axis=1) + 1e-4).all())


def image_normalization(b: Builder) -> None:
    source = x = image(b)
    channels, epsilon = fixed(x.dims[1]), b.one_of(None, 1e-3, 0.3)
    groups = b.one_of(*(n for n in range(1, channels + 1) if channels % n == 0))
    way = b.one_of("batch", "instance", "exported group", *["group"] * 2 * (b.opset >= 21))
    if way != "batch":
        require_spread(x, 1, channels if way == "instance" else groups)
    if way == "batch":
        x = batch_normalized(b, x)
    elif way == "exported group":
        x = b.op("Reshape", x, [0, groups, -1])
        x = b.op("InstanceNormalization", x, b.constant([1] * groups), b.constant([0] * groups), epsilon=epsilon)
        x = b.op("Reshape", x, b.op("Shape", source))
        x = b.op("Add", b.op("Mul", x, along(b, x, 1)), along(b, x, 1))
    else:
        kind, count = ("GroupNormalization", groups) if way == "group" else ("InstanceNormalization", None)
        x = b.op(kind, x, b.weights([channels]), b.weights([channels]), epsilon=epsilon, num_groups=count)
    epilogue(b, x, 1, source)


def layer_normalization(b: Builder) -> None:
    require(b.opset >= 17)
    x = rows(b)
    axis = b.mostly(-1, b.axis(x), -2) % x.rank
    require_spread(x, axis)
    dims = b.mostly(x.dims[axis:], x.dims[-1:])
    scale, bias = b.weights_or_input(dims, 0.85), b.one_of(None, b.weights(dims))
    y = b.op("LayerNormalization", x, scale, bias, axis=b.spelled(axis, x.rank), epsilon=b.one_of(None, 1e-12, 0.3))
    epilogue(b, y, -1, x)


STEPS: dict[Step, float] = {
    dense: 6,
    product: 3,
    gemm: 3,
    convolution: 9,
    pool: 4,
    image_normalization: 4,
    layer_normalization: 4,
}

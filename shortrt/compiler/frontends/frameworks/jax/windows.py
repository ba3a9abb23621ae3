"""Convolutions, pools, running reductions, and the gradient of a pool."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from shortrt.compiler.frontends.frameworks.jax.operations import numbers, only_step, product_type, spread, type_of, word
from shortrt.compiler.frontends.frameworks.jax.reductions import NEUTRAL, fold, known_reduction, reduce_by
from shortrt.compiler.frontends.frameworks.jax.writer import (
    Function,
    NeedsFixedShapes,
    Tensor,
    Term,
    Untranslatable,
    Writer,
)
from shortrt.dtypes import Array, kind


class _Window(NamedTuple):
    """Each field has an entry for each axis."""

    lengths: list[int]
    strides: list[int]
    dilations: list[int]
    gaps: list[int]  # between the operand's elements
    padding: Array  # [axis, before or after]

    @property
    def moving(self) -> list[int]:
        spans = zip(self.lengths, self.strides, self.padding, strict=True)
        return [axis for axis, (length, stride, widths) in enumerate(spans) if length * stride != 1 or widths.any()]


def _padding(op: Any, count: int) -> Array:
    given = op.attributes["padding"] if "padding" in op.attributes else np.zeros((count, 2), int)
    return np.array(given).reshape(-1, 2)


def _window(op: Any, rank: int) -> _Window:
    names = "window_dimensions", "window_strides", "window_dilations", "base_dilations"
    lengths, strides, dilations, steps = (numbers(op, name, [1] * rank) for name in names)
    return _Window(lengths, strides, dilations, [step - 1 for step in steps], _padding(op, rank))


def _taps(w: Writer, x: Tensor, filler: Any, window: _Window) -> tuple[Term, list[Term]]:
    """[place in the window, *result]: the elements of every window. Also the sizes of the result."""
    term = w.add("Pad", spread(w, x, window.gaps, filler), window.padding.T.ravel().tolist(), filler)
    padded, sizes = w.add("Shape", term), list[Term]()
    for axis in reversed(range(x.rank)):  # each becomes two: the place in the window, and the window
        length, stride, dilation = window.lengths[axis], window.strides[axis], window.dilations[axis]
        room = w.add("Gather", padded, axis) - ((length - 1) * dilation + 1)
        sizes.insert(0, w.add("Max", w.add("Div", room + stride, stride), 0))
        if length == stride == 1:
            term = w.add("Unsqueeze", term, [axis])
        else:
            term = w.add("Gather", term, w.iota(length, 1) * dilation + w.iota(sizes[0]) * stride, axis=axis)
    term = w.transpose(term, [*range(0, 2 * x.rank, 2), *range(1, 2 * x.rank, 2)])
    return w.add("Reshape", term, [math.prod(window.lengths), *sizes], allowzero=1), sizes


def _convolution(w: Writer, op: Any, x: Tensor, weights: Tensor, *padding: Tensor) -> Any:
    axes, (shape, dtype) = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]), type_of(op.results[0])
    count, spatial, wide = x.rank - 2, list(axes.input_spatial_dimensions), product_type(dtype, x.dtype)
    if any(numbers(op, "window_reversal")):  # JAX reverses the weights instead
        raise Untranslatable("a convolution with window_reversal")

    gaps = dict(zip(spatial, numbers(op, "lhs_dilation", [1] * count), strict=True))
    image = spread(w, x, [gaps.get(axis, 1) - 1 for axis in range(x.rank)], x.dtype.type(0))
    image = w.transpose(
        w.cast(x.like(image), wide), [axes.input_batch_dimension, axes.input_feature_dimension, *spatial]
    )
    groups = op.attributes["feature_group_count"].value
    if (batches := op.attributes["batch_group_count"].value) > 1:
        image, groups = _batches_as_channels(w, image, batches, x.rank), batches
    pads = _padding(op, count).T.ravel().tolist()
    is_plain = kind(wide) == "f" and 0 < count <= 3
    if padding or (any(pads) and (min(pads) < 0 or not is_plain)):
        widths = w.add("Reshape", w.transpose(w.cast(padding[0]), [1, 0]), [-1]) if padding else pads
        image, pads = w.add("Pad", image, widths, None, list(range(2, x.rank))), [0] * len(pads)

    order = [axes.kernel_output_feature_dimension, axes.kernel_input_feature_dimension, *axes.kernel_spatial_dimensions]
    kernel = Tensor(w.transpose(w.cast(weights, wide), order), tuple(weights.shape[axis] for axis in order), wide)
    strides, dilations = (numbers(op, name, [1] * count) for name in ("window_strides", "rhs_dilation"))
    if is_plain:
        result = w.add("Conv", image, kernel, pads=pads, strides=strides, dilations=dilations, group=groups)
    else:
        result = _convolve_by_product(w, Tensor(image, (None,) * x.rank, wide), kernel, strides, dilations, groups)
    result = result if wide == dtype else w.cast(result, dtype)
    places = [axes.output_batch_dimension, axes.output_feature_dimension, *axes.output_spatial_dimensions]
    order = np.argsort(places).tolist()
    return Tensor(w.transpose(result, order), shape, dtype, made=("transposed", result, order))


def _batches_as_channels(w: Writer, image: Term, groups: int, rank: int) -> Term:
    """The gradient of a grouped convolution has its groups in the batch."""
    batch, channels, *rest = (w.add("Gather", w.add("Shape", image), axis) for axis in range(rank))
    batch = w.add("Div", batch, groups)
    grouped = w.add("Reshape", image, [groups, batch, channels, *rest])
    return w.add("Reshape", w.transpose(grouped, [1, 0, *range(2, rank + 1)]), [batch, channels * groups, *rest])


def _convolve_by_product(
    w: Writer, image: Tensor, kernel: Tensor, strides: list[int], dilations: list[int], groups: int
) -> Term:
    """For integers, and for numbers of axes that Conv does not take."""
    if None in kernel.shape:
        raise NeedsFixedShapes("this kind of convolution")
    features, depth, *lengths = kernel.sizes()
    none = np.zeros((image.rank, 2), int)
    window = _Window([1, 1, *lengths], [1, 1, *strides], [1, 1, *dilations], [0] * image.rank, none)
    taps, (batch, _, *pixels) = _taps(w, image, image.dtype.type(0), window)
    taps = w.add("Reshape", taps, [math.prod(lengths), batch, groups, depth, math.prod(pixels)], allowzero=1)
    factors = w.add("Reshape", kernel, [groups, features // groups, depth, math.prod(lengths)], allowzero=1)
    sums = w.add("Einsum", taps, factors, equation="tbgdp,gfdt->bgfp")
    return w.add("Reshape", sums, [batch, features, *pixels], allowzero=1)


def _reduce_window(w: Writer, op: Any, *given: Tensor) -> Any:
    operands, starts = given[: len(given) // 2], given[len(given) // 2 :]
    x, how = operands[0], known_reduction(op, given)
    window, is_neutral = _window(op, x.rank), how is not None and starts[0].number == NEUTRAL[how]
    if _is_running(x, window):
        (axis,) = window.moving
        backwards = bool(window.padding[axis, 1])
        if how == "Sum" and is_neutral:
            return w.add("CumSum", x, axis, reverse=int(backwards))
        return _running(w, w.function(op), operands, starts, axis, backwards)
    if how in ("Sum", "Max") and is_neutral and _is_pool(x, window):
        return _pool(w, how, x, window)
    taps = [_taps(w, each, start, window)[0] for each, start in zip(operands, starts, strict=True)]
    if how:
        return reduce_by(w, how, taps[0], starts[0], [0])
    return fold(w, w.function(op), taps, starts, math.prod(window.lengths))


def _is_running(x: Tensor, window: _Window) -> bool:
    """Whether each window has all the elements up to its own along one axis, or all from there on."""
    if len(window.moving) != 1 or any(window.gaps) or {*window.strides, *window.dilations} != {1}:
        return False
    (axis,) = window.moving
    return window.lengths[axis] == x.shape[axis] and sorted(window.padding[axis]) == [0, window.lengths[axis] - 1]


def _running(
    w: Writer, combine: Function, operands: Sequence[Tensor], starts: Sequence[Tensor], axis: int, backwards: bool
) -> list[Term]:
    """Each step doubles the number of elements that every result covers."""
    terms, length = [x.whole for x in operands], operands[0].size(axis)
    for reach in (2**power for power in range((length - 1).bit_length())):
        widths = [-reach, reach] if backwards else [reach, -reach]
        others = [w.add("Pad", x, widths, start, [axis]) for x, start in zip(terms, starts, strict=True)]
        terms = combine(*terms, *others) if backwards else combine(*others, *terms)
    return terms


def _is_pool(x: Tensor, window: _Window) -> bool:
    """Whether ONNX's pools take it. They need one of the operand's elements in every window."""
    count, reaches = len(window.moving), np.array(window.lengths)[:, None]
    is_padded_well = bool(((window.padding >= 0) & (window.padding < reaches)).all())
    return kind(x.dtype) == "f" and not any(window.gaps) and is_padded_well and 0 < count <= 3 and x.rank - count <= 2


def _pool(w: Writer, how: str, x: Tensor, window: _Window) -> Term:
    moving = window.moving
    order = [axis for axis in range(x.rank) if axis not in moving] + moving
    fields = {"kernel_shape": window.lengths, "strides": window.strides, "dilations": window.dilations}
    options = {name: [each[axis] for axis in moving] for name, each in fields.items()}
    options["pads"] = window.padding[moving].T.ravel().tolist()
    term, lacking = w.transpose(x, order), list(range(2 + len(moving) - x.rank))
    term = w.add("Unsqueeze", term, lacking) if lacking else term
    if how == "Max":
        term = w.add("MaxPool", term, **options)
    else:
        term = w.add("AveragePool", term, count_include_pad=1, **options) * x.dtype.type(math.prod(window.lengths))
    return w.transpose(w.add("Squeeze", term, lacking) if lacking else term, np.argsort(order).tolist())


def _select_and_scatter(w: Writer, op: Any, x: Tensor, source: Tensor, start: Tensor) -> Term:
    """Each element of `source` is added at the place that its window selects. As on a CPU, that may be padding."""
    if only_step(op) != "compare" or only_step(op, region=1) != "add" or kind(x.dtype) != "f":
        raise Untranslatable("select_and_scatter by a function of its own")
    direction = word(op.regions[0].blocks[0].operations[0], "comparison_direction")
    filler = x.dtype.type(-math.inf if direction.startswith("G") else math.inf)
    window, total = _window(op, x.rank), math.prod(x.sizes())
    numbered = Tensor(w.add("Reshape", w.iota(total), x.sizes(), allowzero=1), x.shape, np.dtype(np.int64))
    values, places = _taps(w, x, filler, window)[0], _taps(w, numbered, total, window)[0]
    best, chosen = w.add("Gather", values, 0), w.add("Gather", places, 0)
    for tap in range(1, math.prod(window.lengths)):
        value, place = w.add("Gather", values, tap), w.add("Gather", places, tap)
        (stays,) = w.function(op)(best, value)
        best, chosen = w.add("Where", stays, best, value), w.add("Where", stays, chosen, place)
    spare = w.add("Expand", start, [total + 1])  # whose last element stands for the padding
    chosen, amounts = w.add("Reshape", chosen, [-1]), w.add("Reshape", source, [-1])
    sums = w.add("ScatterElements", spare, chosen, amounts, reduction="add")
    return w.add("Reshape", w.add("Slice", sums, [0], [-1]), x.sizes(), allowzero=1)


WINDOWS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "dynamic_conv": _convolution,
    "reduce_window": _reduce_window,
    "select_and_scatter": _select_and_scatter,
}

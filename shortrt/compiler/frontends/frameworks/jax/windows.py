"""Convolutions, pools, running reductions, and the gradient of a pool."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from shortrt.compiler.frontends.frameworks.jax.operations import (
    is_complex,
    name_of,
    numbers,
    only_step,
    product_type,
    spread,
    type_of,
    word,
)
from shortrt.compiler.frontends.frameworks.jax.reductions import fold, is_neutral, known_reduction, reduce_by, running
from shortrt.compiler.frontends.frameworks.jax.writer import (
    NeedsFixedShapes,
    Tensor,
    Term,
    Untranslatable,
    Writer,
    working_type,
)
from shortrt.dtypes import Array, kind


class _Window(NamedTuple):
    """Each field has an entry for each axis."""

    lengths: list[Any]  # All but the gaps are numbers, or terms if they are symbolic.
    strides: list[Any]
    dilations: list[Any]
    gaps: list[int]  # between the operand's elements
    before: list[Any]
    after: list[Any]

    @property
    def moving(self) -> list[int]:
        spans = zip(self.lengths, self.strides, self.before, self.after, strict=True)
        return [axis for axis, span in enumerate(spans) if span != (1, 1, 0, 0)]


def _padding(op: Any, count: int) -> Array:
    given = op.attributes["padding"] if "padding" in op.attributes else np.zeros((count, 2), int)
    return np.array(given).reshape(-1, 2)


def _window(op: Any, rank: int) -> _Window:
    names = "window_dimensions", "window_strides", "window_dilations", "base_dilations"
    lengths, strides, dilations, steps = (numbers(op, name, [1] * rank) for name in names)
    return _Window(lengths, strides, dilations, [step - 1 for step in steps], *_padding(op, rank).T.tolist())


def _taps(w: Writer, x: Tensor, filler: Any, window: _Window) -> tuple[Term, list[Term]]:
    """[place in the window, *result]: the elements of every window. Also the sizes of the result."""
    term = w.add("Pad", spread(w, x, window.gaps, filler), window.before + window.after, filler)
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
    none = [0] * image.rank
    window = _Window([1, 1, *lengths], [1, 1, *strides], [1, 1, *dilations], none, none, none)
    taps, (batch, _, *pixels) = _taps(w, image, image.dtype.type(0), window)
    taps = w.add("Reshape", taps, [math.prod(lengths), batch, groups, depth, math.prod(pixels)], allowzero=1)
    factors = w.add("Reshape", kernel, [groups, features // groups, depth, math.prod(lengths)], allowzero=1)
    sums = w.add("Einsum", taps, factors, equation="tbgdp,gfdt->bgfp")
    return w.add("Reshape", sums, [batch, features, *pixels], allowzero=1)


def _reduce_window(w: Writer, op: Any, *given: Tensor) -> list[Term]:
    return _over_windows(w, op, _window(op, given[0].rank), given)


def dynamic_windows(w: Writer, op: Any, reducer: Any, *given: Tensor) -> list[Term]:
    """The call that stands for `reduce_window` if a window is symbolic. Its last five operands describe that."""

    def entries(value: Any, x: Tensor) -> list[Any]:
        flat = w.add("Reshape", w.cast(x), [-1])
        return [w.add("Gather", flat, at) if n is None else n for at, n in enumerate(_fixed_entries(value))]

    lengths, strides, steps, dilations, padding = map(entries, list(op.operands)[-5:], given[-5:])
    if not _is_fixed(steps):
        raise NeedsFixedShapes("a window over an operand that is spread out by a size")
    window = _Window(lengths, strides, dilations, [step - 1 for step in steps], padding[::2], padding[1::2])
    if len(given) == 9 and is_complex(op.results[0]) and only_step(reducer) == "add":
        return [_over_windows(w, reducer, window, given[part:4:2])[0] for part in (0, 1)]
    return _over_windows(w, reducer, window, given[:-5])


def _fixed_entries(value: Any) -> list[int | None]:
    """Of a list of sizes, which JAX puts together from constants and symbols."""
    op: Any = getattr(value.owner, "operation", None)
    name = "" if op is None else name_of(op)
    if name == "constant":
        return list(np.broadcast_to(np.array(op.attributes["value"]), value.type.shape).ravel().tolist())
    if name in ("convert", "reshape") or (name == "concatenate" and op.attributes["dimension"].value == 0):
        return [entry for operand in op.operands for entry in _fixed_entries(operand)]
    return [None] * math.prod(value.type.shape)


def _is_fixed(sizes: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _over_windows(w: Writer, reducer: Any, window: _Window, given: Sequence[Tensor]) -> list[Term]:
    """JAX writes a running reduction as windows that are as long as their axis, and all padding but one element."""
    x, axis = given[0], _one_sided_axis(window)
    how = known_reduction(reducer, given)
    if axis is None or (how and not is_neutral(how, given[1])):
        return _pooled(w, reducer, window, given)
    length, is_backwards = window.lengths[axis], window.after[axis] != 0
    width = (window.after if is_backwards else window.before)[axis]

    def run() -> list[Term]:
        return running(w, reducer, given, axis, is_backwards)

    def described(terms: Sequence[Term]) -> list[Tensor]:
        return [Tensor(term, (None,) * x.rank, each.dtype) for term, each in zip(terms, given, strict=False)]

    if isinstance(length, int):
        return run() if length == x.shape[axis] and width == length - 1 else _pooled(w, reducer, window, given)
    # The graph has the formulas of these sizes, and mostly keeps only one branch.
    is_running = w.add("And", w.add("Equal", length, x.size(axis)), w.add("Equal", length - 1, width))
    return w.choose(is_running, lambda: described(run()), lambda: described(_pooled(w, reducer, window, given)))


def _one_sided_axis(window: _Window) -> int | None:
    """The only axis along which a window moves, if that is by single steps and one of its ends has no padding."""
    if len(window.moving) != 1 or any(window.gaps) or {*window.strides, *window.dilations} != {1}:
        return None
    (axis,) = window.moving
    return axis if 0 in (window.before[axis], window.after[axis]) else None


def _pooled(w: Writer, reducer: Any, window: _Window, given: Sequence[Tensor]) -> list[Term]:
    operands, starts = given[: len(given) // 2], given[len(given) // 2 :]
    x, how = operands[0], known_reduction(reducer, given)
    if how in ("Sum", "Max", "Min") and is_neutral(how, starts[0]) and _is_pool(x, window):
        return [_pool(w, how, x, starts[0], window)]
    taps = [_taps(w, each, start, window)[0] for each, start in zip(operands, starts, strict=True)]
    if how:
        return [reduce_by(w, how, taps[0], starts[0], [0])]
    return fold(w, w.function(reducer), taps, starts, math.prod(window.lengths), 1 + x.rank)


def _is_pool(x: Tensor, window: _Window) -> bool:
    """Whether ONNX's pools take it."""
    is_plain = _is_fixed(window.lengths + window.strides + window.dilations) and not any(window.gaps)
    return is_plain and kind(x.dtype) == "f" and working_type(x.dtype) == x.dtype and 0 < len(window.moving) <= 3


def _pool(w: Writer, how: str, x: Tensor, start: Tensor, window: _Window) -> Term:
    moving, widths, term = window.moving, window.before + window.after, x.whole
    # A pool's own padding is fixed, and must leave one of the operand's elements in every window.
    if not _is_fixed(widths) or any(not 0 <= n < length for n, length in zip(widths, window.lengths * 2, strict=True)):
        term, widths = w.add("Pad", term, widths, start), [0] * len(widths)
    fields = {"kernel_shape": window.lengths, "strides": window.strides, "dilations": window.dilations}
    options = {name: [each[axis] for axis in moving] for name, each in fields.items()}
    options["pads"] = [widths[side + axis] for side in (0, x.rank) for axis in moving]

    still = [axis for axis in range(x.rank) if axis not in moving]
    term, outer = w.transpose(term, still + moving), [x.size(axis) for axis in still]
    term = _with_leading(w, term, len(still), [math.prod(outer[:-1]), math.prod(outer[-1:])])
    if how == "Sum":
        term = w.add("AveragePool", term, count_include_pad=1, **options) * x.dtype.type(math.prod(window.lengths))
    elif how == "Max":
        term = w.add("MaxPool", term, **options)
    else:
        term = w.add("Neg", w.add("MaxPool", w.add("Neg", term), **options))
    return w.transpose(_with_leading(w, term, 2, outer), np.argsort(still + moving).tolist())


def _with_leading(w: Writer, x: Term, count: int, sizes: list[Any]) -> Term:
    """With these axes in place of the first `count`."""
    if count == len(sizes):
        return x
    return w.add("Reshape", x, w.add("Concat", sizes, w.add("Shape", x, start=count), axis=0), allowzero=1)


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

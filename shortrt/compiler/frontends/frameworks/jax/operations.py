"""StableHLO's operations on elements, shapes and windows. Each takes the writer, the operation and its operands."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo
from onnx import helper

from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Term, Untranslatable, Writer
from shortrt.dtypes import FROM_MLIR, DType, kind

_SAME = {
    "abs": "Abs", "add": "Add", "ceil": "Ceil", "cosine": "Cos", "divide": "Div", "exponential": "Exp",
    "exponential_minus_one": "Expm1", "floor": "Floor", "log": "Log", "log_plus_one": "Log1p", "logistic": "Sigmoid",
    "maximum": "Max", "minimum": "Min", "multiply": "Mul", "negate": "Neg", "power": "Pow", "select": "Where",
    "round_nearest_even": "Round", "sign": "Sign", "sine": "Sin", "sqrt": "Sqrt", "subtract": "Sub", "tan": "Tan",
    "tanh": "Tanh", "chlo.erf": "Erf", "and": "BitwiseAnd", "or": "BitwiseOr", "xor": "BitwiseXor", "not": "BitwiseNot",
}  # fmt: skip
_ON_BOOLS = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not", "add": "Or", "maximum": "Or", "minimum": "And"}
_COMPARISONS = {
    "EQ": "Equal",
    "NE": "Equal",
    "LT": "Less",
    "LE": "LessOrEqual",
    "GT": "Greater",
    "GE": "GreaterOrEqual",
}
_REDUCTIONS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min", "or": "Max", "and": "Min"}
_NEUTRAL = {"Sum": 0, "Prod": 1, "Max": -math.inf, "Min": math.inf}


def name_of(op: Any) -> str:
    name = op.attributes["name"].value if op.name == "stablehlo.composite" else op.name
    return str(name).removeprefix("stablehlo.")


def type_of(value: Any) -> tuple[tuple[int | None, ...], DType]:
    element = str(getattr(value.type, "element_type", value.type))
    if element not in FROM_MLIR or kind(FROM_MLIR[element]) == "c" or element.startswith("f8"):
        raise Untranslatable(f"the type {element}")
    return tuple(size if size >= 0 else None for size in value.type.shape), FROM_MLIR[element]


def numbers(op: Any, name: str, default: Sequence[int] = ()) -> list[int]:
    return [int(each) for each in op.attributes[name]] if name in op.attributes else list(default)


def word(op: Any, name: str) -> str:
    """The value of an enumeration."""
    return str(op.attributes[name]).split()[-1].rstrip(">")


def only_step(op: Any) -> str:
    """The one operation of a reducer."""
    *steps, _ = op.regions[0].blocks[0].operations
    return name_of(steps[0].operation) if len(steps) == 1 else "" if steps else "second"


def elementwise(w: Writer, op: Any, *given: Tensor) -> Tensor | None:
    """After a convolution it is done with the channels first as well, where the convolution's kernel can take it in."""
    order = next((each.made[2] for each in given if each.made[:1] == ("transposed",)), None)
    if order is None or not all(each.pending is not None or each.made[::2] == ("transposed", order) for each in given):
        return _elementwise(w, op, *given)

    def before(x: Tensor) -> Tensor:
        if x.pending is None or x.omitted == x.rank:
            return x if x.pending is not None else x.like(x.made[1])
        whole = w.add("Unsqueeze", x.term, list(range(x.omitted))) if x.omitted else x.term
        return replace(x, term=w.transpose(whole, np.argsort(order).tolist()), made=())

    result = _elementwise(w, op, *map(before, given))
    return result and result.like(w.transpose(result.term, order)).noted("transposed", result.term, order)


def _elementwise(w: Writer, op: Any, *given: Tensor) -> Tensor | None:
    name, (shape, dtype), x = name_of(op), type_of(op.results[0]), [each.term for each in given]
    own, add = given[-1].dtype, w.add
    if name == "maximum" and given[0].number == -math.inf and given[1].pending is None:
        return given[1]
    if name == "divide" and (found := _softmax(*given)):
        return found[0].like(add("Softmax", found[0], axis=found[1])).noted("softmax")
    if name == "multiply" and own == np.bool_:
        name = "and"
    if name == "maximum" and given[1].number == 0 and given[1].pending is not None and kind(dtype) == "f":
        term = add("Relu", x[0])
    elif name in _SAME:
        term = add(_ON_BOOLS.get(name, _SAME[name]) if own == np.bool_ else _SAME[name], *x)
    elif name == "compare" and "TOTALORDER" not in str(
        [str(op.attributes[key]) for key in ["compare_type"] if key in op.attributes]
    ):
        direction = word(op, "comparison_direction")
        term = add(_COMPARISONS[direction], *(w.cast(each, np.int32) if own == np.bool_ else each for each in x))
        term = add("Not", term) if direction == "NE" else term
    elif name == "convert":
        term = w.cast(x[0], dtype)
    elif name == "bitcast_convert" and own.itemsize == dtype.itemsize:
        term = add("BitCast", x[0], to=helper.np_dtype_to_tensor_dtype(dtype))
    elif name in ("shift_left", "shift_right_logical"):
        bits, count = (w.cast(each, unsigned := np.dtype(f"u{dtype.itemsize}")) for each in x)
        moved = add("BitShift", bits, count, direction="LEFT" if name == "shift_left" else "RIGHT")
        within = add("Less", count, unsigned.type(8 * dtype.itemsize))
        term = w.cast(add("Where", within, moved, unsigned.type(0)), dtype)
    elif name == "rsqrt":
        term = add("Reciprocal", add("Sqrt", x[0]))
    elif name == "remainder":
        term = add("Mod", *x, fmod=1)
    elif name == "clamp":
        term = w.clamp(x[1], x[0], x[2])
    elif name == "is_finite":
        term = add("Less", add("Abs", x[0]), own.type(math.inf))
    else:
        return None
    full = [each for each in given if each.rank == len(shape)]
    if all(each.pending is not None for each in full):
        return Tensor(term, shape, dtype, full[0].pending, min(each.omitted for each in full), made=(name, *given))
    return Tensor(term, shape, dtype, made=(name, *given))


def _reduced_along(x: Tensor, how: str) -> tuple[Tensor, int] | None:
    """The operand and the axis of a reduction that was broadcast back."""
    places = list(range(x.rank))
    while x.made[:1] == ("broadcast",):
        places, x = [places[axis] for axis in x.made[2]], x.made[1]
    if x.made[:1] == (how,) and len(x.made[2]) == 1 and places == [a for a in range(x.rank + 1) if a not in x.made[2]]:
        return x.made[1], x.made[2][0]
    return None


def _softmax(powers: Tensor, totals: Tensor) -> tuple[Tensor, int] | None:
    if powers.made[:1] != ("exponential",) or powers.made[1].made[:1] != ("subtract",):
        return None
    (_, x, highest), summed = powers.made[1].made, _reduced_along(totals, "Sum")
    return (
        (x, summed[1]) if summed and summed[0] is powers and _reduced_along(highest, "Max") == (x, summed[1]) else None
    )


def _result_sizes(w: Writer, op: Any, dynamic: Sequence[Tensor]) -> Any:
    return w.cast(dynamic[0]) if dynamic else list(op.results[0].type.shape)


def _broadcast(w: Writer, op: Any, x: Tensor, *sizes: Tensor) -> Tensor:
    (shape, dtype), axes = type_of(op.results[0]), numbers(op, "broadcast_dimensions")
    places = axes[x.omitted :]
    term, omitted = w.transpose(x.term, np.argsort(places).tolist()), min(places, default=len(shape))
    if new := [axis - omitted for axis in range(omitted, len(shape)) if axis not in places]:
        term = w.add("Unsqueeze", term, new)
    return Tensor(term, shape, dtype, _result_sizes(w, op, sizes), omitted, x.number, ("broadcast", x, axes))


def _iota(w: Writer, op: Any, *sizes: Tensor) -> Tensor:
    (shape, dtype), axis, whole = (
        type_of(op.results[0]),
        op.attributes["iota_dimension"].value,
        _result_sizes(w, op, sizes),
    )
    term = w.cast(w.iota(w.add("Gather", whole, axis), len(shape) - 1 - axis), dtype)
    return Tensor(term, shape, dtype, whole, axis, made=("iota", axis))


def _slice(w: Writer, op: Any, x: Tensor, *bounds: Tensor) -> Term:
    given: list[Any] = list(map(w.cast, bounds))
    start, stop, step = given or [numbers(op, n) for n in ("start_indices", "limit_indices", "strides")]
    return w.add("Slice", x, start, stop, list(range(x.rank)), step) if x.rank else x.whole


def _reverse(w: Writer, op: Any, x: Tensor) -> Term:
    count = len(axes := numbers(op, "dimensions"))
    return w.add("Slice", x, [-1] * count, [-(2**62)] * count, axes, [-1] * count) if axes else x.whole


def _spread(w: Writer, x: Tensor, gaps: Sequence[int], filler: Any) -> Term:
    """With that many fillers between neighbours along each axis."""
    term, sizes = x.whole, x.sizes()
    for axis, gap in enumerate(gaps):
        if gap:
            widths = [0] * (2 * x.rank + 2)
            widths[x.rank + axis + 2], sizes[axis] = gap, sizes[axis] * (gap + 1)
            term = w.add("Reshape", w.add("Pad", w.add("Unsqueeze", term, [axis + 1]), widths, filler), sizes)
            term, sizes[axis] = w.add("Slice", term, [0], [-gap], [axis]), sizes[axis] - gap
    return term


def _pad(w: Writer, op: Any, x: Tensor, filler: Tensor, *widths: Tensor) -> Term:
    if widths and widths[2].number != 0:
        raise Untranslatable("padding between elements by a dynamic amount")
    edges: Any = w.add("Concat", *map(w.cast, widths[:2]), axis=0) if widths else None
    edges = edges or numbers(op, "edge_padding_low") + numbers(op, "edge_padding_high")
    return w.add("Pad", _spread(w, x, numbers(op, "interior_padding"), filler), edges, filler) if x.rank else x.whole


def _dot(w: Writer, op: Any, a: Tensor, b: Tensor) -> Term:
    axes, dtype = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"]), type_of(op.results[0])[1]
    left, right = list(string.ascii_letters[: a.rank]), list(string.ascii_letters[a.rank : a.rank + b.rank])
    shared = [*axes.lhs_batching_dimensions, *axes.lhs_contracting_dimensions]
    for own, other in zip(shared, [*axes.rhs_batching_dimensions, *axes.rhs_contracting_dimensions], strict=True):
        right[other] = left[own]
    result = [left[axis] for axis in axes.lhs_batching_dimensions] + [
        n for n in left + right if (n in left) != (n in right)
    ]
    if b.made == ("softmax",):  # JAX may put it second, where no attention would be recognised
        a, b, left, right = b, a, right, left
    equation = "{},{}->{}".format(*map("".join, (left, right, result)))
    return w.add("Einsum", w.cast(a, dtype), w.cast(b, dtype), equation=equation)


def _padding(op: Any, count: int) -> Any:
    """[axis, before or after]"""
    return (
        np.array(op.attributes["padding"]).reshape(-1, 2) if "padding" in op.attributes else np.zeros((count, 2), int)
    )


def _convolution(w: Writer, op: Any, x: Tensor, weights: Tensor, *padding: Tensor) -> Tensor:
    axes, dtype = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]), type_of(op.results[0])[1]
    count, spatial = x.rank - 2, list(axes.input_spatial_dimensions)
    if (
        op.attributes["batch_group_count"].value != 1
        or any(numbers(op, "window_reversal"))
        or not count
        or kind(dtype) != "f"
    ):
        raise Untranslatable("this kind of convolution")
    gaps = dict(zip(spatial, numbers(op, "lhs_dilation", [1] * count), strict=True))
    image = _spread(w, x, [gaps.get(axis, 1) - 1 for axis in range(x.rank)], x.dtype.type(0))
    image = w.transpose(w.cast(image, dtype), [axes.input_batch_dimension, axes.input_feature_dimension, *spatial])
    pads = _padding(op, count).T.ravel().tolist()
    if padding or min(pads) < 0:
        widths = w.add("Reshape", w.transpose(w.cast(padding[0]), [1, 0]), [-1]) if padding else pads
        image, pads = w.add("Pad", image, widths, None, list(range(2, x.rank))), [0] * len(pads)
    order = [axes.kernel_output_feature_dimension, axes.kernel_input_feature_dimension, *axes.kernel_spatial_dimensions]
    strides, dilations = (numbers(op, name, [1] * count) for name in ("window_strides", "rhs_dilation"))
    options = {"strides": strides, "dilations": dilations, "group": op.attributes["feature_group_count"].value}
    result = w.add("Conv", image, w.transpose(w.cast(weights, dtype), order), pads=pads, **options)
    places = [axes.output_batch_dimension, axes.output_feature_dimension, *axes.output_spatial_dimensions]
    order = np.argsort(places).tolist()
    return Tensor(w.transpose(result, order), *type_of(op.results[0]), made=("transposed", result, order))


def _reduce(w: Writer, op: Any, x: Tensor, *others: Tensor) -> Any:
    axes, (shape, dtype) = numbers(op, "dimensions"), type_of(op.results[0])
    if len(others) == 3 and others[0].made == ("iota", *axes):
        return _place_of_extreme(w, op, x, *axes)
    if (
        len(others) > 1
        or not (how := _REDUCTIONS.get(only_step(op)))
        or (only_step(op) in ("and", "or") and dtype != np.bool_)
    ):
        raise Untranslatable("a reduction by a function of its own")
    wide = np.int32 if dtype == np.bool_ else dtype
    term = w.add(f"Reduce{how}", w.cast(x, wide), axes, keepdims=0, noop_with_empty_axes=1)
    if others[0].number == _NEUTRAL[how]:
        return Tensor(w.cast(term, dtype), shape, dtype, made=(how, x, axes))
    return w.cast(w.add({"Sum": "Add", "Prod": "Mul"}.get(how, how), term, w.cast(others[0], wide)), dtype)


def _place_of_extreme(w: Writer, op: Any, x: Tensor, axis: int) -> list[Term]:
    """The reducer of argmax and argmin, which prefers NaN and then the first of equals."""
    steps = [each.operation for each in op.regions[0].blocks[0].operations]
    tests = [word(each, "comparison_direction") for each in steps if name_of(each) == "compare"]
    if tests[1:] != ["NE", "EQ", "LT"] or tests[0] not in ("GT", "LT"):
        raise Untranslatable("a reduction by a function of its own")
    how, values = "Max" if tests[0] == "GT" else "Min", w.cast(x, np.int32 if x.dtype == np.bool_ else x.dtype)
    best = w.add(f"Reduce{how}", values, [axis])
    wins = w.add("Or", w.add("Equal", values, best), w.add("Not", w.add("Equal", values, values)))
    places = w.add("Where", wins, w.cast(w.iota(x.size(axis), x.rank - 1 - axis), np.int32), np.int32(2**31 - 1))
    first = w.cast(w.add("ReduceMin", places, [axis], keepdims=0), type_of(op.results[1])[1])
    return [w.cast(w.add("Squeeze", best, [axis]), x.dtype), first]


def _reduce_window(w: Writer, op: Any, x: Tensor, start: Tensor, *others: Tensor) -> Term:
    ones, how, padding = [1] * x.rank, _REDUCTIONS.get(only_step(op), ""), _padding(op, x.rank)
    window, strides, gaps, steps = (
        numbers(op, name, ones)
        for name in ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    )
    moving = [axis for axis in range(x.rank) if window[axis] * strides[axis] > 1 or padding[axis].any()]
    if others or start.number != _NEUTRAL.get(how) or gaps != ones or padding.min(initial=0) < 0:
        raise Untranslatable("this kind of window")
    if how == "Sum" and len(moving) == 1 and strides == steps == ones:
        length = x.shape[axis := moving[0]] or 0
        if window[axis] == length and sorted(padding[axis]) == [0, length - 1]:
            return w.add("CumSum", x, axis, reverse=int(padding[axis, 1] > 0))
    if how not in ("Sum", "Max") or kind(x.dtype) != "f" or not 0 < len(moving) <= 3 or x.rank - len(moving) > 2:
        raise Untranslatable("this kind of window")
    order = [axis for axis in range(x.rank) if axis not in moving] + moving
    options = {
        name: [each[axis] for axis in moving]
        for name, each in (("kernel_shape", window), ("strides", strides), ("dilations", steps))
    }
    term, lacking, pads = (
        w.transpose(x, order),
        list(range(2 + len(moving) - x.rank)),
        padding[moving].T.ravel().tolist(),
    )
    term = w.add("Unsqueeze", term, lacking) if lacking else term
    if how == "Max":
        term = w.add("MaxPool", term, pads=pads, **options)
    else:
        term = w.add("AveragePool", term, pads=pads, count_include_pad=1, **options) * x.dtype.type(math.prod(window))
    return w.transpose(w.add("Squeeze", term, lacking) if lacking else term, np.argsort(order).tolist())


def _top_k(w: Writer, op: Any, x: Tensor) -> list[Term]:
    values, places = w.add_many(2, "TopK", x, [op.results[0].type.shape[-1]])
    return [values, w.cast(places, np.int32)]


def _reshape(w: Writer, op: Any, x: Tensor, *sizes: Tensor) -> Tensor:
    term = w.add("Reshape", x, _result_sizes(w, op, sizes), allowzero=1)
    return replace(Tensor(term, *type_of(op.results[0])), number=x.number)


def _concatenate(w: Writer, op: Any, *parts: Tensor) -> Term:
    return w.add("Concat", *parts, axis=op.attributes["dimension"].value)


def _unchanged(w: Writer, op: Any, *given: Tensor) -> list[Tensor]:
    return list(given)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "chlo.top_k": _top_k,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "get_dimension_size": lambda w, op, x: w.cast(x.size(op.attributes["dimension"].value), np.int32),
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "reverse": _reverse,
    "transpose": lambda w, op, x: w.transpose(x, numbers(op, "permutation")),
    **dict.fromkeys(("broadcast_in_dim", "dynamic_broadcast_in_dim"), _broadcast),
    **dict.fromkeys(("convolution", "dynamic_conv"), _convolution),
    **dict.fromkeys(("iota", "dynamic_iota"), _iota),
    "optimization_barrier": _unchanged,
    "sdy.sharding_constraint": _unchanged,
    **dict.fromkeys(("pad", "dynamic_pad"), _pad),
    **dict.fromkeys(("reshape", "dynamic_reshape"), _reshape),
    **dict.fromkeys(("slice", "real_dynamic_slice"), _slice),
}

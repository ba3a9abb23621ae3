"""StableHLO's operations on elements, shapes and matrices. Each takes the writer, the operation and its operands."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from shortrt.compiler.frontends.frameworks.jax import formulas
from shortrt.compiler.frontends.frameworks.jax.formulas import FORMULAS, Number
from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Term, Untranslatable, Writer, working_type
from shortrt.dtypes import BITS, FROM_MLIR, DType, kind

_ON_BITS = {"bitcast_convert", "count_leading_zeros", "popcnt", "shift_right_arithmetic", "shift_right_logical"}
ELEMENTWISE = {*FORMULAS, "bitcast_convert", "compare", "convert", "reduce_precision"}


def name_of(op: Any) -> str:
    name = op.attributes["name"].value if op.name == "stablehlo.composite" else op.name
    return str(name).removeprefix("stablehlo.")


def is_complex(value: Any) -> bool:
    return "complex<" in str(value.type)


def type_of(value: Any) -> tuple[tuple[int | None, ...], DType]:
    """For a complex tensor it is the type of each of its two parts."""
    element = str(getattr(value.type, "element_type", value.type))
    if (part := element.removeprefix("complex<").removesuffix(">")) not in FROM_MLIR:
        raise Untranslatable(f"the type {element}")
    return tuple(size if size >= 0 else None for size in value.type.shape), FROM_MLIR[part]


def numbers(op: Any, name: str, default: Sequence[int] = ()) -> list[int]:
    return [int(each) for each in op.attributes[name]] if name in op.attributes else list(default)


def word(op: Any, name: str) -> str:
    """The value of an enumeration."""
    return str(op.attributes[name]).split()[-1].rstrip(">")


def only_step(op: Any, region: int = 0) -> str:
    """The one operation that a reducer applies to its two arguments in order, or "second" if it just gives that."""
    block = op.regions[region].blocks[0]
    *steps, end = (each.operation for each in block.operations)
    if not steps:
        return "second" if list(end.operands) == list(block.arguments)[1:] else ""
    is_plain = list(steps[0].operands) == list(block.arguments) and list(end.operands) == list(steps[0].results)
    return name_of(steps[0]) if is_plain else ""


def elementwise(w: Writer, op: Any, *given: Tensor) -> Tensor:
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
    return result.like(w.transpose(result.term, order)).noted("transposed", result.term, order)


def _elementwise(w: Writer, op: Any, *given: Tensor) -> Tensor:
    name, (shape, dtype) = name_of(op), type_of(op.results[0])
    if name == "maximum" and given[0].number == -math.inf and given[1].pending is None:
        return given[1]
    if name == "divide" and (found := _softmax(*given)):
        return found[0].like(w.add("Softmax", found[0], axis=found[1])).noted("softmax")
    operands = [Number(each.term, each.dtype, each.number) for each in given]
    if name in _ON_BITS and BITS[dtype] == 4:
        raise Untranslatable(f"{name} of 4-bit integers")
    if name != "bitcast_convert":
        operands = [x.to(working_type(x.dtype)) for x in operands]
    if name == "maximum" and given[1].number == 0 and given[1].pending is not None and kind(dtype) == "f":
        result = operands[0].apply("Relu") + 0  # the sum takes the sign from a zero
    else:
        result = _formula(op, dtype, *operands)
    made, term = (name, *given), result.to(dtype).term
    full = [each for each in given if each.rank == len(shape)]
    if all(each.pending is not None for each in full):
        omitted = min(each.omitted for each in full)
        return Tensor(term, shape, dtype, full[0].pending, omitted, _known_result(name, dtype, given), made)
    return Tensor(term, shape, dtype, number=_known_result(name, dtype, given), made=made)


def _formula(op: Any, dtype: DType, x: Number, *others: Number) -> Number:
    name = name_of(op)
    if name == "compare":
        is_total = "compare_type" in op.attributes and word(op, "compare_type") == "TOTALORDER"
        sides = map(formulas.order_key, (x, *others)) if is_total else (x, *others)
        return formulas.compare(word(op, "comparison_direction"), *sides)
    if name == "convert":
        return formulas.convert(x, dtype)
    if name == "bitcast_convert":
        return x.view(dtype)
    if name == "reduce_precision":
        return formulas.reduce_precision(x, op.attributes["exponent_bits"].value, op.attributes["mantissa_bits"].value)
    return FORMULAS[name](x, *others)


def _known_result(name: str, dtype: DType, given: Sequence[Tensor]) -> float | None:
    """A small whole number is followed through the steps that lie between a constant and its use as an index."""
    known = [each.number for each in given if each.number is not None and each.number in range(128)]
    if len(known) < len(given) or BITS[dtype] < 16:
        return None
    return known[0] if name == "convert" else min(max(known[:2]), known[2]) if name == "clamp" else None


def rebundle_bits(w: Writer, op: Any, x: Tensor) -> Term:
    """A bitcast between widths. The narrower type has one more axis, with the lowest bits first."""
    dtype, bits = type_of(op.results[0])[1], Number(x.whole, x.dtype).view("u")
    narrow, wide = sorted((BITS[x.dtype], BITS[dtype]))
    if narrow < 8:
        raise Untranslatable("a bitcast of parts of a byte")
    unsigned = np.dtype(f"u{dtype.itemsize}")
    offsets = Number(w.lift(np.arange(0, wide, narrow, dtype=f"uint{wide}")), np.dtype(f"uint{wide}"))
    if BITS[dtype] == narrow:
        pieces = Number(w.add("Unsqueeze", bits.term, [x.rank]), bits.dtype) >> offsets
        return pieces.to(unsigned).view(dtype).term
    pieces = (bits.to(unsigned) << offsets).view("i")
    return Number(w.add("ReduceSum", pieces.term, [-1], keepdims=0), pieces.dtype).view(dtype).term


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


def spread(w: Writer, x: Tensor, gaps: Sequence[int], filler: Any) -> Term:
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
    return w.add("Pad", spread(w, x, numbers(op, "interior_padding"), filler), edges, filler) if x.rank else x.whole


def product_type(result: DType, operand: DType) -> DType:
    """In which a product is computed. Integers wrap around alike in any width, so two types serve for all."""
    if kind(result) != "f":
        return np.dtype(np.int64 if result.itemsize == 8 else np.int32)
    wider = operand if kind(operand) == "f" and operand.itemsize > result.itemsize else result
    return working_type(wider)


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
    wide = product_type(dtype, a.dtype)
    return w.cast(w.add("Einsum", w.cast(a, wide), w.cast(b, wide), equation=equation), dtype)


def _reshape(w: Writer, op: Any, x: Tensor, *sizes: Tensor) -> Tensor:
    term = w.add("Reshape", x, _result_sizes(w, op, sizes), allowzero=1)
    return replace(Tensor(term, *type_of(op.results[0])), number=x.number)


def _concatenate(w: Writer, op: Any, *parts: Tensor) -> Term:
    return w.add("Concat", *parts, axis=op.attributes["dimension"].value)


def _unchanged(w: Writer, op: Any, *given: Tensor) -> list[Tensor]:
    return list(given)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "concatenate": _concatenate,
    "dot_general": _dot,
    "get_dimension_size": lambda w, op, x: w.cast(x.size(op.attributes["dimension"].value), np.int32),
    "reverse": lambda w, op, x: w.flip(x, numbers(op, "dimensions")),
    "transpose": lambda w, op, x: w.transpose(x, numbers(op, "permutation")),
    **dict.fromkeys(("broadcast_in_dim", "dynamic_broadcast_in_dim"), _broadcast),
    **dict.fromkeys(("iota", "dynamic_iota"), _iota),
    "optimization_barrier": _unchanged,
    "sdy.sharding_constraint": _unchanged,
    **dict.fromkeys(("pad", "dynamic_pad"), _pad),
    **dict.fromkeys(("reshape", "dynamic_reshape"), _reshape),
    **dict.fromkeys(("slice", "real_dynamic_slice"), _slice),
}

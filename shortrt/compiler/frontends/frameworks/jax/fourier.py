"""Fourier transforms. StableHLO's need fixed lengths, so for the others JAX is given a rule that writes a call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import primitives
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from shortrt.compiler.frontends.frameworks.jax.operations import numbers, word
from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Term, Writer

SYMBOLIC_FOURIER = "shortrt.fft"


def _lowering(context: Any, x: Any, *, fft_type: Any, fft_lengths: Sequence[Any]) -> list[Any]:
    if all(isinstance(length, int) for length in fft_lengths):
        how = stablehlo.FftTypeAttr.get(fft_type.name)
        return [stablehlo.fft(x, how, ir.DenseI64ArrayAttr.get(list(fft_lengths)))]
    (result,) = context.avals_out
    sizes = result.update(shape=(result.ndim,), dtype=jnp.dtype("int32"))
    write_sizes = mlir.lower_fun(lambda: jnp.array(result.shape, sizes.dtype), multiple_results=False)
    (shape,) = write_sizes(context.replace(avals_in=[], avals_out=[sizes]))
    element = mlir.dtype_to_ir_type(result.dtype)
    axes = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in result.shape]
    call = stablehlo.CustomCallOp([ir.RankedTensorType.get(axes, element)], [x, shape], SYMBOLIC_FOURIER)
    call.attributes["backend_config"] = ir.StringAttr.get(f"{fft_type.name} {len(fft_lengths)}")
    # With this, fixing the shapes gives the result its type and removes the operand.
    call.attributes["indices_of_shape_operands"] = ir.Attribute.parse("dense<1> : tensor<1xi64>")
    return list(call.results)


LOWERING_RULES: tuple[tuple[Any, Callable[..., Any]], ...] = ((primitives.fft_p, _lowering),)


def fourier(w: Writer, op: Any, *parts: Tensor) -> list[Term]:
    lengths = numbers(op, "fft_length")
    return _transformed(w, parts, word(op, "fft_type"), len(lengths), lengths[-1])


def symbolic_fourier(w: Writer, op: Any, parts: Sequence[Tensor], *shape: Sequence[Tensor]) -> list[Term]:
    how, count = op.attributes["backend_config"].value.split()
    length = w.add("Gather", w.cast(shape[0][0]), -1) if shape else op.results[0].type.shape[-1]
    return _transformed(w, parts, how, int(count), length)


def _transformed(w: Writer, parts: Sequence[Tensor], how: str, count: int, length: Any) -> list[Term]:
    """Along the last `count` axes. The last is halved in a real transform, so it comes first, and in the inverse last.

    Only that inverse needs to be told the `length` of its last axis.
    """
    rank, is_inverse = parts[0].rank, how in ("IFFT", "IRFFT")
    x = w.add("Concat", *(w.add("Unsqueeze", part, [rank]) for part in parts), axis=rank)
    axes = range(rank - count, rank)
    for axis in axes if is_inverse else reversed(axes):
        is_halved = how in ("RFFT", "IRFFT") and axis == rank - 1
        given = length if is_halved and is_inverse else None
        x = w.add("DFT", x, given, axis, inverse=int(is_inverse), onesided=int(is_halved))
    return [w.add("Gather", x, at, axis=rank) for at in range(1 if how == "IRFFT" else 2)]

"""The values of StableHLO's constants, also of the types that MLIR's bindings do not hand to NumPy."""

from typing import Any

import numpy as np
from jax.extend.mlir import ir

from shortrt.compiler.frontends.frameworks.jax.operations import is_complex, type_of
from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Writer
from shortrt.dtypes import TO_MLIR, Array


def constant(w: Writer, op: Any) -> list[Tensor]:
    """Its one part, or its two if it is complex."""
    arrays = _complex_parts(op) if is_complex(op.results[0]) else [_real(op)]
    return [Tensor(w.lift(array), *type_of(op.results[0]), number=_only_value(array)) for array in arrays]


def _only_value(array: Array) -> float | None:
    return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None


def _real(op: Any) -> Array:
    attribute, dtype, shape = op.attributes["value"], type_of(op.results[0])[1], op.results[0].type.shape
    if dtype.type.__module__ == "numpy":
        return np.array(attribute).astype(dtype).reshape(shape)
    values = [attribute.get_splat_value().value] if attribute.is_splat else list(attribute)
    return np.resize(np.array(values).astype(dtype), shape)


def _complex_parts(op: Any) -> list[Array]:
    """Its text is read again as that of real numbers with one more axis. The bindings raise on the attribute itself."""
    dtype, shape = type_of(op.results[0])[1], op.results[0].type.shape
    elements = op.get_asm(use_local_scope=True).partition("dense<")[2].partition(">")[0]
    is_uniform = elements.startswith("(")
    axes = "".join(f"{size}x" for size in ([] if is_uniform else shape))
    text = f"dense<{elements.replace('(', '[').replace(')', ']')}> : tensor<{axes}2x{TO_MLIR[dtype]}>"
    pairs = np.array(ir.Attribute.parse(text, op.context))
    return [np.broadcast_to(pairs[..., at], shape).copy() for at in (0, 1)]

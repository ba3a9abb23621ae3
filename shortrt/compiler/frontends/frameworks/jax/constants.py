"""The values of StableHLO's constants, also of the types that MLIR's bindings do not hand to NumPy."""

import re
from typing import Any

import numpy as np

from shortrt.compiler.frontends.frameworks.jax.operations import is_complex, type_of
from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Writer
from shortrt.dtypes import Array, DType, kind


def constant(w: Writer, op: Any) -> list[Tensor]:
    """Its one part, or its two if it is complex."""
    (result,) = op.results
    (shape, dtype), count = type_of(result), 1 + is_complex(result)
    if count == 1 and dtype.type.__module__ == "numpy":
        arrays = [np.array(op.attributes["value"]).astype(dtype).reshape(result.type.shape)]
    else:  # where one element may stand for all
        elements = _from_text(op, dtype)
        arrays = [np.resize(elements[at::count], result.type.shape) for at in range(count)]
    return [Tensor(w.lift(array), shape, dtype, number=_only_value(array)) for array in arrays]


def _only_value(array: Array) -> float | None:
    if not array.size or not (array == array.flat[0]).all():
        return None
    return int(array.flat[0]) if kind(array.dtype) in "iu" else float(array.flat[0])


def _from_text(op: Any, dtype: DType) -> Array:
    """MLIR prints many elements as one string of bytes. Of a few it prints each as a number, or else as its bits."""
    text = op.get_asm(use_local_scope=True).partition("dense<")[2].partition(">")[0]
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype)

    def element(word: str) -> Array:
        if word.startswith("0x"):
            return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
        return np.array(float(word)).astype(dtype)

    return np.array([element(word) for word in re.findall(r"[^\s,\[\]()]+", text)], dtype)

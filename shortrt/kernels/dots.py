"""The instructions that multiply 8-bit numbers. A word of 32 bits holds several terms, which go into one sum."""

from typing import NamedTuple

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language import Value, vector_type
from shortrt.kernels.machine import Machine
from shortrt.kernels.pointers import ADDRESS, WIDTHS, Pointer

_PAIRS = {4: ("sse2", "sse2.pmadd.wd"), 8: ("avx2", "avx2.pmadd.wd"), 16: ("avx512bw", "avx512.pmaddw.d.512")}
MOST_TERMS = 2**31 // 255**2  # of a sum that cannot overflow


def has_byte_products(machine: Machine) -> bool:
    """x86's other instruction for bytes saturates, so without VNNI the factors are widened to 16 bits."""
    return "vnni" in machine.features


class Dot(NamedTuple):
    """Rows of u8 times weights of i8, or rows of i16 times weights of i8 or i16."""

    rows: str
    weights: str

    @classmethod
    def of(cls, rows: str, weights: Array) -> "Dot":
        return cls(rows, "i8" if weights.dtype == np.int8 else "i16")

    @property
    def terms(self) -> int:
        return 4 // WIDTHS[self.rows]

    def _type(self, element: str, lanes: int) -> str:
        return vector_type(element.replace("u", "i"), lanes * self.terms)

    def load(self, weights: Pointer) -> Value:
        """The terms of one word for each lane."""
        k, element = weights.code, self.rows.replace("u", "i")
        text = f"llvm.load {weights.base} <{{alignment = 1 : i64}}> : {ADDRESS} -> {self._type(self.weights, k.lanes)}"
        loaded = k.op(text, self.weights, k.lanes * self.terms)
        return loaded if element == self.weights else loaded.cast("extsi", element)

    def spread(self, row: Pointer) -> Value:
        """One word of a row, in every lane."""
        k, word = row.code, row.code.lift(row.view("i32").read(), "i32", row.code.lanes)
        text = f"vector.bitcast {word} : {word.type} to {self._type(self.rows, k.lanes)}"
        return k.op(text, self.rows.replace("u", "i"), k.lanes * self.terms)

    def add(self, row: Value, weights: Value, total: Value) -> Value:
        k, (feature, pairs) = total.code, _PAIRS[total.lanes]

        def call(name: str, *given: Value) -> Value:
            types = ", ".join(each.type for each in given)
            text = f'llvm.call_intrinsic "llvm.x86.{name}"({", ".join(map(str, given))}) : ({types}) -> {total.type}'
            return k.op(text, "i32", total.lanes)

        if self.rows == "u8" and {"vnni", "x86"} <= set(k.machine.features):
            return call(f"avx512.vpdpbusd.{32 * total.lanes}", total, row, weights)
        if self.rows == "i16" and feature in k.machine.features:
            # An empty instruction keeps LLVM from regrouping the additions, for which it has too few registers.
            total += call(pairs, row, weights)
            text = f'llvm.inline_asm has_side_effects "", "=v,0" {total} : ({total.type}) -> {total.type}'
            return k.op(text, "i32", total.lanes)
        products = row.cast("extui" if self.rows == "u8" else "extsi", "i32") * weights.cast("extsi", "i32")
        return total + k.fold([products], most=total.lanes)

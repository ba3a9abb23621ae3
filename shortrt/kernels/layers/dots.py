"""The instructions that multiply short numbers. A word of 32 bits holds several terms, which go into one sum."""

from typing import NamedTuple

from shortrt.dtypes import TO_MLIR, Array
from shortrt.kernels.language.pointers import ADDRESS, WIDTHS, Pointer
from shortrt.kernels.language.values import Value, listed, vector_type
from shortrt.kernels.targets.machine import Machine

_PAIRS = {4: ("sse2", "sse2.pmadd.wd"), 8: ("avx2", "avx2.pmadd.wd"), 16: ("avx512bw", "avx512.pmaddw.d.512")}
MOST_TERMS = 2**31 // 255**2  # of a sum that cannot overflow


def has_byte_products(machine: Machine) -> bool:
    """x86's other instruction for bytes saturates, so without VNNI the factors are widened to 16 bits."""
    return "vnni" in machine.features


def intrinsic(name: str, element: str, lanes: int, *given: Value) -> Value:
    """The result of an x86 instruction, by LLVM's name for it."""
    operands = f"({listed(given)}) : ({listed(each.type for each in given)})"
    text = f'llvm.call_intrinsic "llvm.x86.{name}"{operands} -> {vector_type(element, lanes)}'
    return given[0].code.op(text, element, lanes)


class Dot(NamedTuple):
    """Rows of u8 times weights of i8, rows of i16 times weights of i8 or i16, or both of bf16."""

    rows: str
    weights: str

    @classmethod
    def of(cls, rows: str, weights: Array) -> "Dot":
        return cls(rows, TO_MLIR[weights.dtype])

    @property
    def terms(self) -> int:
        return 4 // WIDTHS[self.rows]

    @property
    def sums(self) -> str:
        return "f32" if self.rows == "bf16" else "i32"

    def load(self, weights: Pointer) -> Value:
        """The terms of one word for each lane, as their bits."""
        k, lanes, stored = weights.code, weights.code.lanes * self.terms, _bits(self.weights)
        text = f"llvm.load {weights.base} <{{alignment = 1 : i64}}> : {ADDRESS} -> {vector_type(stored, lanes)}"
        loaded = k.op(text, stored, lanes)
        return loaded if stored == _bits(self.rows) else loaded.cast("extsi", _bits(self.rows))

    def spread(self, row: Pointer) -> Value:
        """One word of a row, in every lane. IREE would move a `vector.bitcast` past the broadcast, wrongly."""
        k, word = row.code, row.code.lift(row.view("i32").read(), "i32", row.code.lanes)
        element, lanes = _bits(self.rows), k.lanes * self.terms
        return k.op(f"llvm.bitcast {word} : {word.type} to {vector_type(element, lanes)}", element, lanes)

    def add(self, row: Value, weights: Value, total: Value) -> Value:
        k, (feature, pairs), features = total.code, _PAIRS[total.lanes], set(total.code.machine.features)

        def call(name: str, *given: Value) -> Value:
            return intrinsic(name, total.element, total.lanes, *given)

        if self.rows == "u8" and {"vnni", "x86"} <= features:
            return call(f"avx512.vpdpbusd.{32 * total.lanes}", total, row, weights)
        if self.rows == "bf16" and {"bf16", "x86"} <= features:
            kind = vector_type("bf16", row.lanes)
            halves = [k.op(f"llvm.bitcast {x} : {x.type} to {kind}", "bf16", x.lanes) for x in (row, weights)]
            return call(f"avx512bf16.dpbf16ps.{32 * total.lanes}", total, *halves)
        if self.rows == "i16" and feature in features:
            # An empty instruction keeps LLVM from regrouping the additions, for which it has too few registers.
            total += call(pairs, row, weights)
            text = f'llvm.inline_asm has_side_effects "", "=v,0" {total} : ({total.type}) -> {total.type}'
            return k.op(text, "i32", total.lanes)
        if self.rows == "bf16":
            row, weights = ((x.cast("extui", "i32") << 16).cast("bitcast", "f32") for x in (row, weights))
        else:
            row, weights = row.cast("extui" if self.rows == "u8" else "extsi", "i32"), weights.cast("extsi", "i32")
        return total + k.fold([row * weights], most=total.lanes)


def _bits(element: str) -> str:
    return f"i{8 * WIDTHS[element]}"

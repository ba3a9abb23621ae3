"""The instructions that multiply short numbers. A word of 32 bits holds several terms, which go into one sum."""

from typing import NamedTuple

from shortrt.dtypes import TO_MLIR, Array
from shortrt.kernels.language.pointers import ADDRESS, WIDTHS, Pointer
from shortrt.kernels.language.values import Value, vector_type
from shortrt.kernels.targets.machine import SPELLED_OUT, Machine

MOST_TERMS = 2**31 // 255**2  # of a sum that cannot overflow


def has_byte_products(machine: Machine) -> bool:
    """Sums of pairs of bytes saturate, so without this the factors are widened to 16 bits."""
    return bool(machine.instructions.dot_bytes)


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
        """One word of a row, in every lane."""
        k = row.code
        return k.lift(row.view("i32").read(), "i32", k.lanes).reinterpret(_bits(self.rows), k.lanes * self.terms)

    def add(self, row: Value, weights: Value, total: Value) -> Value:
        k, has = total.code, total.code.machine.instructions
        name = {"u8": has.dot_bytes, "bf16": has.dot_bf16, "i16": has.short_pairs}[self.rows]
        if name in ("", SPELLED_OUT):
            return total + self._spelled_out(row, weights, total.lanes)
        if self.rows == "i16":
            # An empty instruction keeps LLVM from regrouping the additions, for which it has too few registers.
            total += k.instruction(name, "i32", total.lanes, row, weights)
            text = f'llvm.inline_asm has_side_effects "", "=v,0" {total} : ({total.type}) -> {total.type}'
            return k.op(text, "i32", total.lanes)
        if self.rows == "bf16":
            row, weights = (x.reinterpret("bf16", x.lanes) for x in (row, weights))
        return k.instruction(name, total.element, total.lanes, total, row, weights)

    def _spelled_out(self, row: Value, weights: Value, lanes: int) -> Value:
        if self.rows == "bf16":
            row, weights = ((x.cast("extui", "i32") << 16).cast("bitcast", "f32") for x in (row, weights))
        else:
            row, weights = row.cast("extui" if self.rows == "u8" else "extsi", "i32"), weights.cast("extsi", "i32")
        return row.code.fold([row * weights], most=lanes)


def _bits(element: str) -> str:
    return f"i{8 * WIDTHS[element]}"

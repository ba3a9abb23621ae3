"""The instructions that multiply short numbers. A word of 32 bits holds several terms, which go into one sum."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from shortrt.dtypes import TO_MLIR, Array
from shortrt.kernels.language.pointers import ADDRESS, WIDTHS, Pointer
from shortrt.kernels.language.values import Index, Value, vector_type
from shortrt.kernels.targets.machine import SPELLED_OUT, Machine

MOST_TERMS = 2**31 // 255**2  # of a sum that cannot overflow


def level_type(machine: Machine) -> str:
    """The type in which a product reads a quantised model's activations.

    Before VNNI, x86's sums of pairs of bytes saturate, so there the factors are widened to 16 bits.
    """
    has = machine.instructions
    return "u8" if has.dot_bytes else "i8" if has.dot_signed or has.wide_products else "i16"


class Dot(NamedTuple):
    """Rows of u8 or i8 times weights of i8, rows of i16 times weights of i8 or i16, or both of bf16."""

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

    def has_squares(self, machine: Machine) -> bool:
        """Whether `Squares` can multiply these."""
        return self.rows == "i8" and bool(machine.instructions.square_signed)

    def spare_registers(self, machine: Machine) -> int:
        """Those that a step needs beside its sums, one word of a row and one of each vector of weights."""
        if self.rows == "i8":
            return 4 if self.has_squares(machine) else 0 if machine.instructions.dot_signed else 2
        return int(self.rows == "i16")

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
        name = {"u8": has.dot_bytes, "i8": has.dot_signed, "bf16": has.dot_bf16, "i16": has.short_pairs}[self.rows]
        if not name and self.rows == "i8" and has.wide_products:
            return total + sums_of_four([(row, weights)])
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


def sums_of_four(pairs: Sequence[tuple[Value, Value]]) -> Value:
    """Dot products of i8 from `wide_products`. A lane's products from all the pairs must add up within 16 bits."""
    k, halves = pairs[0][0].code, []
    has, half = k.machine.instructions, 2 * k.lanes
    for lanes in (range(half), range(half, 2 * half)):
        first, *others = (
            k.instruction(has.wide_products, "i16", half, *(k.shuffle(x, x, lanes) for x in pair)) for pair in pairs
        )
        halves.append(k.instruction(has.wide_pairs, "i32", k.lanes, sum(others, first)))
    return k.fold(halves, most=k.lanes)


class Squares:
    """Sums as `square_signed` has them: each vector has two columns of one row, and then those of the next row."""

    @staticmethod
    def exchange(first: Value, second: Value) -> tuple[Value, Value]:
        """From a vector of each of two rows to the squares of their left and right columns, or back."""
        k = first.code
        return k.shuffle(first, second, (0, 1, 4, 5)), k.shuffle(first, second, (2, 3, 6, 7))

    @staticmethod
    def columns(first: Value, second: Value) -> tuple[Value, Value]:
        """From two successive words of a vector of weights to eight terms of its left and right columns."""
        k, words = first.code, [x.reinterpret("i32", 4) for x in (first, second)]
        left, right = (k.shuffle(words[0], words[1], order) for order in ((0, 4, 1, 5), (2, 6, 3, 7)))
        return left.reinterpret("i8", 16), right.reinterpret("i8", 16)

    @staticmethod
    def rows(first: Pointer, second: Pointer) -> Value:
        """Eight terms of each."""
        return first.code.shuffle(first.view("i8").get(8), second.view("i8").get(8), range(16))

    @staticmethod
    def add(rows: Value, columns: Value, square: Value) -> Value:
        k = square.code
        return k.instruction(k.machine.instructions.square_signed, "i32", 4, square, rows, columns)

    @classmethod
    def accumulate(cls, dot: Dot, sums: list[Value], rows: Sequence[Pointer], panel: Pointer, depth: Index) -> None:
        """The inner loop of a product, for an even number of words. An odd last row takes dot products."""
        k, vectors = panel.code, len(sums) // len(rows)
        tops = range(0, len(rows) - 1, 2)

        def exchange_all() -> None:
            for at in (top * vectors + v for top in tops for v in range(vectors)):
                sums[at], sums[at + vectors] = cls.exchange(sums[at], sums[at + vectors])

        exchange_all()
        for i in k.range(0, depth, 2, carry=sums):
            words = [[dot.load(panel + ((i + j) * vectors + v) * 16) for j in (0, 1)] for v in range(vectors)]
            for j, v in itertools.product((0, 1), range(vectors)) if len(rows) % 2 else ():
                sums[v - vectors] = dot.add(dot.spread(rows[-1] + (i + j) * 4), words[v][j], sums[v - vectors])
            columns = [cls.columns(*pair) for pair in words]
            for top in tops:
                both = cls.rows(rows[top] + i * 4, rows[top + 1] + i * 4)
                for v, side in itertools.product(range(vectors), (0, 1)):
                    at = (top + side) * vectors + v
                    sums[at] = cls.add(both, columns[v][side], sums[at])
        exchange_all()


def _bits(element: str) -> str:
    return f"i{8 * WIDTHS[element]}"

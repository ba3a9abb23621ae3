"""Scalar and vector code as MLIR text, written with Python's operators and `for` loops."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

POINTER = "!llvm.ptr"
_FLOAT_OPS = {"+": "addf", "-": "subf", "*": "mulf", "/": "divf"}
_INDEX_OPS = {"+": "addi", "-": "subi", "*": "muli", "//": "divui", "%": "remui", "&": "andi"}


@dataclass(frozen=True, eq=False)
class Value:
    """An index, a condition, a vector of floats or a pointer to floats. Pointers count in floats, as in C."""

    code: "Code"
    name: str
    type: str

    def __str__(self) -> str:
        return self.name

    def _apply(self, symbol: str, left: "Value | float", right: "Value | float") -> "Value":
        code = self.code
        if self.type == POINTER:
            offset = code.op(f"arith.index_cast {code.lift(right, 'index')} : index to i64", "i64")
            return code.op(f"llvm.getelementptr {left}[{offset}] : ({POINTER}, i64) -> {POINTER}, f32", POINTER)
        name = (_FLOAT_OPS if self.type == code.vector else _INDEX_OPS)[symbol]
        operands = f"{code.lift(left, self.type)}, {code.lift(right, self.type)}"
        return code.op(f"arith.{name} {operands} : {self.type}", self.type)

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("+", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("-", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self._apply("-", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("*", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._apply("/", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self._apply("/", other, self)

    def __floordiv__(self, other: "Index") -> "Value":
        return self._apply("//", self, other)

    def __rfloordiv__(self, other: int) -> "Value":
        return self._apply("//", other, self)

    def __mod__(self, other: "Index") -> "Value":
        return self._apply("%", self, other)

    def __and__(self, other: "Value") -> "Value":
        return self._apply("&", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Index: TypeAlias = Value | int


def ceil_div(size: Index, step: Index) -> Index:
    return (size + (step - 1)) // step


def product(sizes: Sequence[Index]) -> Index:
    total: Index = 1
    for size in sizes:
        total = total * size
    return total


def unravel(index: Value, sizes: Sequence[Index]) -> list[Value]:
    """The coordinates of a row-major linear index."""
    coordinates = []
    for size in reversed(sizes[1:]):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)] if sizes else []


class Code:
    """The body of a function that works on vectors of `lanes` floats."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.vector = f"vector<{lanes}xf32>"
        self.mask = f"vector<{lanes}xi1>"
        self.lines: list[str] = []
        self._count = 0

    def fresh(self, type: str) -> Value:
        self._count += 1
        return Value(self, f"%v{self._count}", type)

    def op(self, text: str, type: str) -> Value:
        result = self.fresh(type)
        self.lines.append(f"{result} = {text}")
        return result

    def lift(self, value: Value | float, type: str | None = None) -> Value:
        """A Python number as a constant of `type`, by default a vector."""
        if isinstance(value, Value):
            return value
        if type == "index":
            return self.op(f"arith.constant {value} : index", type)
        # In hexadecimal, because MLIR has no other spelling of infinity.
        return self.op(f"arith.constant dense<0x{struct.pack('>f', value).hex()}> : {self.vector}", self.vector)

    def number(self, index: Index) -> Value:
        """An index as a float in every lane."""
        whole = self.op(f"arith.index_cast {self.lift(index, 'index')} : index to i64", "i64")
        real = self.op(f"arith.sitofp {whole} : i64 to f32", "f32")
        return self.op(f"vector.broadcast {real} : f32 to {self.vector}", self.vector)

    def range(self, start: Index, stop: Index, step: int = 1, carry: list[Value] | None = None) -> Iterator[Value]:
        """A loop at run time, whose body Python runs once. The body may assign to the items of `carry`."""
        carry = [] if carry is None else carry
        first, last, stride = (self.lift(bound, "index") for bound in (start, stop, step))
        index, results = self.fresh("index"), [self.fresh(value.type) for value in carry]
        header = f"scf.for {index} = {first} to {last} step {stride}"
        types = ", ".join(value.type for value in carry)
        if carry:
            initial, carry[:] = list(carry), [self.fresh(value.type) for value in carry]
            bindings = ", ".join(f"{inner} = {outer}" for inner, outer in zip(carry, initial, strict=True))
            header = f"{', '.join(map(str, results))} = {header} iter_args({bindings}) -> ({types})"
        self.lines.append(header + " {")
        yield index
        self.lines.append(f"scf.yield {', '.join(map(str, carry))} : {types} }}" if carry else "}")
        carry[:] = results

    def test(self, predicate: str, left: Index, right: Index) -> Value:
        """Compare two indices. With "ult", a negative index counts as too large."""
        return self.op(f"arith.cmpi {predicate}, {self.lift(left, 'index')}, {self.lift(right, 'index')} : index", "i1")

    def compare(self, predicate: str, left: Value, right: Value | float) -> Value:
        """Compare two vectors, lane by lane."""
        return self.op(f"arith.cmpf {predicate}, {left}, {self.lift(right)} : {self.vector}", self.mask)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        return self.op(f"arith.select {condition}, {then}, {otherwise} : {condition.type}, {then.type}", then.type)

    def smaller(self, left: Index, right: Index) -> Value:
        return self.op(f"arith.minsi {self.lift(left, 'index')}, {self.lift(right, 'index')} : index", "index")

    def larger(self, left: Index, right: Index) -> Value:
        return self.op(f"arith.maxsi {self.lift(left, 'index')}, {self.lift(right, 'index')} : index", "index")

    def at_least(self, x: Value, bound: Value | float) -> Value:
        """The larger in each lane, in one instruction. A NaN in `x` stays."""
        return self.select(self.compare("olt", x, bound), self.lift(bound), x)

    def at_most(self, x: Value, bound: Value | float) -> Value:
        return self.select(self.compare("ogt", x, bound), self.lift(bound), x)

    def math(self, name: str, *operands: Value | float) -> Value:
        """An MLIR operation whose operands and result are all vectors."""
        return self.op(f"{name} {', '.join(str(self.lift(x)) for x in operands)} : {self.vector}", self.vector)

    def fma(self, a: Value | float, b: Value | float, c: Value | float) -> Value:
        return self.math("vector.fma", a, b, c)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """Horner's rule; the constant term comes first."""
        total = self.lift(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total

    def _shuffle(self, a: Value, b: Value, order: list[int]) -> Value:
        return self.op(f"vector.shuffle {a}, {b} {order} : {self.vector}, {self.vector}", self.vector)

    def sum_of_lanes(self, x: Value) -> Value:
        """The sum of a vector, in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            x = x + self._shuffle(x, x, [lane ^ (1 << bit) for lane in range(self.lanes)])
        return x

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square of vectors: interleaving its two halves log2(lanes) times does that."""
        half = self.lanes // 2
        orders = [[lane for i in range(start, start + half) for lane in (i, i + self.lanes)] for start in (0, half)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self._shuffle(a, b, order) for a, b in pairs for order in orders]
        return list(rows)

    def first_lanes(self, count: Index) -> Value:
        """A mask that is true in the first `count` lanes."""
        return self.op(f"vector.create_mask {self.lift(count, 'index')} : {self.mask}", self.mask)

    def load(self, pointer: Value, count: Index | None = None) -> Value:
        """A vector from memory. With `count`, no more than that many floats are read, and the rest are zero."""
        if count is None:
            return self.op(f"llvm.load {pointer} <{{alignment = 4 : i64}}> : {POINTER} -> {self.vector}", self.vector)
        operands = f"{pointer}, {self.first_lanes(count)}, {self.lift(0)}"
        types = f"({POINTER}, {self.mask}, {self.vector}) -> {self.vector}"
        return self.op(f'"llvm.intr.masked.load"({operands}) <{{alignment = 4 : i64}}> : {types}', self.vector)

    def store(self, pointer: Value, x: Value, count: Index | None = None) -> None:
        if count is None:
            self.lines.append(f"llvm.store {x}, {pointer} <{{alignment = 4 : i64}}> : {self.vector}, {POINTER}")
        else:
            operands, types = f"{x}, {pointer}, {self.first_lanes(count)}", f"{self.vector}, {POINTER}, {self.mask}"
            self.lines.append(f'"llvm.intr.masked.store"({operands}) <{{alignment = 4 : i64}}> : ({types}) -> ()')

    def _scalar(self, pointer: Value) -> Value:
        return self.op(f"llvm.load {pointer} : {POINTER} -> f32", "f32")

    def broadcast(self, pointer: Value) -> Value:
        """One float from memory in every lane."""
        return self.op(f"vector.broadcast {self._scalar(pointer)} : f32 to {self.vector}", self.vector)

    def gather(self, pointer: Value, offsets: Sequence[Value]) -> Value:
        """The floats at one offset for each lane."""
        indices, wide, pointers = (f"vector<{self.lanes}x{type}>" for type in ("index", "i64", POINTER))
        lanes = self.op(f"vector.from_elements {', '.join(map(str, offsets))} : {indices}", indices)
        lanes = self.op(f"arith.index_cast {lanes} : {indices} to {wide}", wide)
        lanes = self.op(f"llvm.getelementptr {pointer}[{lanes}] : ({POINTER}, {wide}) -> {pointers}, f32", pointers)
        operands, types = f"{lanes}, {self.first_lanes(self.lanes)}", f"({pointers}, {self.mask}) -> {self.vector}"
        return self.op(f'"llvm.intr.masked.gather"({operands}) <{{alignment = 4 : i64}}> : {types}', self.vector)

    def prefetch(self, pointer: Value) -> None:
        """Ask for a line in the second-level cache. Any address will do: a prefetch never faults."""
        options = "rw = 0 : i32, hint = 2 : i32, cache = 1 : i32"
        self.lines.append(f'"llvm.intr.prefetch"({pointer}) <{{{options}}}> : ({POINTER}) -> ()')

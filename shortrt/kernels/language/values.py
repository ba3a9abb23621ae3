"""The kernel language: typed scalars and vectors as MLIR text, written with Python's operators and `for` loops."""

import functools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shortrt.kernels.targets.machine import Machine

Index: TypeAlias = "Value | int"
Operand: TypeAlias = "Value | float"
FLOATS = ("f32", "f64")


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"vector<{lanes}x{element}>"


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        name = on_floats if self.is_float else on_integers
        return self.code.apply(f"arith.{name}", *((other, self) if swapped else (self, other)))

    return apply


@dataclass(eq=False, slots=True)
class Value:
    """A number, or a vector of `lanes` numbers. Python numbers and single lanes are broadcast as needed.

    An index is never negative where it is divided, and `>>` shifts zeros in.
    """

    code: "Code"
    name: str
    element: str  # f32, f64, index, or an integer without a sign from i1 to i64
    lanes: int = 1
    # An operation and its operands, or "constant" and a number. From these the host computes what it has to know too.
    formula: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    __add__ = __radd__ = _operator("addi", "addf")
    __mul__ = __rmul__ = _operator("muli", "mulf")
    __sub__, __rsub__ = _operator("subi", "subf"), _operator("subi", "subf", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "divf"), _operator("", "divf", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("divui"), _operator("divui", swapped=True)
    __mod__, __and__, __or__ = _operator("remui"), _operator("andi"), _operator("ori")
    __xor__ = _operator("xori")
    __lshift__, __rshift__ = _operator("shli"), _operator("shrui")

    def __neg__(self) -> "Value":
        return self.code.apply("arith.negf", self) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.code.apply("math.absf" if self.is_float else "math.absi", self)

    def __invert__(self) -> "Value":
        return self ^ (1 if self.element == "i1" else -1)

    def __getitem__(self, lane: int) -> "Value":
        text = f"vector.extract {self}[{lane}] : {self.element} from {self.type}"
        return self if self.lanes == 1 else self.code.op(text, self.element)

    def cast(self, operation: str, element: str) -> "Value":
        """With one of the `arith` dialect's casts, such as sitofp, index_cast or bitcast."""
        text = f"arith.{operation} {self} : {self.type} to {vector_type(element, self.lanes)}"
        return self.code.op(text, element, self.lanes)

    def reinterpret(self, element: str, lanes: int) -> "Value":
        """The same bits as other lanes, on a CPU. IREE would move a `vector.bitcast` past a broadcast, wrongly."""
        return self.code.op(f"llvm.bitcast {self} : {self.type} to {vector_type(element, lanes)}", element, lanes)


def ceil_div(size: Index, step: Index) -> Index:
    return (size + (step - 1)) // step


def product(sizes: Sequence[Index]) -> Index:
    total: Index = 1
    for size in sizes:
        total = total * size
    return total


def static(size: "Index | None") -> int:
    assert isinstance(size, int), "this size must be known at compile time"
    return size


def unravel(index: Value, sizes: Sequence[Index]) -> list[Value]:
    """The coordinates of a row-major linear index."""
    coordinates = []
    for size in reversed(sizes[1:]):
        size = size or 1  # This code never runs then, but IREE's compiler would still divide.
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)] if sizes else []


class Code:
    """The body of a function. Unless told otherwise, a float is a vector of the machine's `lanes`."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.lanes = machine, machine.lanes
        self.lines: list[str] = []
        self._count = 0

    def fresh(self, element: str, lanes: int = 1, formula: tuple[Any, ...] = ()) -> Value:
        self._count += 1
        return Value(self, f"%v{self._count}", element, lanes, formula)

    def op(self, text: str, element: str, lanes: int = 1, formula: tuple[Any, ...] = ()) -> Value:
        result = self.fresh(element, lanes, formula)
        self.lines.append(f"{result} = {text}")
        return result

    def lift(self, x: Operand, element: str = "f32", lanes: int = 0) -> Value:
        """A Python number as a constant, or a single lane in all `lanes`."""
        lanes = lanes or (self.lanes if element == "f32" else 1)
        if not isinstance(x, Value):
            # In hexadecimal, because MLIR has no other spelling of infinity.
            literal = f"0x{struct.pack('>f' if element == 'f32' else '>d', x).hex()}" if element in FLOATS else int(x)
            literal = literal if lanes == 1 else f"dense<{literal}>"
            return self.op(f"arith.constant {literal} : {vector_type(element, lanes)}", element, lanes, ("constant", x))
        if x.lanes >= lanes:
            return x
        return self.op(f"vector.broadcast {x} : {x.type} to {vector_type(x.element, lanes)}", x.element, lanes)

    def unify(self, *operands: Operand) -> list[Value]:
        """Operands in the type of the widest. Python's numbers alone are indices if whole, and else vectors."""
        values = [x for x in operands if isinstance(x, Value)]
        if not values:
            return [self.lift(x, "index" if all(type(x) is int for x in operands) else "f32") for x in operands]
        widest = max(values, key=lambda x: x.lanes)
        return [self.lift(x, widest.element, widest.lanes) for x in operands]

    def apply(self, operation: str, *operands: Operand) -> Value:
        """An MLIR operation whose operands and result have one type, such as math.floor."""
        first, *others = self.unify(*operands)
        text = f"{operation} {listed([first, *others])} : {first.type}"
        return self.op(text, first.element, first.lanes, (operation.removeprefix("arith."), first, *others))

    def instruction(self, name: str, element: str, lanes: int, *operands: Value) -> Value:
        """The result of one of the machine's `instructions`."""
        given = f"({listed(operands)}) : ({listed(x.type for x in operands)})"
        return self.op(f'llvm.call_intrinsic "{name}"{given} -> {vector_type(element, lanes)}', element, lanes)

    def vector(self, lanes: Sequence[Value]) -> Value:
        text = f"vector.from_elements {listed(lanes)} : {vector_type(lanes[0].element, len(lanes))}"
        return lanes[0] if len(lanes) == 1 else self.op(text, lanes[0].element, len(lanes))

    def integer(self, index: Index) -> Value:
        return self.lift(index, "index").cast("index_cast", "i32")

    def number(self, index: Index) -> Value:
        """An index as a float."""
        whole = self.integer(index) if self.machine.gpu else self.lift(index, "index").cast("index_cast", "i64")
        return whole.cast("sitofp", "f32")

    def range(self, start: Index, stop: Index, step: Index = 1, carry: list[Value] | None = None) -> Iterator[Value]:
        """A loop at run time, whose body Python runs once. The body may assign to the items of `carry`."""
        carry = [] if carry is None else carry
        first, last, stride = (self.lift(bound, "index") for bound in (start, stop, step))
        index = self.fresh("index")
        inside, results = ([self.fresh(x.element, x.lanes) for x in carry] for _ in range(2))
        header, types = f"scf.for {index} = {first} to {last} step {stride}", listed(x.type for x in carry)
        if carry:
            bindings = listed(f"{inner} = {outer}" for inner, outer in zip(inside, carry, strict=True))
            header = f"{listed(results)} = {header} iter_args({bindings}) -> ({types})"
        self.lines.append(header + " {")
        carry[:] = inside
        yield index
        self.lines.append(f"scf.yield {listed(carry)} : {types} }}" if carry else "}")
        carry[:] = results

    def repeat(self, carry: list[Value]) -> Iterator[None]:
        """A loop that runs once, and again for as long as its body leaves a true condition in `carry[0]`."""
        inside, handed, results = ([self.fresh(x.element, x.lanes) for x in carry] for _ in range(3))
        bindings, types = listed(map("{} = {}".format, inside, carry)), listed(x.type for x in carry)
        self.lines.append(f"{listed(results)} = scf.while ({bindings}) : ({types}) -> ({types}) {{")
        carry[:] = inside
        yield None
        self.lines.append(f"""scf.condition({carry[0]}) {listed(carry)} : {types} }} do {{
            ^bb0({listed(f"{x}: {x.type}" for x in handed)}): scf.yield {listed(handed)} : {types} }}""")
        carry[:] = results

    def when(self, condition: Value, carry: list[Value] | None = None) -> Iterator[Value]:
        """A loop of one round if a condition holds, and else of none."""
        return self.range(0, self.select(condition, 1, 0), carry=carry)

    def only_if(self, condition: Value, carry: list[Value] | None = None) -> Iterator[None]:
        """The same as a branch. Where the condition fails, the items of `carry` stay as they are."""
        before = list(carry or ())
        results, types = [self.fresh(x.element, x.lanes) for x in before], listed(x.type for x in before)
        self.lines.append(
            f"{listed(results)} = scf.if {condition} -> ({types}) {{" if carry else f"scf.if {condition} {{"
        )
        yield None
        if carry:
            self.lines.append(f"scf.yield {listed(carry)} : {types} }} else {{ scf.yield {listed(before)} : {types}")
            carry[:] = results
        self.lines.append("}")

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """What one of two functions computes. Only the code of the one that the condition picks is run."""
        header = len(self.lines)
        self.lines.append("")
        for arm, ending in ((then, "} else {"), (otherwise, "}")):
            values = arm()
            types = listed(x.type for x in values)
            self.lines.append(f"scf.yield {listed(values)} : {types} {ending}" if values else ending)
        results = [self.fresh(x.element, x.lanes) for x in values]
        self.lines[header] = (
            f"{listed(results)} = scf.if {condition} -> ({types}) {{" if values else f"scf.if {condition} {{"
        )
        return results

    def any(self, mask: Value) -> Value:
        """Whether a condition holds in some lane."""
        if mask.lanes == 1 or self.machine.gpu:
            return functools.reduce(operator.or_, (mask[lane] for lane in range(mask.lanes)))
        return self.op(f'"llvm.intr.vector.reduce.or"({mask}) : ({mask.type}) -> i1', "i1")

    def up_to(self, count: Index, most: int) -> Iterator[Index]:
        """A loop over no more than `most`. On a GPU it is unrolled, so that its body can pick from a list of values."""
        if not self.machine.gpu:
            return self.range(0, self.at_most(count, most))
        return (i for i in range(most) for _ in self.when(self.compare("slt", i, count)))

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        """With a predicate of arith.cmpf or arith.cmpi. With "ult", a negative integer counts as too large."""
        a, b = self.unify(left, right)
        text = f"arith.cmp{'f' if a.is_float else 'i'} {predicate}, {a}, {b} : {a.type}"
        return self.op(text, "i1", a.lanes, (predicate, a, b))

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        a, b = (self.lift(x, x.element, max(x.lanes, condition.lanes)) for x in self.unify(then, otherwise))
        condition = self.lift(condition, "i1", a.lanes) if self.machine.gpu else condition
        text = f"arith.select {condition}, {a}, {b} : {condition.type}, {a.type}"
        return self.op(text, a.element, a.lanes, ("select", condition, a, b))

    def at_least(self, x: Operand, bound: Operand) -> Value:
        """The larger in each lane, in one instruction. A NaN in `x` stays."""
        a, b = self.unify(x, bound)
        return self.select(self.compare("olt", a, b), b, a) if a.is_float else self.apply("arith.maxsi", a, b)

    def at_most(self, x: Operand, bound: Operand) -> Value:
        a, b = self.unify(x, bound)
        return self.select(self.compare("ogt", a, b), b, a) if a.is_float else self.apply("arith.minsi", a, b)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        x, y, z = self.unify(a, b, c)
        if self.machine.gpu:
            return x * y + z if x.lanes == 1 else self.apply("math.fma", x, y, z)
        if x.lanes == 1:  # fused wherever a vector's is, so that an element's value does not depend on its place
            return self.op(f"llvm.intr.fmuladd({x}, {y}, {z}) : ({listed([x.type] * 3)}) -> {x.type}", x.element)
        return self.apply("vector.fma", x, y, z)

    def root(self, x: Value) -> Value:
        name = self.machine.instructions.square_root
        return self.instruction(name, x.element, x.lanes, x) if name else self.apply("math.sqrt", x)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """Horner's rule; the constant term comes first."""
        total = self.lift(coefficients[-1], x.element, x.lanes)
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total

    def iota(self, lanes: int = 0, element: str = "i32") -> Value:
        """Each lane's number."""
        lanes = lanes or self.lanes
        return self.op(f"arith.constant dense<{[*range(lanes)]}> : vector<{lanes}x{element}>", element, lanes)

    def first_lanes(self, count: Index, lanes: int = 0) -> Value:
        """A mask that is true in the first `count` lanes."""
        lanes = lanes or self.lanes
        return self.compare("slt", self.iota(lanes), self.integer(self.at_most(count, lanes)))

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        """These lanes of two vectors laid end to end. A single lane must come from the first."""
        text = f"vector.shuffle {a}, {b} {list(order)} : {a.type}, {b.type}"
        return a[order[0]] if len(order) == 1 else self.op(text, a.element, len(order))

    def fold(self, vectors: Sequence[Value], combine: Any = Value.__add__, most: int = 0) -> Value:
        """Reduce each of a power of two of vectors to one lane of the result: together they need fewer shuffles.

        With `most`, it stops as soon as one vector has no more lanes than that.
        """

        def halve(a: Value, b: Value, lanes: int) -> Value:
            result: Value = combine(*(self.shuffle(a, b, range(start, 2 * lanes, 2)) for start in (0, 1)))
            return result

        most = most or len(vectors)
        while len(vectors) > 1:
            vectors = [halve(a, b, a.lanes) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        (result,) = vectors
        while result.lanes > most:
            result = halve(result, result, result.lanes // 2)
        return result

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square of vectors: interleaving its two halves log2(lanes) times does that."""
        half = len(rows) // 2
        orders = [[lane for i in range(start, start + half) for lane in (i, i + len(rows))] for start in (0, half)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self.shuffle(a, b, order) for a, b in pairs for order in orders]
        return list(rows)

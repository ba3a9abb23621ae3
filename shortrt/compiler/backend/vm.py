"""A function of IREE's virtual machine, as text. Its integers have 64 bits, and what is known is computed at once."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from shortrt.compiler.graph.core import wrapped

Number: TypeAlias = int | str  # or the name of a value
BUFFER, VIEW, FENCE = (f"!vm.ref<!hal.{name}>" for name in ("buffer", "buffer_view", "fence"))
_INVALID_ARGUMENT = 3  # IREE's code for a failure


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# By their names in the kernel language: the VM's instruction, and the same in Python.
_OPERATIONS: dict[str, tuple[str, Callable[[int, int], int]]] = {
    "addi": ("add.i64", operator.add),
    "subi": ("sub.i64", operator.sub),
    "muli": ("mul.i64", operator.mul),
    "divsi": ("div.i64.s", _quotient),
    "remsi": ("rem.i64.s", lambda a, b: a - _quotient(a, b) * b),
    "minsi": ("min.i64.s", min),
    "maxsi": ("max.i64.s", max),
    "andi": ("and.i64", operator.and_),
    "ori": ("or.i64", operator.or_),
    "eq": ("cmp.eq.i64", operator.eq),
    "ne": ("cmp.ne.i64", operator.ne),
    "slt": ("cmp.lt.i64.s", operator.lt),
    "sle": ("cmp.lte.i64.s", operator.le),
    "sgt": ("cmp.gt.i64.s", operator.gt),
    "sge": ("cmp.gte.i64.s", operator.ge),
}
_NEUTRAL = {"addi": 0, "subi": 0, "muli": 1, "divsi": 1}  # as the second operand


def quoted(text: str) -> str:
    """As a string in MLIR."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data) + '"'


class Function:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._count = 0
        self._known: dict[str, str] = {}  # by their text, the pure operations that are sure to have run

    def name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def label(self) -> str:
        return self.name().replace("%v", "^b")

    def op(self, text: str) -> str:
        self.lines.append(f"{(name := self.name())} = vm.{text}")
        return name

    def pure(self, text: str) -> str:
        if text not in self._known:
            self._known[text] = self.op(text)
        return self._known[text]

    @contextmanager
    def block(self) -> Iterator[None]:
        """For code that may not run."""
        known = dict(self._known)
        yield
        self._known = known

    @contextmanager
    def only_if(self, condition: Number) -> Iterator[None]:
        if isinstance(condition, int) and condition:
            yield
            return
        self.branch(condition, then := self.label(), after := self.label())
        with self.block():
            self.start(then)
            yield
            self.jump(after, (), ())
        self.start(after)

    def i64(self, x: Number) -> str:
        return self.pure(f"const.i64 {wrapped(x)}") if isinstance(x, int) else x

    def i32(self, x: Number, shift: int = 0) -> str:
        """32 bits of a number, from the bit `shift` on."""
        if isinstance(x, int):
            return self.pure(f"const.i32 {((x >> shift) + 2**31) % 2**32 - 2**31}")
        x = self.pure(f"shr.i64.u {x}, {self.i32(shift)} : i64") if shift else x
        return self.pure(f"trunc.i64.i32 {x} : i64 -> i32")

    def apply(self, operation: str, a: Number, b: Number) -> Number:
        """A comparison gives 0 or 1. To divide by 0 is to divide by 1."""
        if operation in ("divui", "remui"):
            operation = operation.replace("ui", "si")
        if operation in ("divsi", "remsi"):
            b = self.select(b, b, 1)
        instruction, compute = _OPERATIONS[operation]
        if isinstance(a, int) and isinstance(b, int):
            return wrapped(int(compute(a, b)))
        if isinstance(a, int) and operation in ("addi", "muli"):
            a, b = b, a
        if b == _NEUTRAL.get(operation) or (a == b and operation in ("minsi", "maxsi")):
            return a
        if a == b and instruction.startswith("cmp"):
            return int(compute(0, 0))
        result = self.pure(f"{instruction} {self.i64(a)}, {self.i64(b)} : i64")
        return self.pure(f"ext.i32.i64.u {result} : i32 -> i64") if instruction.startswith("cmp") else result

    def is_true(self, x: Number) -> str:
        return self.pure(f"cmp.nz.i64 {self.i64(x)} : i64")

    def select(self, condition: Number, then: Number, otherwise: Number) -> Number:
        if isinstance(condition, int) or then == otherwise:
            return then if condition else otherwise
        return self.pure(f"select.i64 {self.is_true(condition)}, {self.i64(then)}, {self.i64(otherwise)} : i64")

    def aligned(self, x: Number, step: int) -> Number:
        """The next multiple of a power of two."""
        return self.apply("andi", self.apply("addi", x, step - 1), -step)

    def require(self, condition: Number, message: str) -> None:
        if (isinstance(condition, int) and condition) or f"require {condition}" in self._known:
            return
        self._known[f"require {condition}"] = ""
        status = self.i32(self.select(condition, 0, _INVALID_ARGUMENT))
        self.lines.append(f"vm.cond_fail {status}, {quoted(f'with these arguments, {message}')}")

    def call(self, callee: str, *given: tuple[Number, str] | Number, gives: str = "") -> str:
        """An argument is a number, or else a value and its type."""
        pairs = [each if isinstance(each, tuple) else (self.i64(each), "i64") for each in given]
        names, types = (", ".join(str(pair[at]) for pair in pairs) for at in (0, 1))
        text = f"call @{callee}({names}) : ({types}) -> ({gives})"
        if gives:
            return self.op(text)
        self.lines.append(f"vm.{text}")
        return ""

    def start(self, label: str, types: Sequence[str] = ()) -> list[str]:
        """Begin a block, and give its arguments."""
        names = [self.name() for _ in types]
        self.lines.append(f"{label}({', '.join(map('{}: {}'.format, names, types))}):" if types else f"{label}:")
        return names

    def jump(self, label: str, values: Sequence[Number], types: Sequence[str]) -> None:
        passed = f"({', '.join(map(self.i64, values))} : {', '.join(types)})" if values else ""
        self.lines.append(f"vm.br {label}{passed}")

    def branch(self, condition: Number, then: str, otherwise: str) -> None:
        self.lines.append(f"vm.cond_br {self.is_true(condition)}, {then}, {otherwise}")

"""Writing the C function of one instruction."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from standins.ptx.syntax import SINK, TYPES, Instruction, Operand, Refusal, Register, Type, Variable

_ROUNDINGS = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}


class Constant(NamedTuple):
    """It lies in a slot as a register does, so that one function serves for both."""

    value: int | Variable  # a variable stands for its address
    bits: int


Held = Register | Constant


class Step:
    """An instruction on its way to C. Every modifier must be taken by whoever gives it its meaning."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction, self.operands = instruction, instruction.operands
        self.name, *words = instruction.opcode.split(".")
        self.types = [TYPES[word] for word in words if word in TYPES]
        self.modifiers = [word for word in words if word not in TYPES]
        self.kind = "PLAIN"
        self.members: Held | None = None
        self.offset = 0
        self.base: Variable | None = None  # whose address is added to the offset
        self.target: str | None = None
        self.held: list[Held] = []
        self.written: list[int] = []  # places in `held`
        self.lines: list[str] = []

    def unknown(self) -> Refusal:
        return Refusal(f"line {self.instruction.line}: the instruction {self.instruction.opcode} is unknown")

    def take(self, *choices: str) -> str | None:
        """The first modifier that is one of these."""
        for word in self.modifiers:
            if word in choices:
                self.modifiers.remove(word)
                return word
        return None

    def need(self, *choices: str) -> str:
        if (word := self.take(*choices)) is None:
            raise self.unknown()
        return word

    def emit(self, *lines: str) -> None:
        self.lines += lines

    @contextmanager
    def block(self, head: str = "ALL_LANES_AT_ONCE") -> Iterator[None]:
        self.emit(f"{head} {{")
        yield
        self.emit("}")

    def round_by(self, mode: str | None) -> None:
        """Have all that was emitted so far round in this mode."""
        if mode in _ROUNDINGS:
            self.lines = [f"fesetround({_ROUNDINGS[mode]});", *self.lines, "fesetround(FE_TONEAREST);"]

    def hold(self, operand: Operand, type: Type) -> Held:
        if isinstance(operand, Register):
            return operand
        if isinstance(operand, Variable):
            return Constant(operand, type.bits)
        if not isinstance(operand, str):
            raise self.unknown()
        try:
            return Constant(_bits_of(operand, type), type.bits)
        except ValueError:
            raise Refusal(f"line {self.instruction.line}: the operand {operand} is unknown") from None

    def _lane_of(self, held: Held) -> str:
        self.held.append(held)
        return f"r{len(self.held) - 1}[lane]"

    def bits(self, operand: Operand, type: Type) -> str:
        """An expression for the bits of an operand. A register may be wider than the type."""
        held = self.hold(operand, type)
        if type.kind == "p":
            return f"({'~' * (isinstance(held, Register) and held.is_negated)}{self._lane_of(held)} & 1)"
        return f"({type._replace(kind='u').c}){self._lane_of(held)}"

    def read(self, name: str, operand: Operand, type: Type) -> None:
        self.emit(f"{type.c} {name} = {decoded(self.bits(operand, type), type)};")

    def write_bits(self, operand: Operand, bits: str) -> None:
        if operand == SINK:
            return
        if not isinstance(operand, Register):
            raise self.unknown()
        self.written.append(len(self.held))
        lane = self._lane_of(operand)
        self.emit(f"{{ {storage(operand)} result = {bits}; {lane} = warp->active[lane] ? result : {lane}; }}")

    def write(self, operand: Operand, type: Type, value: str) -> None:
        self.write_bits(operand, encoded(value, type))

    def compute(self, result: Type, formula: str, *sources: Type) -> None:
        """The whole of an instruction whose result is a formula of its other operands, which are a, b, c and d."""
        if len(sources) != len(self.operands) - 1:
            raise self.unknown()
        with self.block():
            for name, operand, type in zip("abcd", self.operands[1:], sources, strict=False):
                self.read(name, operand, type)
            self.write(self.operands[0], result, formula)

    def body(self) -> str:
        slots = [
            f"{storage(x)} *r{at} = (void *)warp->slots[instruction->operands[{at}]];" for at, x in enumerate(self.held)
        ]
        return "\n".join(slots + self.lines)


Writer = Callable[[Step], None]


def storage(held: Held) -> str:
    return {64: "uint64_t", 128: "unsigned __int128"}.get(held.bits, "uint32_t")


def decoded(bits: str, type: Type) -> str:
    return f"from_{type.name}({bits})" if type.kind == "f" else f"({type.c})({bits})"


def encoded(value: str, type: Type) -> str:
    """A signed integer fills a wider register with its sign."""
    if type.kind == "p":
        return f"({value}) & 1"
    return f"to_{type.name}({value})" if type.kind == "f" else f"({type.c})({value})"


def listed(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def _bits_of(number: str, type: Type) -> int:
    if number == "WARP_SZ":
        return 32
    if number[:2].lower() in ("0f", "0d"):
        data = bytes.fromhex(number[2:])
        if type.kind == "f" and len(data) * 8 != type.bits:
            (value,) = struct.unpack(">f" if len(data) == 4 else ">d", data)
            data = struct.pack(">f" if type.bits == 32 else ">d", value)
        return int.from_bytes(data)
    if type.name in ("f32", "f64"):
        return int.from_bytes(struct.pack(">f" if type.bits == 32 else ">d", float(number)))
    return int(number.removesuffix("U"), 0) % (1 << type.bits)

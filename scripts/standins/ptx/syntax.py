"""The parts of a module of PTX."""

from typing import NamedTuple


class Refusal(Exception):
    """The module has something that the translator does not know."""


class Type(NamedTuple):
    name: str
    kind: str  # b for bits, s and u for integers, f for floats, p for a predicate
    bits: int
    elements: int = 1  # that are packed in it

    @property
    def element(self) -> "Type":
        return TYPES[self.name.removesuffix("x2")]

    @property
    def doubled(self) -> "Type":
        return Type(f"{self.kind}{2 * self.bits}", self.kind, 2 * self.bits)

    @property
    def c(self) -> str:
        """The type in which C computes with it. Floats of 16 bits have room in a double to be rounded only once."""
        if self.kind == "f":
            return "float" if self.name in ("f32", "tf32") else "double"
        if self.bits == 128:
            return "__int128" if self.kind == "s" else "unsigned __int128"
        return f"int{self.bits}_t" if self.kind == "s" else f"uint{self.bits}_t"


TYPES = {
    each.name: each
    for each in (
        *(Type(f"{kind}{bits}", kind, bits) for kind in "bsu" for bits in (8, 16, 32, 64)),
        *(Type(name, "f", int(name[-2:])) for name in ("f16", "bf16", "tf32", "f32", "f64")),
        *(Type(name, "f", 32, elements=2) for name in ("f16x2", "bf16x2")),
        Type("b128", "b", 128),
        Type("pred", "p", 32),
    )
}
PRED, U32, U64 = TYPES["pred"], TYPES["u32"], TYPES["u64"]


class Register(NamedTuple):
    name: str  # no other in the module has it
    bits: int
    is_negated: bool = False


class Variable(NamedTuple):
    name: str  # no other in the module has it
    space: str  # param is only for a kernel's own. Those of a call are local.
    size: int  # 0 for the shared memory whose size is given at the launch
    alignment: int
    data: bytes = b""


class Address(NamedTuple):
    base: "Register | Variable | str"
    offset: int


# A string is a number or a label. A list is in braces, in parentheses, or two results with a bar between them.
Operand = Register | Variable | Address | str | list["Operand"]
SINK = "_"

# The slots that machine.h fills.
SPECIAL_SLOTS = {
    **{
        f"%{name}.{axis}": f"{name.upper()} + {at}"
        for name in ("tid", "ntid", "ctaid", "nctaid")
        for at, axis in enumerate("xyz")
    },
    "%laneid": "LANEID",
    "%warpid": "WARPID",
}


class Instruction(NamedTuple):
    opcode: str
    operands: list[Operand]
    guard: Register | None
    line: int


class Label(NamedTuple):
    name: str


class Function(NamedTuple):
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    most_threads: int  # or 0
    body: list[Instruction | Label]

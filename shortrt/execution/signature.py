"""What a function takes and returns, from whatever its .vmfb says about it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shortrt.dtypes import FROM_MLIR, DType, describe
from shortrt.errors import LoadError
from shortrt.formats.vmfb.module import ExportedFunction

VERSION = 1

Kind = Literal["tensor", "scalar", "buffer", "bytes", "list", "any"]
# What a call does to an argument. "clobber" is a write that the source does not declare, which therefore gets a
# private copy. "unknown" is any argument of a .vmfb from elsewhere.
Effect = Literal["read", "write", "clobber", "unknown"]

_SCALARS = {"i": "i32", "I": "i64", "f": "f32", "F": "f64"}
_REFERENCES: dict[str, Kind] = {
    "!hal.buffer_view": "tensor",
    "!hal.buffer": "buffer",
    "!util.buffer": "bytes",
    "!vm.buffer": "bytes",
    "!util.list": "list",
    "!vm.list": "list",
}


class Value(NamedTuple):
    """One input or output. `dtype` and `shape` are None where the file does not say, as is a dynamic axis."""

    name: str | None
    kind: Kind
    dtype: DType | None = None
    shape: tuple[int | None, ...] | None = None
    signless: bool = False  # an MLIR integer with no sign, which NumPy spells as signed
    effect: Effect = "unknown"
    aliases: int | None = None  # of an output: the input whose memory it is
    code: str = "r"  # how the VM passes it: r as a reference, i and I as 32- and 64-bit integers, f and F as floats
    is_index: bool = False  # its elements are as wide as the target's addresses

    @property
    def type(self) -> str:
        if self.dtype is None:
            return {"tensor": "array", "buffer": "Storage"}.get(self.kind, self.kind)
        return self.dtype.name if self.shape is None else describe(self.dtype, self.shape)

    def __str__(self) -> str:
        return f"{f'{self.name}: ' if self.name else ''}{self.type}{' (written)' * (self.effect == 'write')}"


class Signature(NamedTuple):
    """All that is known of how to call a function."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    fenced: bool  # a call returns once it is queued
    stateful: bool = True
    small: bool = False  # cheaper to run than to queue
    described: bool = True  # by shortrt's compiler, which sees to it that results alias nothing undeclared
    equal_axes: tuple[tuple[tuple[int, int], ...], ...] = ()  # groups of (input, axis) that must have one size
    structure: str | None = None  # how a framework's arguments and results nest
    small_up_to: int = 0  # it is small while the dynamic axes of each input come to no more than this
    unaligned: bool = False  # on a CPU, its kernels take arguments at any multiple of their elements' size
    faults: tuple[str, ...] = ()  # what its kernels may find wrong with its values

    def __str__(self) -> str:
        results = ", ".join(map(str, self.outputs))
        results = results if len(self.outputs) == 1 else f"({results})" if results else "None"
        return f"{self.name}({', '.join(map(str, self.inputs))}) -> {results}"

    @property
    def is_model(self) -> bool:
        """Whether it is one for a CPU, from shortrt's own back end. No other function takes NumPy's alignment."""
        return self.unaligned

    def is_small(self, arguments: Sequence[Any]) -> bool:
        """Whether a call with these arguments, which have passed their checks, is cheaper to run than to queue."""
        if self.small or not self.small_up_to:
            return self.small
        for value, argument in zip(self.inputs, arguments, strict=True):
            if value.shape and None in value.shape:
                elements = 1
                for declared, size in zip(value.shape, argument.shape, strict=True):
                    elements *= size if declared is None else 1
                if elements > self.small_up_to:
                    return False
        return True

    def public(self) -> "FunctionSignature":
        inputs, outputs = (
            tuple(Port(v.name, v.dtype, v.shape, v.effect == "write") for v in side)
            for side in (self.inputs, self.outputs)
        )
        return FunctionSignature(inputs, outputs, str(self))


@dataclass(frozen=True)
class Port:
    """An input or output. A scalar has no `shape`, and what the file does not say is None, as is a dynamic size."""

    name: str | None
    dtype: DType | None
    shape: tuple[int | None, ...] | None
    written: bool  # an input that the source declares to be written in place


@dataclass(frozen=True, repr=False)
class FunctionSignature:
    """A function's inputs and outputs. Print it for a summary."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    _text: str

    def __repr__(self) -> str:
        return self._text


def parse_signature(export: ExportedFunction) -> Signature:
    """Read shortrt's own description if there is one, else IREE's declaration, else the bare calling convention."""
    name, calling_convention, reflection = export
    fenced = export.fenced
    takes, _, gives = calling_convention.removeprefix("0").replace("v", "").partition("_")
    takes = takes[:-2] if fenced else takes
    name = name.removesuffix("$async")
    if text := reflection.get("shortrt.signature"):
        facts = json.loads(text)
        if facts["version"] > VERSION:
            raise LoadError(f"{name}() was compiled by a later shortrt. Upgrade shortrt, or compile it again.")
    else:
        facts = _parse_declaration(reflection.get("iree.abi.declaration", ""))
    if (len(facts["inputs"]), len(facts["outputs"])) != (len(takes), len(gives)):
        facts = {"inputs": [{}] * len(takes), "outputs": [{}] * len(gives)}
    inputs = list(map(_value, facts["inputs"], takes))
    for at, axis, size in facts.get("fixed_axes", ()):
        shape = inputs[at].shape or ()
        inputs[at] = inputs[at]._replace(shape=(*shape[:axis], size, *shape[axis + 1 :]))
    return Signature(
        name,
        tuple(inputs),
        tuple(map(_value, facts["outputs"], gives)),
        fenced,
        facts.get("stateful", True),
        facts.get("small", False),
        "version" in facts,
        tuple(tuple((at, axis) for at, axis in group) for group in facts.get("equal_axes", ())),
        reflection.get("shortrt.structure"),
        facts.get("small_up_to", 0),
        facts.get("unaligned", False),
        tuple(facts.get("faults", ())),
    )


def parse_tensor_type(text: str) -> tuple[DType | None, tuple[int | None, ...] | None]:
    """The dtype and shape of an MLIR type such as `tensor<?x4xf32>`. Both are None if it has no NumPy dtype."""
    found = re.match(r"tensor<((?:[\d?]+x)*)(complex<\w+>|\w+)", text)
    if not found or found[2] not in FROM_MLIR:
        return None, None
    return FROM_MLIR[found[2]], tuple(None if size == "?" else int(size) for size in found[1].split("x")[:-1])


def _value(facts: dict[str, Any], code: str) -> Value:
    text = facts.get("type", "")
    kind: Kind
    dtype: DType | None
    if code != "r":
        kind, shape = "scalar", None
        dtype = FROM_MLIR[text if text in FROM_MLIR and text != "index" else _SCALARS[code]]
    else:
        kind = "tensor" if text.startswith("tensor") else _REFERENCES.get(text.partition("<")[0], "any")
        dtype, shape = parse_tensor_type(text)
    signless = re.search(r"(^|[x<])i(4|8|16|32|64)\b", text) is not None
    effect = facts.get("effect", "unknown")
    return Value(facts.get("name"), kind, dtype, shape, signless, effect, facts.get("aliases"), code, "index" in text)


def _parse_declaration(text: str) -> dict[str, Any]:
    """Parse `sync func @f(%a: tensor<4xf32> {iree.abi.output = 0 : index}) -> (%output0: tensor<4xf32>)`.

    Names are not escaped, so a name ends at the first `: ` and a value at the next `, %`.
    """
    found = re.fullmatch(r"\w+ func @[^(]*\((.*)\) -> \((.*)\)", text, re.DOTALL)
    sides: list[list[dict[str, Any]]] = [[], []]
    for side, values in zip(sides, found.groups() if found else ("", ""), strict=True):
        for value in f", {values}".split(", %")[1:]:
            name, _, rest = value.partition(": ")
            # Lowering makes unsigned integers signless, and notes the type as it was.
            original = re.search(r"iree\.abi\.encoding = (tensor<[^ ,}]*)", rest)
            side.append({"name": name, "type": original[1] if original else rest.partition(" {")[0]})
            if output := re.search(r"iree\.abi\.output = (\d+)", rest):
                side[-1] |= {"effect": "write", "output": int(output[1])}
    inputs, outputs = sides
    for at, facts in enumerate(inputs):
        if facts.get("output", len(outputs)) < len(outputs):
            outputs[facts["output"]]["aliases"] = at
    return {"inputs": inputs, "outputs": outputs}


def is_pytorchs(signature: Signature) -> bool:
    return bool(signature.structure and json.loads(signature.structure).get("framework") == "PyTorch")

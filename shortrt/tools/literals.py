"""Values as `iree-run-module` spells them: `2x2xf32=[1 2][3 4]`, `4xi8=0x7f`, `i32=5`."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shortrt.arrays.summary import widen
from shortrt.dtypes import BITS, FROM_MLIR, TO_MLIR, Array, DType, byte_count, kind, unpack_nibbles
from shortrt.errors import ArgumentError

_COMPLEX: dict[str, DType] = {"cf64": np.dtype(np.complex64), "cf128": np.dtype(np.complex128)}
_OPAQUE: dict[str, DType] = {f"*{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)}
_ELEMENTS = FROM_MLIR | _COMPLEX | _OPAQUE
_TYPE = re.compile(r"((?:[0-9]+x)*)(" + "|".join(map(re.escape, _ELEMENTS)) + ")")
_INTEGER = re.compile(r"([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([1-9][0-9]*))")
_REAL = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)f?")
_MAX_RANK = 32
_MAX_ELIDED_ROWS = 4096


class TensorType(NamedTuple):
    """The part of a literal before its `=`."""

    shape: tuple[int, ...]
    dtype: DType
    element: str  # as it was written

    @property
    def signless(self) -> bool:
        """Whether the bits may be read as signed or as unsigned."""
        return kind(self.dtype) in "iu" and self.element[0] in "i*"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_count(self.size, self.dtype)

    def __str__(self) -> str:
        return "x".join([*map(str, self.shape), self.element])


def is_type(text: str) -> bool:
    return _TYPE.fullmatch(text.strip()) is not None


def parse_type(text: str) -> TensorType:
    """Read `2x3xf32`, refusing a size that cannot exist."""
    match = _TYPE.fullmatch(text.strip())
    if match is None:
        hint = "Give every axis a length" if "?" in text else f"The element types are {' '.join(_ELEMENTS)}"
        raise ArgumentError(f"{text[:60]!r} is not a type such as 2x3xf32.\n{hint}.")
    lengths = match[1].split("x")[:-1]
    if len(lengths) > _MAX_RANK:
        raise ArgumentError(f"a type with {len(lengths)} axes is refused: the limit is {_MAX_RANK}.")
    # An empty array takes no memory, but its other axes still have to be addressable.
    if any(len(n) > 18 for n in lengths) or math.prod(int(n) or 1 for n in lengths) >= 1 << 56:
        raise ArgumentError(f"{text[:60]} is too large for any machine.")
    found = TensorType(tuple(map(int, lengths)), _ELEMENTS[match[2]], match[2])
    check_size(found)
    return found


def check_size(tensor: TensorType) -> None:
    """Refuse a tensor that this machine's memory cannot hold."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 40
    if tensor.nbytes > memory:
        raise ArgumentError(
            f"{tensor} is too large: it takes {tensor.nbytes / 2**30:,.1f} GiB, and this machine has "
            f"{memory / 2**30:,.1f} GiB of memory."
        )


def parse_values(tensor: TensorType, text: str) -> Array:
    """Read the part of a literal after its `=`. Nothing means zeros, and one value is repeated without a copy."""
    if "..." in text:
        raise ArgumentError("the values were cut short with '...'.\nPrint them with --output_max_element_count=-1.")
    tokens = re.sub(r"[\[\],]", " ", text).split()
    if not tokens:
        return np.broadcast_to(np.zeros(tensor.dtype.itemsize, np.uint8).view(tensor.dtype)[0], tensor.shape)
    if BITS[tensor.dtype] == 4 and len(tokens) != tensor.size and all(_is_hex(token, 1) for token in tokens):
        return _packed_nibbles(tensor, tokens)
    if len(tokens) not in (1, tensor.size):
        raise ArgumentError(
            f"{tensor} has {tensor.size:,} elements, but {len(tokens):,} values were given.\n"
            "Give them all, or one to repeat."
        )
    values = _elements(tensor, tokens)
    return values.reshape(tensor.shape) if values.size == tensor.size else np.broadcast_to(values[0], tensor.shape)


def from_bytes(tensor: TensorType, data: Array) -> Array:
    """A tensor from the uint8 array of its bytes as a device holds them."""
    packed = BITS[tensor.dtype] == 4
    flat = unpack_nibbles(data, tensor.size, tensor.dtype) if packed else data.view(tensor.dtype)
    return flat.reshape(tensor.shape)


def _is_hex(token: str, nbytes: int) -> bool:
    return len(token) == 2 * nbytes and re.fullmatch("[0-9a-fA-F]+", token) is not None


def _packed_nibbles(tensor: TensorType, tokens: list[str]) -> Array:
    """IREE takes 4-bit values only as hexadecimal bytes, two values to each."""
    if len(tokens) == 1 and tensor.size > 2 and re.fullmatch("1[0-5]", tokens[0]):
        raise ArgumentError(f"{tokens[0]} could be one value or a byte with two.\nWrite {int(tokens[0]):#x} for one.")
    if len(tokens) not in (1, tensor.nbytes):
        raise ArgumentError(f"{tensor} has {tensor.size:,} elements in {tensor.nbytes:,} bytes, not {len(tokens):,}.")
    return from_bytes(tensor, np.resize(np.frombuffer(bytes.fromhex("".join(tokens)), np.uint8), tensor.nbytes))


def _elements(tensor: TensorType, tokens: list[str]) -> Array:
    dtype = tensor.dtype
    opaque = tensor.element in _OPAQUE
    if (opaque or kind(dtype) == "c") and all(_is_hex(token, dtype.itemsize) for token in tokens):
        return np.frombuffer(bytes.fromhex("".join(tokens)), dtype)
    if opaque:
        raise ArgumentError(f"each {tensor.element} value must be {2 * dtype.itemsize} hexadecimal digits.")
    if kind(dtype) in "biu":
        return _integers(tensor, tokens)
    exact = np.array([_complex(token) if kind(dtype) == "c" else _real(token) for token in tokens])
    with np.errstate(all="ignore"):
        values = exact.astype(dtype)
    if (lost := ~np.isnan(exact) & ~np.isfinite(rounded := widen(values)) & (rounded != exact)).any():
        raise ArgumentError(f"{tokens[lost.argmax()]} does not fit in {tensor.element}.")
    return values


def _integers(tensor: TensorType, tokens: list[str]) -> Array:
    bits, letter = BITS[tensor.dtype], kind(tensor.dtype)
    low = -(1 << bits - 1) if letter == "i" else 0
    high = 1 if letter == "b" else (1 << (bits if tensor.signless or letter == "u" else bits - 1)) - 1
    values = [_integer(token, tensor.element) for token in tokens]
    for token, value in zip(tokens, values, strict=True):
        if not low <= value <= high:
            raise ArgumentError(f"{token} does not fit in {tensor.element}, which holds {low} to {high}.")
    mask = (1 << bits) - 1
    return np.array([value & mask for value in values], f"u{tensor.dtype.itemsize}").view(tensor.dtype)


def _integer(token: str, element: str) -> int:
    """As C reads it: 0x10 is hexadecimal and 010 is octal."""
    if element == "i1" and token.lower() in ("true", "false"):
        return token.lower() == "true"
    match = _INTEGER.fullmatch(token) if len(token) < 100 else None
    if match is None:
        raise ArgumentError(f"{token[:60]!r} is not an integer, which {element} needs.")
    sign, hexadecimal, octal, decimal = match.groups()
    return int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)


def _real(token: str) -> float:
    try:
        if match := _REAL.fullmatch(token):
            if math.isinf(value := float(match[1])):
                raise OverflowError
            return value
        if re.match(r"[+-]?(0x|inf|nan)", token, re.IGNORECASE):
            return float.fromhex(token)
    except OverflowError:
        raise ArgumentError(f"{token[:60]} does not fit in any floating-point type.") from None
    except ValueError:
        pass
    raise ArgumentError(f"{token[:60]!r} is not a number.")


def _complex(token: str) -> complex:
    try:
        return complex(token)
    except ValueError:
        raise ArgumentError(f"{token[:60]!r} is not a complex number such as 1+2j.") from None


def element_name(dtype: DType) -> str:
    """A dtype as IREE's tools know it. They hold a compiled program's booleans as i8."""
    return {"b": "i8", "c": f"cf{BITS[dtype]}"}.get(kind(dtype)) or TO_MLIR[dtype]


def format_tensor(shape: Sequence[int], leading: Array) -> str:
    """A literal with the `leading` elements of a tensor, and `...` for any that follow."""
    if kind(leading.dtype) == "c":
        tokens = [value.tobytes().hex().upper() for value in leading]
    else:
        tokens = [_format_number(value).upper() for value in widen(leading).tolist()]
    header = "x".join([*map(str, shape), element_name(leading.dtype)])
    return f"{header}={''.join(_rows(tuple(shape) or (1,), tokens))}"


def format_scalar(value: Array) -> str:
    """A literal for a scalar, in the type in which IREE's virtual machine holds it."""
    letter = kind(value.dtype)
    prefix = "f" if letter == "f" else "ui" if letter == "u" and value.itemsize >= 4 else "i"
    return f"{prefix}{max(BITS[value.dtype], 32)}={_format_number(widen(value).item())}"


def _format_number(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else f"{value:g}"


def _rows(shape: tuple[int, ...], tokens: list[str]) -> Iterator[str]:
    if len(shape) == 1:
        yield " ".join(tokens) + ("..." if len(tokens) < shape[0] else "")
        return
    length = math.prod(shape[1:])
    for row in range(shape[0]):
        # IREE prints brackets for every row that it leaves out, which for a large tensor is megabytes of them.
        if row * length >= len(tokens) and math.prod(shape[:-1]) > _MAX_ELIDED_ROWS:
            yield "[...]" if length else ""
            return
        yield "["
        yield from _rows(shape[1:], tokens[row * length : (row + 1) * length])
        yield "]"

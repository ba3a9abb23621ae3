"""The parameters that a .vmfb reads, found from its calls to IREE's `io_parameters` module."""

import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shortrt.formats.vmfb.container import Container

_CALL, _NULL_REF, _CONSTANT_REF = b"\x58", b"\x10", b"\x11"  # opcodes
_IMPORTED = 0x8000_0000
_MOVE_BIT = 0x4000
# Which arguments are the scope and the key table. The keys' text and the spans follow the table.
_ARGUMENTS = {"io_parameters.load": (4, 8), "io_parameters.gather": (4, 6), "io_parameters.scatter": (5, 6)}


class Parameter(NamedTuple):
    """A parameter that a module needs.

    With a `type`, it comes from shortrt's own signature and `nbytes` is its exact size. Without one, it was found in
    the bytecode: `nbytes` is how far into the parameter the module reads, and `scope` is None if it is not a constant.
    """

    scope: str | None
    key: str
    nbytes: int | None
    type: str | None = None


def find_parameters(container: Container, bytecode: bytes, imports: Sequence[str]) -> tuple[Parameter, ...]:
    """The parameters whose keys are constants, which is all of them unless the program builds keys as it runs."""
    sizes: dict[tuple[str | None, str], int] = {}
    for ordinal, name in enumerate(imports):
        if name not in _ARGUMENTS:
            continue
        # The list of argument registers is aligned to two bytes, and its length is never zero.
        call = re.escape(_CALL + struct.pack("<I", _IMPORTED | ordinal)) + rb"\x00?([\x09-\x0b])\x00"
        for match in re.finditer(call, bytecode):
            registers = struct.unpack_from(f"<{match[1][0]}H", bytecode, match.end())
            scope_at, table_at = _ARGUMENTS[name]
            wanted = (registers[scope_at], *registers[table_at : table_at + 3])
            scope, *tables = (_constant_in(container, bytecode, register, match.start()) for register in wanted)
            for key, end in _entries(tables):
                place = (None if scope is None else scope.decode(errors="replace"), key)
                sizes[place] = max(sizes.get(place, 0), end)
    return tuple(Parameter(scope, key, nbytes) for (scope, key), nbytes in sizes.items())


def _constant_in(container: Container, bytecode: bytes, register: int, before: int) -> bytes | None:
    """The constant last loaded into a register ahead of an instruction: empty for null, None if there is none."""
    name = struct.pack("<H", register & ~_MOVE_BIT)
    while (before := bytecode.rfind(name, 0, before)) >= 1:
        if before >= 5 and bytecode[before - 5 : before - 4] == _CONSTANT_REF:
            ordinal = struct.unpack_from("<I", bytecode, before - 4)[0]
            if ordinal < container.constant_count():
                return container.constant(ordinal)
        if bytecode[before - 1 : before] == _NULL_REF:
            return b""
    return None


def _entries(tables: Sequence[bytes | None]) -> Iterator[tuple[str, int]]:
    """Each key and the end of its span, if the three tables agree with one another."""
    if len(tables) != 3:
        return
    table, text, spans = tables
    if not table or not text or not spans or len(table) % 8 or len(spans) != 3 * len(table):
        return
    keys = list(struct.iter_unpack("<II", table))
    if any(start + length > len(text) for start, length in keys):
        return
    for (start, length), (offset, _, nbytes) in zip(keys, struct.iter_unpack("<QQQ", spans), strict=True):
        yield text[start : start + length].decode(errors="replace"), offset + nbytes

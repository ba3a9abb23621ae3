"""How a .vmfb was made and what its check found, kept as JSON in the comment of its zip directory."""

import json
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shortrt.compiler.verdicts import State

VERSION = 1

_MARK = b"shortrt.build "
_ZIP_END = b"PK\x05\x06"
_ZIP_END_SIZE = 22  # the last two bytes of which are the comment's length
_LONGEST = 900  # bytes. A reader looks for the directory in the last 1,024.


class Provenance(NamedTuple):
    recipe: str
    kernels: dict[str, int]  # how many calls of each
    verdict: State
    reason: str = ""  # why it is unchecked


def read(data: Any) -> Provenance | None:
    """What is recorded in a .vmfb's contents, if anything."""
    _, mark, text = bytes(data[-_LONGEST:]).rpartition(_MARK)
    with suppress(ValueError, TypeError, KeyError):
        facts = json.loads(text if mark else b"")
        return Provenance(*(facts[name] for name in Provenance._fields))
    return None


def bare(program: bytes) -> bytes:
    """A .vmfb as the compiler wrote it."""
    if read(program):
        program = program[: program.rindex(_MARK)]
    return program[:-2] + bytes(2) if program[-_ZIP_END_SIZE:].startswith(_ZIP_END) else program


def stamp(program: Path | bytes, provenance: Provenance) -> Path | bytes:
    """A .vmfb with this record in place of any other. A file is changed where it lies."""
    if isinstance(program, bytes):
        return _stamped(program, provenance)
    with open(program, "r+b") as file:
        file.seek(-_ZIP_END_SIZE, os.SEEK_END)
        ending = _stamped(file.read(), provenance)
        file.seek(-_ZIP_END_SIZE, os.SEEK_END)
        file.write(ending)
    return program


def _stamped(program: bytes, provenance: Provenance) -> bytes:
    program = bare(program) if read(program) else program
    while len(comment := _MARK + json.dumps({"version": VERSION, **provenance._asdict()}).encode()) > _LONGEST:
        provenance = provenance._replace(reason=provenance.reason[:-20] + "...")
    if program[-_ZIP_END_SIZE:].startswith(_ZIP_END):
        return b"".join([memoryview(program)[:-2], struct.pack("<H", len(comment)), comment])
    return program + comment

"""The files that IREE's compiler finds for itself: objects that MLIR names, and folders of substitutes."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from shortrt.compiler.driver.flags import flag_name
from shortrt.compiler.frontends.sources import MODELS, Source, plain_text

# Bytecode holds this attribute as text too.
_OBJECT = re.compile(rb'#hal\.executable\.object\s*<[^"]*"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_SEARCH_PATH = "iree-hal-executable-object-search-path"
_SUBSTITUTES = re.compile(r"iree-hal-substitute-executable-\w+-from")


def linked_files(source: Source, flags: Sequence[str]) -> Iterator[Path]:
    """Every file that the compiler might take, whichever of them it prefers."""
    folders = [""]
    for flag in flags:
        name, value = flag_name(flag), flag.partition("=")[2]
        if name == _SEARCH_PATH:
            folders.append(value)
        elif _SUBSTITUTES.fullmatch(name):
            yield from sorted(filter(os.path.isfile, Path(value).glob("*")))
    for name in _object_names(source):
        yield from filter(os.path.isfile, (Path(folder, name) for folder in folders))


def _object_names(source: Source) -> list[str]:
    if source.form in MODELS:
        return []
    data = source.content if isinstance(source.content, bytes) else source.content.read_bytes()
    literals = _OBJECT.findall(plain_text(data) if source.form == "text" else data)
    return [os.fsdecode(_ESCAPE.sub(_unescaped, literal)) for literal in dict.fromkeys(literals)]


def _unescaped(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

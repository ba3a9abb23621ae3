"""The program that the stand-in starts: it makes a library of a file of PTX, or prints why it cannot."""

import sys
from pathlib import Path

from standins.compiler import compile_to
from standins.ptx.parsing import parse
from standins.ptx.syntax import Refusal
from standins.ptx.tables import translate


def build(source: Path, library: Path) -> None:
    """The library's folder holds the stand-in, and the functions that earlier modules needed."""
    translation = translate(parse(source.read_text()))
    objects = {name: library.with_name(f"{name}.o") for name in translation.functions}
    for name, path in objects.items():
        if not path.exists():
            compile_to(path, "-Werror", "-c", "-xc", "-", source=translation.functions[name])
    linked = [*objects.values(), library.with_name("libcuda.so.1")]
    compile_to(
        library, "-O0", "-pipe", "-Werror", "-shared", "-xc", "-", "-xnone", *linked, "-lm", source=translation.tables
    )


def main() -> None:
    source, library = map(Path, sys.argv[1:])
    try:
        build(source, library)
    except Refusal as refusal:
        print(f"{source}: {refusal}")

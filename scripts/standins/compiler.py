"""The C compiler, as the stand-ins and their kernels need it."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
FLAGS = (
    "-O3",
    "-march=native",
    "-fPIC",
    f"-I{HERE}",
    # Integers wrap, memory has no type, and each operation on floats rounds once, in the mode that is set.
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-frounding-math",
    # Without these, a loop over the lanes of a warp would not become vector instructions.
    "-fno-math-errno",
    "-fno-trapping-math",
)


def compile_to(output: Path, *arguments: str | Path, source: str = "") -> None:
    """Several processes may make the same file at once, and none of them sees it unfinished."""
    unfinished = output.with_name(f"{output.name}.{os.getpid()}.tmp")
    subprocess.run(["cc", *FLAGS, *arguments, "-o", unfinished], input=source, text=True, check=True)
    unfinished.replace(output)

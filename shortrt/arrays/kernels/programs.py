"""The programs of these kernels. Their text is kept in the cache too, since writing it takes longer than a hit."""

from collections.abc import Callable
from functools import cache as memoize
from pathlib import Path

from shortrt.compiler import CompilerMissing, Target, build
from shortrt.compiler.driver import cache
from shortrt.compiler.driver.fingerprints import digest
from shortrt.dtypes import DType
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.targets.table import GPU

# One text serves all CPUs, and one all GPUs. LLVM cuts vectors to the chip's own width.
_ANY_CPU = Machine(lanes=16, registers=16, whole_numbers=False, float16=False)
_SHAPING = ("arrays/kernels", "kernels/arithmetic", "kernels/language", "kernels/targets")
_UNROLLED = "--iree-llvmcpu-loop-unrolling"  # the inner loops of copies move one element a turn


def copy_program(target: Target, cached_only: bool = False) -> Path:
    def write(machine: Machine) -> str:
        from shortrt.arrays.kernels import copies

        return copies.module(machine)

    return _program("copy", write, target, [_UNROLLED] * (target.backend == "cpu"), cached_only)


def cast_program(target: Target, given: DType, wanted: DType) -> Path:
    def write(machine: Machine) -> str:
        from shortrt.arrays.kernels import casts

        return casts.module(machine, given, wanted)

    return _program(f"cast {given} {wanted}", write, target, [], cached_only=False)


def _program(name: str, write: Callable[[Machine], str], target: Target, flags: list[str], cached_only: bool) -> Path:
    machine = _ANY_CPU if target.backend == "cpu" else GPU
    settings = name, machine, _shaping_code()
    if cached_only and not cache.is_derived([], settings):
        raise CompilerMissing(f"The {name} kernels are not in the cache.")

    def fill(folder: Path) -> None:
        (folder / "kernels.mlir").write_text(write(machine))

    text = (cache.derived([], settings, fill) / "kernels.mlir").read_bytes()
    return build(text, target, flags=flags, cached_only=cached_only)


@memoize
def _shaping_code() -> str:
    package = Path(__file__).parents[2]
    files = [package / "dtypes.py", *(file for folder in _SHAPING for file in sorted((package / folder).glob("*.py")))]
    return digest(b"".join(file.read_bytes() for file in files))

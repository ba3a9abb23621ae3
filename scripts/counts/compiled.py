"""The counts that come from the zoo's compiled code."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import shortrt as srt
from counts import binaries
from counts.binaries import Kernel
from counts.figures import Figure

from benchmarks.subjects import Subject

CHIPS = ("cuda:sm_90", "hip:gfx942", "hip:gfx1100")
_PRECISIONS: tuple[Literal["bf16"] | None, ...] = (None, "bf16")
_MOST_NAMED = 4


def _kernels(models: Sequence[Subject], target: str) -> dict[Kernel, str]:
    """Each kernel in either precision, with the first model that has it."""
    backend, _, chip = target.partition(":")
    read = binaries.of_ptx if backend == "cuda" else binaries.of_code_object
    seen, kernels = set[bytes](), dict[Kernel, str]()
    for model, precision in itertools.product(models, _PRECISIONS):
        modules = binaries.modules_of(srt.compile(model.model, target, check=False, precision=precision).read_bytes())
        if not modules:
            raise binaries.ToolError(f"no code for {target} was found in {model.architecture.name}")
        for module in set(modules) - seen:
            kernels |= {kernel: model.architecture.name for kernel in read(module, chip) if kernel not in kernels}
        seen.update(modules)
    return kernels


def _none_of(name: str, culprits: Sequence[str], total: int) -> Figure:
    named = f": {', '.join(culprits[:_MOST_NAMED])}" if culprits else ""
    return Figure(name, len(culprits), "≤", 0, f"of {total}{named}")


def figures(models: Sequence[Subject], target: str) -> Iterator[Figure]:
    kernels = _kernels(models, target)
    spilling = [f"{each.name} ({model}, {each.spilled} bytes)" for each, model in kernels.items() if each.spilled]
    yield _none_of(f"{target}: kernels that spill registers to memory", spilling, len(kernels))
    if target.startswith("hip"):
        spilling = [f"{each.name} ({model})" for each, model in kernels.items() if each.spilled_scalars]
        yield _none_of(f"{target}: kernels that spill scalar registers", spilling, len(kernels))
    counts = [each.matrix_instructions for each in kernels if each.matrix_instructions]
    yield Figure(f"{target}: kernels with matrix instructions", len(counts), "≥", 1, f"{sum(counts)} instructions")

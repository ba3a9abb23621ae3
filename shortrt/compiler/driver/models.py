"""From a model to a .vmfb, in the child process."""

import io
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from shortrt.compiler.backend.archive import assemble
from shortrt.compiler.backend.contents import Contents
from shortrt.compiler.backend.entry import write_entry
from shortrt.compiler.backend.library import Batch, batches_for
from shortrt.compiler.backend.program import write_program
from shortrt.compiler.backend.signing import reflection
from shortrt.compiler.driver.flags import BF16, TRACE, flag_name
from shortrt.compiler.driver.jobs import Built, Failed, Job
from shortrt.compiler.driver.model_flags import asks_for_traces, kernel_target
from shortrt.compiler.driver.toolchain import Toolchain
from shortrt.compiler.failures import RecipeFailed
from shortrt.compiler.frontends.onnx.importing import import_onnx
from shortrt.compiler.frontends.recorded import import_recorded
from shortrt.compiler.graph.core import Options
from shortrt.kernels.targets.table import machine_for


def compile_model(job: Job, announce: Callable[[str], None]) -> Built:
    assert job.target is not None
    recipe, traces = job.recipe, asks_for_traces(job.flags)
    machine = recipe.machine or machine_for(kernel_target(job.target, job.flags))
    announce("importing")
    options = Options(recipe.simplify and not traces, None if machine.gpu else recipe.machine, machine, by_node=traces)
    if job.source.form == "recorded":
        graph, interface = import_recorded(job.source.content, options)
    else:
        graph, interface = import_onnx(job.source.content, job.shapes or None, options)
    announce("planning")
    entry = write_entry(graph, interface, machine, traces)
    flags = tuple(flag for flag in job.flags if flag != BF16 and flag_name(flag) != flag_name(TRACE))
    toolchain = Toolchain(job.target, flags, announce)
    batches = _compile_kernels(job, entry.contents, toolchain)
    program = write_program(entry, interface, reflection(graph, interface, entry, machine.gpu), batches, machine.gpu)
    written = _written(job.draft, partial(assemble, toolchain.compile_program(program.text), program.data))
    return Built(written, dict(Counter(entry.contents.layers)))


def _written(draft: Path | None, write: Callable[[BinaryIO], None]) -> Path | bytes:
    """If the file cannot be written, the parent has other places to try."""
    if draft is not None:
        with suppress(OSError), open(draft, "wb") as file:
            write(file)
            file.flush()
            return draft
        with suppress(OSError):
            draft.unlink()
    write(memory := io.BytesIO())
    return memory.getvalue()


def _compile_kernels(job: Job, contents: Contents, toolchain: Toolchain) -> list[Batch]:
    """IREE's messages speak of generated code, so the kernel that it fails on is found by halving."""
    suspects = list(contents.functions.values())
    with suppress(Failed):
        return batches_for(suspects, toolchain)
    while half := len(suspects) // 2:
        try:
            batches_for(suspects[:half], toolchain)
        except Failed:
            suspects = suspects[:half]
        else:
            suspects = suspects[half:]
    nodes = next(each["nodes"] for each in contents.dispatches if each["name"] == suspects[0].name)
    assert job.target is not None
    raise RecipeFailed(
        f"{job.source.name} does not compile for {job.target.backend}:{job.target.chip}. "
        f"IREE fails on the kernel for {', '.join(map(repr, nodes[:4])) or 'its state'}{', ...' * (len(nodes) > 4)}.\n"
        "Export the model without that operator or with other types, or try another target or other flags. "
        "For IREE's own messages, pass --verbose, or set the logger 'shortrt' to DEBUG."
    )

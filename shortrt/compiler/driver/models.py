"""From an ONNX model to a .vmfb, in the child process."""

from collections import Counter
from collections.abc import Callable

from shortrt.compiler.backend.archive import assemble
from shortrt.compiler.backend.entry import write_entry
from shortrt.compiler.backend.library import batches_for
from shortrt.compiler.backend.program import write_program
from shortrt.compiler.backend.signing import reflection
from shortrt.compiler.driver.jobs import Built, Job
from shortrt.compiler.driver.recipes import BF16, TRACE
from shortrt.compiler.driver.toolchain import Toolchain
from shortrt.compiler.frontends.onnx.importing import import_onnx
from shortrt.compiler.graph.core import Options
from shortrt.kernels.targets.table import machine_for


def compile_model(job: Job, announce: Callable[[str], None]) -> Built:
    assert job.target is not None
    recipe, traces = job.recipe, TRACE in job.flags
    machine = recipe.machine or machine_for(job.target)
    announce("importing")
    options = Options(recipe.simplify and not traces, recipe.machine, machine, by_node=traces)
    graph, interface = import_onnx(job.source.content, job.shapes or None, options)
    announce("planning")
    entry = write_entry(graph, interface, machine, traces)
    toolchain = Toolchain(job.target, tuple(flag for flag in job.flags if flag not in (BF16, TRACE)), announce)
    batches = batches_for(list(entry.contents.functions.values()), toolchain)
    program = write_program(entry, interface, reflection(graph, interface, entry, machine.gpu), batches, machine.gpu)
    return Built(assemble(toolchain.compile_program(program.text), program.data), dict(Counter(entry.contents.layers)))

"""Taking a parsed module through IREE's phases, with shortrt's repairs in between."""

from collections.abc import Callable

from iree.compiler import ir

from shortrt.compiler.driver.pipeline import Pipeline
from shortrt.compiler.driver.targets import Target
from shortrt.compiler.mlir import interface
from shortrt.compiler.mlir.repairs import offsets
from shortrt.compiler.mlir.repairs.divisions import repair_divisions
from shortrt.compiler.mlir.repairs.gpu_launches import skip_empty_launches
from shortrt.compiler.mlir.repairs.negations import repair_negations
from shortrt.compiler.mlir.repairs.powers import repair_powers
from shortrt.compiler.mlir.repairs.sharing import copy_before_writing
from shortrt.compiler.mlir.repairs.vulkan.fusions import has_outer_softmax, keep_softmax_scalar, unfuse
from shortrt.compiler.mlir.repairs.vulkan.loops import order_loops_as_results
from shortrt.compiler.mlir.repairs.vulkan.matrices import withhold_cooperative_matrices
from shortrt.compiler.mlir.repairs.vulkan.subgroups import shuffles_hidden
from shortrt.compiler.mlir.repairs.vulkan.version import stamp_shaders
from shortrt.compiler.mlir.signatures import Signer
from shortrt.compiler.mlir.traces import number_traces


def lower(
    pipeline: Pipeline,
    module: ir.Operation,
    declared: dict[str, interface.Interface],
    target: Target,
    announce: Callable[[str], None],
) -> None:
    """Take a module through every phase after which something has to be repaired, and sign its functions."""
    announce("lowering")
    pipeline.advance("input")
    repair_powers(module)
    repair_divisions(module)
    repair_negations(module)
    signer = Signer(module, interface.read_lowered(module, declared))
    interface.choose_calling_models(module)
    announce("optimising")
    if target.backend == "vulkan":
        pipeline.advance("global-optimization")
        if has_outer_softmax(module):
            pipeline.run("util.func(iree-codegen-decompose-softmax)")
        unfuse(module)
    pipeline.advance("flow")
    number_traces(module)
    copy_before_writing(module)
    if offsets.is_exposed(module):
        pipeline.run(offsets.BEFORE)
        offsets.bound_sizes(module)
        pipeline.run(offsets.AFTER, completes="stream")
    else:
        pipeline.advance("stream")
    signer.sign()
    if target.backend == "cpu":
        return
    announce("generating code")
    if target.backend == "vulkan":
        _generate_shaders(pipeline, module)
    pipeline.advance("hal")
    skip_empty_launches(module)


def _generate_shaders(pipeline: Pipeline, module: ir.Operation) -> None:
    pipeline.advance("executable-sources")
    withhold_cooperative_matrices(module)
    order_loops_as_results(module)
    with shuffles_hidden(module):
        pipeline.advance("executable-configurations")
    keep_softmax_scalar(module)
    pipeline.advance("executable-targets")
    stamp_shaders(module)

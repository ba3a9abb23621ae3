"""Taking a parsed module through IREE's phases, with shortrt's repairs in between."""

from collections.abc import Callable

from iree.compiler import ir

from shortrt.compiler import interface
from shortrt.compiler.gpu_launches import skip_empty_launches
from shortrt.compiler.pipeline import Pipeline
from shortrt.compiler.powers import repair_powers
from shortrt.compiler.signatures import Signer
from shortrt.compiler.targets import Target
from shortrt.compiler.vulkan_barriers import find_unordered, insert_barriers
from shortrt.compiler.vulkan_fusions import keep_broadcasts_scalar, unfuse_widenings
from shortrt.compiler.vulkan_subgroups import shuffles_hidden
from shortrt.compiler.vulkan_version import stamp_shaders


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
    signer = Signer(module, interface.read_lowered(module, declared))
    interface.choose_calling_models(module)
    announce("optimising")
    if target.backend == "vulkan":
        pipeline.advance("global-optimization")
        unfuse_widenings(module)
    pipeline.advance("stream")
    signer.sign()
    if target.backend == "cpu":
        return
    announce("generating code")
    if target.backend == "vulkan":
        pipeline.advance("executable-sources")
        with shuffles_hidden(module):
            pipeline.advance("executable-configurations")
        keep_broadcasts_scalar(module)
        unordered = find_unordered(module)
        pipeline.advance("executable-targets")
        insert_barriers(module, unordered)
        stamp_shaders(module)
    pipeline.advance("hal")
    skip_empty_launches(module)

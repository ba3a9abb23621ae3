"""Taking a parsed module through IREE's phases, with shortrt's repairs in between."""

from collections.abc import Callable

from iree.compiler import ir

from shortrt.compiler import interface
from shortrt.compiler.pipeline import Pipeline
from shortrt.compiler.powers import repair_powers
from shortrt.compiler.signatures import Signer
from shortrt.compiler.targets import Target


def lower(
    pipeline: Pipeline,
    module: ir.Operation,
    declared: dict[str, interface.Interface],
    target: Target,
    announce: Callable[[str], None],
) -> None:
    """Bring a module to where only its code remains to be generated, and sign its functions."""
    announce("lowering")
    pipeline.advance("input")
    repair_powers(module)
    signer = Signer(module, interface.read_lowered(module, declared))
    interface.choose_calling_models(module)
    announce("optimising")
    pipeline.advance("stream")
    signer.sign()

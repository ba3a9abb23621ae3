"""Recipes: how a model is rewritten, or which flags MLIR gets, to make a program fast on a target."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from shortrt.compiler.driver.flags import BF16
from shortrt.compiler.driver.model_flags import kernel_target
from shortrt.compiler.driver.targets import Target
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.targets.table import machine_for

Kind = Literal["onnx", "mlir"]


class Recipe(NamedTuple):
    """One way to compile. `simplify` and `machine` apply to a model. Without a machine, its layers are primitives."""

    name: str
    flags: tuple[str, ...] = ()
    simplify: bool = False
    machine: Machine | None = None


_PLAIN = Recipe("plain")

# Half of a worker's stack. IREE's own limit, a quarter, refuses many fused reductions.
STACK = "--iree-llvmcpu-stack-allocation-limit=65536"
# Generalised products fuse with the transposes after them, and then run several times slower.
_TILED = (STACK, "--iree-opt-data-tiling", "--iree-opt-generalize-matmul=false")
_IM2COL = "--iree-global-opt-use-im2col-for-convs"
_EARLY = "--iree-opt-experimental-early-data-tiling"
# O2 would also drop the assertions that keep dynamic shapes in bounds.
_O2 = ("--iree-opt-level=O2", "--iree-opt-strip-assertions=false")
_CPU_CANDIDATES = {
    "tiled": (*_TILED, _IM2COL),
    "tiled early, O2": (*_TILED, _IM2COL, _EARLY, *_O2),
    "O2": (STACK, *_O2),
    "im2col": (STACK, _IM2COL),
}
_GPU_CANDIDATES = {
    "O2": _O2,
    "im2col": (_IM2COL,),
    "aggressive fusion": ("--iree-dispatch-creation-enable-aggressive-fusion",),
    "O2, im2col": (*_O2, _IM2COL),
}


def default_recipes(target: Target, kind: Kind, flags: Sequence[str] = ()) -> list[Recipe]:
    """The recipes to try in order until one compiles, given the user's own flags."""
    if kind == "mlir" and target.backend != "cpu":
        return [_PLAIN]
    if kind == "mlir":
        # Data tiling repacks weights that are not constants on every call or into a second copy, which can cost
        # several times what it gains. Only tuning can tell.
        return [_PLAIN, Recipe("large stack", (STACK,))]
    machine = machine_for(kernel_target(target, flags))._replace(rounds=BF16 in flags)
    best = Recipe("kernels", (), True, machine)
    if (groups := machine.workgroups) is None:
        return [best, _PLAIN]
    portable = Recipe("portable", (), True, machine._replace(workgroups=groups.portable()))
    plain = _PLAIN._replace(machine=machine._replace(workgroups=None))
    return [best, plain] if portable.machine == machine else [best, portable, plain]


def candidates(target: Target, kind: Kind, flags: Sequence[str] = ()) -> list[Recipe]:
    """What tuning tries besides the default, most promising first."""
    if kind == "mlir":
        options = _CPU_CANDIDATES if target.backend == "cpu" else _GPU_CANDIDATES
        return [Recipe(name, each) for name, each in options.items()]
    default, *_ = default_recipes(target, kind, flags)
    if (machine := default.machine) is None:
        return []
    if groups := machine.workgroups:
        sides = (side for side in (64, 32) if side < groups.side)
        smaller = {f"kernels, tiles of {side}": groups._replace(side=side) for side in sides}
        return [default._replace(name=name, machine=machine._replace(workgroups=x)) for name, x in smaller.items()]
    machines = {
        "long blocks": machine._replace(rows_per_block=512),
        "short blocks": machine._replace(rows_per_block=48),
        "short tasks": machine._replace(tasks_per_worker=7),
        "small Winograd tiles": machine._replace(winograd=2),
        "no Winograd": machine._replace(winograd=0),
        "no pairs": machine._replace(adders=False),
    }
    return [
        default._replace(name=f"kernels, {name}", machine=each) for name, each in machines.items() if each != machine
    ]

"""Recipes: the graph rewrites and compiler flags that make a program fast on a target."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shortrt.compiler.driver.targets import Target
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.targets.table import machine_for

Kind = Literal["onnx", "mlir"]


class Recipe(NamedTuple):
    """One way to compile. `simplify` and `machine` apply to ONNX; with a machine it gets shortrt's kernels."""

    name: str
    flags: tuple[str, ...] = ()
    simplify: bool = False
    machine: Machine | None = None


# `precision` travels as a flag of shortrt's own, and so reaches every key, record and child process that flags do.
BF16 = "--shortrt-precision=bf16"
TRACE = "--iree-flow-trace-dispatch-tensors"  # for a model, shortrt does what it asks

_PLAIN = Recipe("plain")
_SIMPLIFIED = Recipe("simplified", simplify=True)

# Half of a worker's stack. IREE's own limit, a quarter, refuses many fused reductions.
STACK = "--iree-llvmcpu-stack-allocation-limit=65536"
# Generalised products fuse with the transposes after them, and then run several times slower.
_TILED = (STACK, "--iree-opt-data-tiling", "--iree-opt-generalize-matmul=false")
_IM2COL = "--iree-global-opt-use-im2col-for-convs"
_EARLY = "--iree-opt-experimental-early-data-tiling"
# O2 would also drop the assertions that keep dynamic shapes in bounds.
_O2 = ("--iree-opt-level=O2", "--iree-opt-strip-assertions=false")


def default_recipes(target: Target, kind: Kind, flags: Sequence[str] = ()) -> list[Recipe]:
    """The recipes to try in order until one compiles, given the user's own flags."""
    if target.backend != "cpu":
        return [_SIMPLIFIED, _PLAIN] if kind == "onnx" else [_PLAIN]
    if kind == "mlir":
        # Data tiling repacks weights that are not constants on every call or into a second copy, which can cost
        # several times what it gains. Only tuning can tell.
        return [_PLAIN, Recipe("large stack", (STACK,))]
    return [Recipe("kernels", (), True, machine_for(target)._replace(rounds=BF16 in flags)), _PLAIN]


def plain_recipes(target: Target) -> list[Recipe]:
    """The recipes that change a program least, whose results tuning holds the others to."""
    return default_recipes(target, "mlir")


def candidates(target: Target, kind: Kind, flags: Sequence[str] = ()) -> list[Recipe]:
    """What tuning tries besides the default, most promising first."""
    simplify = kind == "onnx"
    if target.backend != "cpu":
        options = {
            "O2": _O2,
            "im2col": (_IM2COL,),
            "aggressive fusion": ("--iree-dispatch-creation-enable-aggressive-fusion",),
            "O2, im2col": (*_O2, _IM2COL),
        }
        return [Recipe(name, each, simplify) for name, each in options.items()]
    options = {
        "tiled": (*_TILED, _IM2COL),
        "tiled early, O2": (*_TILED, _IM2COL, _EARLY, *_O2),
        "O2": (STACK, *_O2),
        "im2col": (STACK, _IM2COL),
    }
    generic = [Recipe(name, each, simplify) for name, each in options.items()]
    default, *_ = default_recipes(target, kind, flags)
    if (machine := default.machine) is None:
        return generic
    machines = {
        "long blocks": machine._replace(rows_per_block=512),
        "short blocks": machine._replace(rows_per_block=48),
        "short tasks": machine._replace(tasks_per_worker=7),
        "small Winograd tiles": machine._replace(winograd=2),
        "no Winograd": machine._replace(winograd=0),
    }
    variants = [default._replace(name=f"kernels, {name}", machine=each) for name, each in machines.items()]
    early = Recipe("kernels, tiled early, O2", options["tiled early, O2"], True, machine)
    tiled = Recipe("kernels, tiled", options["tiled"], True, machine)
    return [*variants[:3], tiled, early, *variants[3:], generic[1]]


def merge_flags(*layers: Sequence[str]) -> tuple[str, ...]:
    """Join lists of flags, where one in a later list replaces those of its name in the earlier ones."""
    merged: list[str] = []
    for layer in layers:
        names = {flag_name(flag) for flag in layer}
        if "iree-hal-target-backends" in names:  # The older way to say the same.
            names.add("iree-hal-target-device")
        if any(name.startswith("iree-vulkan-") for name in names):
            # These have no say over a device that is described in full.
            merged = [re.sub(r'=#hal.device.target<"vulkan".*', "=vulkan", flag) for flag in merged]
        merged = [flag for flag in merged if flag_name(flag) not in names] + list(layer)
    return tuple(merged)


def flag_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]

"""Recipes: the graph rewrites and compiler flags that make a program fast on a target."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shortrt.compiler.driver.targets import Target, numpy_cpu_features
from shortrt.formats.vmfb.cpu import has_feature
from shortrt.kernels.targets.machine import GPU, Machine

Kind = Literal["onnx", "mlir"]


class Recipe(NamedTuple):
    """One way to compile. `simplify` and `machine` apply to ONNX; with a machine it gets shortrt's kernels."""

    name: str
    flags: tuple[str, ...] = ()
    simplify: bool = False
    machine: Machine | None = None


# `precision` travels as a flag of shortrt's own, and so reaches every key, record and child process that flags do.
BF16 = "--shortrt-precision=bf16"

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

_VNNI_512 = r"(cascade|cooper|ice|rocket|tiger)lake.*|.*rapids.*|znver[4-9]"
_AVX512 = rf"x86-64-v4|.*avx512|cannonlake|{_VNNI_512}"
_VNNI = rf"(alder|raptor|meteor|arrow|lunar|panther)lake.*|.*forest|{_VNNI_512}"
_AVX2 = rf"x86-64-v3|haswell|broadwell|skylake|znver[1-3]|{_AVX512}|{_VNNI}"
# The x86 chips, by LLVM's names, that are known to have each extension.
_CHIPS = {
    "sse2": ".*",
    "avx": rf"(sandy|ivy)bridge|{_AVX2}",
    "avx2": _AVX2,
    "avx512bw": _AVX512,
    "vnni": _VNNI,
    "bf16": r"cooperlake|.*rapids.*|znver[4-9]",
}


def default_recipes(target: Target, kind: Kind, flags: Sequence[str] = ()) -> list[Recipe]:
    """The recipes to try in order until one compiles, given the user's own flags."""
    if target.backend != "cpu":
        return [_SIMPLIFIED, _PLAIN] if kind == "onnx" else [_PLAIN]
    if kind == "mlir":
        # Data tiling repacks weights that are not constants on every call or into a second copy, which can cost
        # several times what it gains. Only tuning can tell.
        return [_PLAIN, Recipe("large stack", (STACK,))]
    fallbacks = [_SIMPLIFIED._replace(flags=(STACK,)), _PLAIN]
    if any("demote-f32" in flag for flag in flags):  # the kernels' pointers would still step by four bytes
        return fallbacks
    # Without data tiling, which gives wrong values where it fuses its packing into a reduction.
    return [Recipe("kernels", (STACK,), True, machine_for(target)._replace(rounds=BF16 in flags)), *fallbacks]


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


def machine_for(target: Target) -> Machine:
    if target.backend != "cpu":
        return GPU._replace(index_bits=32 if target.backend == "vulkan" else 64)
    if target.chip == "host":
        has = numpy_cpu_features()
        arm, found = has.get("ASIMD"), {name for name in ("sse2", "avx", "avx2", "avx512bw") if has.get(name.upper())}
        found |= {"vnni"} if has.get("AVX512VNNI") or has_feature("avxvnni") else set()
        found |= {"bf16"} if has_feature("avx512bf16") else set()
    else:
        arm = any("=aarch64" in flag for flag in target.flags)
        found = set() if arm else {name for name, chips in _CHIPS.items() if re.fullmatch(chips, target.chip)}
    features = (*sorted(found), "x86") if "sse2" in found else ()
    if "avx512bw" in found:
        return Machine(lanes=16, registers=32, features=features, masks=True)
    return Machine(lanes=4, registers=32) if arm else Machine(8 if "avx" in found else 4, 16, features=features)

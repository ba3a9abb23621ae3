"""The table of targets: a row for each kind of chip, and how a target finds its row."""

import re
from typing import NamedTuple, Protocol

from shortrt.formats.vmfb.cpu import has_feature, numpy_cpu_features
from shortrt.kernels.targets import matrices
from shortrt.kernels.targets.machine import Instructions, Machine, Workgroups


class Row(NamedTuple):
    machine: Machine
    extensions: tuple[str, ...]  # by which this machine's own CPU is known for one
    chips: str = ""  # a pattern for LLVM's names of the chips that are known to have them
    architecture: str = "x86_64"


def _x86(lanes: int, registers: int, **names: str) -> Machine:
    """`names` are those of its `Instructions`, after the start that all share."""
    instructions = Instructions(pause="llvm.x86.sse2.pause", **{key: f"llvm.x86.{x}" for key, x in names.items()})
    return Machine(lanes, registers, masks=lanes == 16, register_name="xmm", instructions=instructions)


def _arm(**names: str) -> Machine:
    names["pick_bytes"] = "tbl1"
    return Machine(4, 32, instructions=Instructions(**{key: f"llvm.aarch64.neon.{x}" for key, x in names.items()}))


_AVX2 = {
    "short_pairs": "avx2.pmadd.wd",
    "byte_pairs": "avx2.pmadd.ub.sw",
    "byte_signs": "avx2.psign.b",
    "pick_bytes": "avx2.pshuf.b",
}
_AVX512 = {
    "short_pairs": "avx512.pmaddw.d.512",
    "byte_pairs": "avx512.pmaddubs.w.512",
    "pick_bytes": "avx512.pshuf.b.512",
    "pick_words": "avx512.vpermi2var.d.512",
}
_AVX512_VNNI = {**_AVX512, "dot_bytes": "avx512.vpdpbusd.512"}
_AVX512_BF16 = _x86(16, 32, **_AVX512_VNNI, dot_bf16="avx512bf16.dpbf16ps.512")

# A CPU takes the first row that fits it.
CPUS = {
    "Zen 5": Row(_AVX512_BF16._replace(adders=True), ("avx512bw", "avx512bf16", "avxvnni", "sse4a"), r"znver[5-9]"),
    "AVX-512 with bf16": Row(_AVX512_BF16, ("avx512bw", "avx512vnni", "avx512bf16"), r"cooperlake|.*rapids.*|znver4"),
    "AVX-512 with VNNI": Row(
        _x86(16, 32, **_AVX512_VNNI), ("avx512bw", "avx512vnni"), r"(cascade|ice|rocket|tiger)lake.*"
    ),
    "AVX-512": Row(_x86(16, 32, **_AVX512), ("avx512bw",), r"x86-64-v4|.*avx512|cannonlake"),
    "AVX2 with VNNI": Row(
        _x86(8, 16, **_AVX2, dot_bytes="avx512.vpdpbusd.256"),
        ("avx2", "avxvnni"),
        r"(alder|raptor|meteor|arrow|lunar|panther)lake.*|.*forest",
    ),
    "AVX2": Row(_x86(8, 16, **_AVX2), ("avx2",), r"x86-64-v3|haswell|broadwell|skylake|znver[1-3]"),
    "AVX": Row(_x86(8, 16)._replace(float16=False), ("avx",), r"(sandy|ivy)bridge"),
    "SSE2": Row(_x86(4, 16, short_pairs="sse2.pmadd.wd")._replace(whole_numbers=False, float16=False), ("sse2",), ".*"),
    "NEON with i8mm": Row(
        _arm(dot_signed="sdot", square_signed="smmla"),
        ("asimd", "dotprod", "i8mm"),
        r"cortex-(a[57][1-9][05](ae)?|x[2-9]\d*)|neoverse-(n[2-9]|v\d|512tvb).*|apple-(a1[5-9]|m[2-9])|ampere1.*|grace",
        "aarch64",
    ),
    "NEON with dot products": Row(
        _arm(dot_signed="sdot"),
        ("asimd", "dotprod"),
        r"cortex-(a55|a65|a7[5-8]|x1)[a-z]*|neoverse-[ne]1|apple-(a1[34]|m1)",
        "aarch64",
    ),
    "NEON": Row(_arm(wide_products="smull", wide_pairs="saddlp"), ("asimd",), ".*", "aarch64"),
    "any other": Row(Machine(4, 16), (), architecture=""),
}
GPU = Machine(lanes=4, registers=8, gpu=True, whole_numbers=False, float16=False)
_CARD = Workgroups(threads=256, shared_bytes=48 << 10, side=128, subgroup=32, widest=16)
GPUS = {
    # Unless it is told that one workgroup at a time will do, ptxas spills a few registers to make room for one more.
    "cuda": GPU._replace(
        float16=True,
        workgroups=_CARD,
        attributes="nvvm.minctasm = 1 : i32",
        instructions=Instructions(square_root="llvm.sqrt"),
    ),
    "hip": GPU._replace(float16=True, workgroups=_CARD),
    "vulkan": GPU._replace(index_bits=32, most_bytes=2**32 - 1, workgroups=Workgroups(limits_steps=True)),
}
# What a GPU has beyond its back end's row, by the first pattern that fits the name of its chip.
CHIPS = {
    r"sm_75": _CARD._replace(matrix=matrices.TURING),
    r"sm_([89]\d|1\d\d)[af]?": _CARD._replace(matrix=matrices.AMPERE),
    r"gfx908": _CARD._replace(subgroup=64, matrix=matrices.CDNA1),
    r"gfx9(0a|4[012]|50)": _CARD._replace(subgroup=64, matrix=matrices.CDNA2),
    r"gfx11[05]\d": _CARD._replace(matrix=matrices.RDNA3, is_cramped=True),
    r"gfx120\d": _CARD._replace(matrix=matrices.RDNA4),
}
MOST_BYTES = "shortrt.most_bytes"  # in the description of a device that has a lower limit


class Target(Protocol):
    """As the compiler's driver resolves it."""

    @property
    def backend(self) -> str: ...

    @property
    def chip(self) -> str: ...

    @property
    def flags(self) -> tuple[str, ...]: ...


def machine_for(target: Target) -> Machine:
    if target.backend != "cpu":
        return _gpu(target)
    if target.chip == "host":
        return next(row.machine for row in CPUS.values() if all(map(_host_has, row.extensions)))
    triple = re.search(r"target-triple=(\w+)", " ".join(target.flags))
    rows = (row for row in CPUS.values() if triple and row.architecture == triple[1])
    return next((row for row in rows if re.fullmatch(row.chips, target.chip)), CPUS["any other"]).machine


def _gpu(target: Target) -> Machine:
    machine, flags = GPUS[target.backend], " ".join(target.flags)
    assert machine.workgroups
    if target.backend != "vulkan":
        named = re.search(r"--iree-(?:cuda|rocm)-target=(\w+)", flags)
        found = (groups for chips, groups in CHIPS.items() if named and re.fullmatch(chips, named[1]))
        # The width of an unknown AMD chip's subgroups is unknown too.
        return machine._replace(workgroups=next(found, _CARD._replace(subgroup=32 * (target.backend == "cuda"))))

    def stated(name: str, default: int) -> int:
        return int(limit[1]) if (limit := re.search(rf"{name} = (\d+)", flags)) else default

    groups = machine.workgroups
    threads = stated("max_thread_count_per_workgroup", groups.threads)
    groups = groups._replace(
        threads=_CARD.threads if threads >= _CARD.threads else groups.threads,
        shared_bytes=min(stated("max_workgroup_memory_bytes", groups.shared_bytes), 32 << 10),
    )
    return machine._replace(most_bytes=stated(MOST_BYTES, machine.most_bytes), workgroups=groups)


def _host_has(extension: str) -> bool:
    """NumPy asks the CPU itself, as LLVM does, but knows fewer extensions than the system."""
    return numpy_cpu_features().get(extension.upper(), has_feature(extension))

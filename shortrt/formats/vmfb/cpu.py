"""What this machine's CPU can run, in the words that a .vmfb uses."""

import functools
import importlib
import platform
from collections.abc import Iterable

_ARCHITECTURES = {"amd64": "x86_64", "aarch64": "arm_64", "arm64": "arm_64", "riscv64": "riscv_64", "i686": "x86_32"}

# LLVM's names for the extensions whose instructions it emits unasked in compute kernels, and Linux's names for them.
# The rest (xsave, pku, rdpid...) never appear in a kernel, and virtual machines often hide them.
_SAME_NAME = """ssse3 sse4a avx avx2 fma fma4 xop f16c bmi2 tbm movbe popcnt adx gfni pclmul vpclmulqdq avx512f avx512cd
    avx512vl avx512dq avx512bw avx512ifma avx512vbmi sve sve2 sve2p1 sme sme2 i8mm bf16"""
_LINUX_NAMES = {
    **{name: name for name in _SAME_NAME.split()},
    **{f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")},
    **{f"amx-{name}": f"amx_{name}" for name in ("tile", "int8", "bf16")},
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "pclmul": "pclmulqdq",
    "avxvnni": "avx_vnni",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm",
    "rdm": "asimdrdm",
    "complxnum": "fcma",
    "lse": "atomics",
    "f32mm": "svef32mm",
    "f64mm": "svef64mm",
}
# Linux lists none of these, so each is judged by an extension that every CPU which has it also has.
_IMPLIED = {"avxifma": "avxvnni", "avxvnniint8": "avxvnni", "avxvnniint16": "avxvnni", "avx10.2": "avx512fp16"}
_NUMPY_NAMES = {"dotprod": "ASIMDDP", "fullfp16": "ASIMDHP", "fp16fml": "ASIMDFHM", "fma": "FMA3"}


def host_architecture() -> str:
    """This machine's architecture as an executable format ends: `x86_64`, `arm_64`."""
    machine = platform.machine().lower()
    return _ARCHITECTURES.get(machine, machine)


def missing_features(features: Iterable[str]) -> list[str]:
    """Those of LLVM's `features` that this CPU is known to lack."""
    known = _host_features()
    return [name for name in features if not known.get(_IMPLIED.get(name, name), True)]


def has_feature(name: str) -> bool:
    """Whether this CPU is known to have one of them."""
    return _host_features().get(name, False)


@functools.cache
def _host_features() -> dict[str, bool]:
    try:
        with open("/proc/cpuinfo") as file:
            line = next(line for line in file if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return _features_from_numpy()
    flags = set(line.partition(":")[2].split())
    return {name: flag in flags for name, flag in _LINUX_NAMES.items()}


def numpy_cpu_features() -> dict[str, bool]:
    return dict(getattr(importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {}))


def _features_from_numpy() -> dict[str, bool]:
    """NumPy probes the vector extensions on every system, though it knows fewer of them."""
    probed = numpy_cpu_features()
    names = {name: _NUMPY_NAMES.get(name, name.replace(".", "").upper()) for name in _LINUX_NAMES}
    return {name: probed[theirs] for name, theirs in names.items() if theirs in probed}

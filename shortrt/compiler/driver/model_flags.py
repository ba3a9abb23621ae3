"""The compiler flags that a model takes.

IREE sees only a model's kernels and its host program. It would ignore a flag that steers its pipeline for tensors, so
every flag of IREE's that is not known to work is refused.
"""

import re
from collections.abc import Sequence

from shortrt.compiler.driver.flags import TRACE, flag_name, merge_flags
from shortrt.compiler.driver.targets import Target, resolve_target
from shortrt.errors import CompileError

_WORKING = re.compile(
    r"""iree-(
        opt-level
        | flow-trace-dispatch-tensors
        | hal-dump-executable-(files|sources|intermediates|binaries)-to
        | hal-executable-debug-level
        | llvmcpu-target-(cpu|cpu-features|triple|abi|float-abi|data-layout)
        | llvmcpu-(loop-[a-z]+|slp-vectorization|debug-symbols)
        | llvmcpu-(link-embedded|[a-z]+-linker-path|keep-linker-artifacts)
        | (cuda|rocm|vulkan)-target(-features)?
        | cuda-use-ptxas(-from|-params)?
        | rocm-(bc-dir|container-type|emit-debug-info|llvm-[a-z-]+)
    )""",
    re.VERBOSE,
)
# Values with which a flag asks for what every model gets anyway.
_GRANTED = re.compile(
    r"""iree-(
        input-(de|pro)mote-[\w-]+=false
        | opt-strip-assertions=false
        | execution-model=async-external
        | vm-emit-polyglot-zip=true
        | vm-bytecode-module-strip-source-map=true
    )""",
    re.VERBOSE,
)
_CHOOSES_DEVICE = re.compile(r"iree-hal-(target-device|target-backends|local-target-device-backends)")
_DEVICE_NAMES = {
    "cpu": ("local", "llvm-cpu"),
    "cuda": ("cuda",),
    "hip": ("hip", "rocm"),
    "vulkan": ("vulkan", "vulkan-spirv"),
}
_BOOLEANS = {"": "true", "1": "true", "0": "false"}
_REMEDIES = {
    _CHOOSES_DEVICE.pattern: "Name the device or the chip as the target instead, such as cuda:sm_90.",
    r"demote|promote|precision": 'Convert the model\'s types before you export it, or pass precision="bf16".',
    r"parameter": "Leave it out. A model's weights lie in its .vmfb, which load(..., mmap=True) maps.",
    r"trace|break|instrument": "Use `shortrt trace` to see each dispatch's tensors.",
    r"dump|benchmark|listing": "Use --iree-hal-dump-executable-files-to, `shortrt inspect` or `shortrt bench`.",
    r"": "Leave it out, since shortrt fuses and schedules a model itself. tune=True tries other schedules.",
}


def check_model_flags(flags: Sequence[str], target: Target, name: str) -> None:
    """Raise for the first flag that would have no effect on the model of this name."""
    for flag in flags:
        if not _works(flag, target):
            remedy = next(text for pattern, text in _REMEDIES.items() if re.search(pattern, flag_name(flag)))
            raise CompileError(
                f"The flag {flag} does not apply to {name}: of a model, IREE compiles only the kernels.\n{remedy}"
            )


def _works(flag: str, target: Target) -> bool:
    name = flag_name(flag)
    if _CHOOSES_DEVICE.fullmatch(name):
        return _value(flag) in _DEVICE_NAMES[target.backend]
    is_llvms = not name.startswith("iree-")  # or MLIR's. The compiler refuses one that it does not know.
    return is_llvms or bool(_WORKING.fullmatch(name) or _GRANTED.fullmatch(f"{name}={_value(flag)}"))


def _value(flag: str) -> str:
    value = flag.partition("=")[2].lower()
    return _BOOLEANS.get(value, value)


def asks_for_traces(flags: Sequence[str]) -> bool:
    return any(flag_name(flag) == flag_name(TRACE) and _value(flag) == "true" for flag in flags)


def kernel_target(target: Target, flags: Sequence[str]) -> Target:
    """What kernels must be written for, where flags name another chip than the target does."""
    merged = merge_flags(target.flags, flags)
    if target.backend != "cpu" or not any(flag_name(flag).startswith("iree-llvmcpu-target-") for flag in flags):
        return target._replace(flags=merged)
    values = {flag_name(flag).removeprefix("iree-llvmcpu-target-"): _value(flag) for flag in merged}
    chip, architecture = values.get("cpu", "generic"), values.get("triple", "").partition("-")[0]
    if re.search(r"(^|,)\s*-", values.get("cpu-features", "")):  # Others go with a feature that is taken away.
        chip = "generic"
    if architecture in ("", "x86_64"):
        return resolve_target(f"cpu:{'x86-64' if architecture and chip == 'generic' else chip}")
    if architecture in ("aarch64", "arm64"):
        return resolve_target(f"cpu:{'aarch64' if chip == 'generic' else chip}")
    return target._replace(chip=chip, flags=merged)

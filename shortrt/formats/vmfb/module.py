"""What a .vmfb holds and needs, read without running it.

IREE loads a module for CPU features that the machine lacks and then dies with SIGILL, and crashes on some damaged
files, so every load comes through here first.
"""

import json
import re
import struct
from fnmatch import fnmatchcase
from typing import NamedTuple

from shortrt.errors import LoadError
from shortrt.formats.vmfb import cpu as vmfb_cpu
from shortrt.formats.vmfb.container import Bytes, Container, Damaged, NotAModule, Table, Truncated
from shortrt.formats.vmfb.parameters import Parameter, find_parameters

__all__ = [
    "ExecutableTarget",
    "ExportedFunction",
    "ModuleInfo",
    "Parameter",
    "is_vmfb",
    "read_info",
    "why_not_runnable",
]

# What the IREE runtime that pyproject.toml admits can run. The bindings do not report either.
BYTECODE_VERSION = (17, 0)
HAL_VERSION = 7

SEED = "__seed"  # the function of a model that sets where its random numbers start
FAULTS = "__faults"  # the one that gives the status buffer of its newest call
RECYCLE = "__recycle"  # the one that takes an allocator for its large results
KEEP = "__keep"  # the one that takes a list, in which its next call keeps its command buffers
REPLAY = "__replay"  # the one that runs such a command buffer again, and waits for it
STATE, ADOPT = "__state", "__adopt"  # and those that give the memory of its state, and take another context's
# On a GPU: those that have its next call only record, tell how much memory the recording holds, and queue it.
PREPARE, FOOTPRINT, QUEUE_REPLAY = "__prepare", "__footprint", "__queue_replay"
_HIDDEN = ("__init", "__deinit", SEED, FAULTS, RECYCLE, KEEP, REPLAY, STATE, ADOPT, PREPARE, FOOTPRINT, QUEUE_REPLAY)

# Fields of IREE's BytecodeModuleDef table.
_NAME, _DEPENDENCIES, _IMPORTS, _EXPORTS, _SIGNATURES, _VERSION, _BYTECODE = 0, 5, 6, 7, 8, 13, 14
_OPTIONAL = 2
# The start of a SPIR-V module whose list of capabilities has one of GroupNonUniform and its seven kinds.
_USES_SUBGROUPS = re.compile(rb"\x03\x02\x23\x07.{16}(?:\x11\0\x02\0.{4})*?\x11\0\x02\0[\x3d-\x44]\0\0\0", re.DOTALL)
_RECOMPILE = "Compile it again from its source with `shortrt compile`"


class ExportedFunction(NamedTuple):
    name: str
    calling_convention: str
    reflection: dict[str, str]

    @property
    def fenced(self) -> bool:
        """Whether its last two arguments are a fence to wait for and one to signal."""
        return self.name.endswith("$async") or self.reflection.get("iree.abi.model") == "coarse-fences"


class ExecutableTarget(NamedTuple):
    """One kind of device that a module has kernels for."""

    device: str  # local, vulkan, hip, cuda
    backend: str  # llvm-cpu, vmvx, vulkan-spirv, rocm, cuda
    format: str  # embedded-elf-x86_64, vulkan-spirv-fb...
    architecture: str  # x86_64, arm_64, gfx942, sm_90; empty for portable code
    cpu: str
    cpu_features: tuple[str, ...]
    subgroup_sizes: tuple[int, ...] = ()  # of the Vulkan devices that compute it right; empty if all do
    emulated_widths: tuple[int, ...] = ()  # in bits, of the elements that it reaches through 32-bit words
    workgroup: tuple[int, ...] = ()  # the most threads and shared bytes that a model's kernels use on Vulkan

    def __str__(self) -> str:
        chip = " ".join(filter(None, (self.architecture, self.cpu))) or self.backend
        return f"{'cpu' if self.device == 'local' else self.device} ({chip})"


class ModuleInfo(NamedTuple):
    """The facts of one .vmfb. `functions` leaves out the initialisers, and those that only shortrt calls."""

    name: str
    source: str  # the file's name, for messages
    nbytes: int
    bytecode_version: tuple[int, int]
    functions: tuple[ExportedFunction, ...]
    modules: tuple[str, ...]  # that must be loaded before it: hal, io_parameters, the user's own
    imports: tuple[str, ...]  # `module.function`, optional ones included
    targets: tuple[ExecutableTarget, ...]
    parameters: tuple[Parameter, ...]
    set_seed: ExportedFunction | None = None


def is_vmfb(head: bytes) -> bool:
    """Whether a file that begins with `head` (64 bytes are enough) is meant to be a .vmfb."""
    return head[8:12] == b"IREE" or (head[:4] == b"PK\x03\x04" and head[30:39] == b"module.fb")


def read_info(data: Bytes, name: str, check_weights: bool = False) -> ModuleInfo:
    """Describe the .vmfb in `data`, which messages call `name`. Keeps no reference to it."""
    if not len(data):
        raise LoadError(f"{name} is empty, so whatever wrote it did not finish.\n{_RECOMPILE}.")
    try:
        return _read(data, name, check_weights)
    except NotAModule:
        problem = f"is not a .vmfb: {_guess_kind(bytes(data[:512]))}"
    except Truncated:
        problem = f"is truncated: it ends after {len(data):,} bytes.\nCopy it again, or compile it again"
    except (Damaged, struct.error, OverflowError) as error:
        reason = error if isinstance(error, Damaged) else "it points outside itself"
        problem = f"is damaged: {reason}.\nCopy it again, or compile it again"
    raise LoadError(f"{name} {problem}.")


def why_not_runnable(
    info: ModuleInfo, driver: str, subgroup_size: int | None = None, workgroup: tuple[int, ...] = ()
) -> str | None:
    """Why a module cannot run on this machine with `driver`, and what to do. None if nothing is against it.

    `workgroup` has the device's most threads and shared bytes.
    """
    if not info.targets:
        return None
    device = "local" if driver.startswith("local") else driver
    matching = [target for target in info.targets if fnmatchcase(device, f"{target.device}*")]
    if not matching:
        theirs = info.targets[0].device
        return (
            f"{info.source} was compiled for {' and '.join(map(str, info.targets))}, so it cannot run on {driver}.\n"
            f"Use the device {'local-task' if theirs == 'local' else theirs!r}, "
            f"or compile it again with `shortrt compile --target={driver}`."
        )
    if "hal.executable.create" not in info.imports:
        return None
    if device != "local":
        return _why_not_in_subgroups(info, matching, subgroup_size) or _why_not_in_workgroups(info, matching, workgroup)
    # IREE takes the first kernels in a format that it can load, whatever CPU features they use.
    host = vmfb_cpu.host_architecture()
    chosen = next((target for target in matching if target.architecture in ("", host)), None)
    if chosen is None:
        theirs = " and ".join(target.architecture for target in matching)
        return f"{info.source} holds {theirs} code, but this machine is {host}.\n{_RECOMPILE} on this machine."
    if missing := vmfb_cpu.missing_features(chosen.cpu_features):
        return (
            f"{info.source} was compiled for the CPU {chosen.cpu!r} and uses features that this one lacks: "
            f"{', '.join(missing)}.\n{_RECOMPILE} on this machine, or for a baseline such as --target=cpu:x86-64-v3."
        )
    return None


def _why_not_in_subgroups(info: ModuleInfo, targets: list[ExecutableTarget], size: int | None) -> str | None:
    """IREE does not ask the device for the size that the code assumes, and then sums the wrong lanes."""
    for target in targets:
        if size and target.subgroup_sizes and size not in target.subgroup_sizes:
            return (
                f"{info.source} was compiled for {target} with a subgroup size of "
                f"{' or '.join(map(str, target.subgroup_sizes))}, but this device's is {size}.\n"
                f"{_RECOMPILE} on this machine, with --target=vulkan."
            )
    return None


def _why_not_in_workgroups(info: ModuleInfo, targets: list[ExecutableTarget], limits: tuple[int, ...]) -> str | None:
    """A driver need not notice that a shader asks for too much."""
    for target in targets:
        for needed, most, unit in zip(target.workgroup, limits, ("threads", "bytes of shared memory"), strict=False):
            if needed > most:
                return (
                    f"{info.source} has workgroups with {needed:,} {unit}, but this device allows {most:,}.\n"
                    f"{_RECOMPILE} on this machine, with --target=vulkan."
                )
    return None


def _read(data: Bytes, name: str, check_weights: bool) -> ModuleInfo:
    container = Container(data, weights=check_weights)
    root = container.root
    version = divmod(root.number(_VERSION), 1 << 16)
    if version[0] != BYTECODE_VERSION[0] or version > BYTECODE_VERSION:
        raise _other_version(name, "bytecode", version, BYTECODE_VERSION)
    required = {item.text(0): item.number(1) for item in root.tables(_DEPENDENCIES) if not item.number(2) & _OPTIONAL}
    if required.get("hal", 0) > HAL_VERSION:
        raise _other_version(name, "HAL", (required["hal"],), (HAL_VERSION,))
    imports = tuple(item.text(0) for item in root.tables(_IMPORTS))
    exported = [_function(root, item) for item in root.tables(_EXPORTS)]
    set_seed = next((function for function in exported if function.name == SEED), None)
    functions = tuple(function for function in exported if function.name not in _HIDDEN)
    bytecode = root.blob(_BYTECODE)
    parameters = _declared_parameters(functions) or find_parameters(container, bytecode, imports)
    targets = _targets(bytecode, data)
    return ModuleInfo(
        root.text(_NAME), name, len(data), version, functions, tuple(required), imports, targets, parameters, set_seed
    )


def _other_version(name: str, what: str, found: tuple[int, ...], ours: tuple[int, ...]) -> LoadError:
    found_text, ours_text = (".".join(map(str, version)) for version in (found, ours))
    return LoadError(
        f"{name} comes from {'an older' if found < ours else 'a newer'} IREE compiler: it needs {what} version "
        f"{found_text}, and this runtime has {ours_text}.\n{_RECOMPILE}."
    )


def _function(root: Table, export: Table) -> ExportedFunction:
    signature = root.table(_SIGNATURES, export.number(1))
    reflection = {item.text(0): item.text(1) for item in signature.tables(1)}
    return ExportedFunction(export.text(0), signature.text(0), reflection)


def _declared_parameters(functions: tuple[ExportedFunction, ...]) -> tuple[Parameter, ...]:
    """The list that shortrt's compiler gives every function, if it is there and in a form that this version knows."""
    text = next((found for f in functions if (found := f.reflection.get("shortrt.signature"))), "{}")
    try:
        signature = json.loads(text)
        items = signature["parameters"] if signature["version"] == 1 else ()
        return tuple(Parameter(item["scope"], item["key"], item["nbytes"], item["type"]) for item in items)
    except (ValueError, KeyError, TypeError):
        return ()


def _targets(bytecode: bytes, data: Bytes) -> tuple[ExecutableTarget, ...]:
    """The only record of a module's targets is the message with which it fails when it finds no device."""
    targets = []
    at = 0
    while (at := bytecode.find(b"HAL device `", at + 1)) >= 2:
        length = struct.unpack_from("<H", bytecode, at - 2)[0]
        message = bytecode[at : at + length].decode(errors="replace")
        for described in message.split('#hal.device.target<"')[1:]:
            device, *executables = described.split("#hal.executable.target<")
            targets += [_target(device.partition('"')[0], text, data) for text in executables]
    return tuple(dict.fromkeys(targets))


def _target(device: str, text: str, data: Bytes) -> ExecutableTarget:
    backend, format_ = [*text.split('"')[1:4:2], "", ""][:2]
    settings = dict(re.findall(r'\b(cpu|cpu_features|arch|target_arch) = "([^"]*)"', text))
    # A feature can be listed twice, and its last sign holds.
    enabled = {item[1:]: item[0] == "+" for item in settings.get("cpu_features", "").split(",") if item}
    gpu = settings.get("arch", settings.get("target_arch", ""))
    architecture = format_.rpartition("-")[2] if backend == "llvm-cpu" else gpu
    features = tuple(feature for feature, on in enabled.items() if on)
    target = ExecutableTarget(device, backend, format_, architecture, settings.get("cpu", ""), features)
    if device != "vulkan":
        return target
    needs = re.search(r"with workgroups of (\d+) threads and (\d+) bytes", text)
    return target._replace(
        subgroup_sizes=_subgroup_sizes(text, data),
        emulated_widths=_emulated_widths(text),
        workgroup=tuple(map(int, needs.groups())) if needs else (),
    )


def _emulated_widths(target: str) -> tuple[int, ...]:
    stored = re.search(r"\bstorage =\s+([\w|]+)", target)
    return tuple(bits for bits in (8, 16) if stored and f"b{bits}" not in stored[1].split("|"))


def _subgroup_sizes(target: str, data: Bytes) -> tuple[int, ...]:
    listed = re.search(r"subgroup_size_choices = \[([^]]*)", target)
    if not listed or re.search(r"\bsubgroup =\s+none", target):  # as in IREE's default target, which is portable
        return ()
    choices = tuple(map(int, re.findall(r"\d+", listed[1])))
    # Where a family has several sizes, code that works across lanes is written for the first.
    return choices[:1] if len(choices) > 1 and _USES_SUBGROUPS.search(data) else choices


def _guess_kind(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer.\nFetch the file itself with `git lfs pull`"
    if head.startswith(b"ML\xefR") or re.search(rb"\b(module|func\.func|util\.func)\b", head):
        return "it looks like MLIR.\nName it .mlir, so that it is compiled"
    if head.startswith((b"IRPA", b"GGUF")) or head[8:10] == b'{"':
        return "it is a parameter archive.\nPass it as the parameters of a program"
    if head.startswith(b"\x93NUMPY"):
        return "it is a NumPy array.\nPass it as an input of a program"
    return f"it begins with {head[:8]!r}.\nMake one from MLIR or ONNX with `shortrt compile`"

"""IREE's compiler as a model needs it: for the code of kernels, and for the bytecode of a host program."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from shortrt.compiler.backend import library
from shortrt.compiler.backend.library import Batch
from shortrt.compiler.driver import cache
from shortrt.compiler.driver.building import compiler_version, flag_digests, own_code
from shortrt.compiler.driver.fingerprints import digest
from shortrt.compiler.driver.flags import flag_name, merge_flags
from shortrt.compiler.driver.targets import Target
from shortrt.kernels.language import executables
from shortrt.kernels.language.executables import Function, as_executable

if TYPE_CHECKING:
    from shortrt.compiler.driver.pipeline import Pipeline

_OWN_FLAGS = (
    "--iree-hal-link-executables=false",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-llvmcpu-link-ukernel-bitcode=false",
    "--iree-vm-bytecode-module-strip-source-map",
)
# A CPU's kernels are already vectors and loops, and IREE's own passes would take as long again to find that out.
_TO_LLVM = "func.func(cse,convert-scf-to-cf),iree-convert-to-llvm,reconcile-unrealized-casts"
# The host program is already as short as it gets, so it takes only the passes without which it cannot be written out.
_TO_BYTECODE = (
    "vm.module(iree-vm-hoist-inlined-rodata,iree-vm-global-initialization,iree-vm-annotate-functions,"
    "iree-vm-convert-to-yieldable-calls,iree-vm-materialize-ref-discards)"
)


def _suffix(name: str) -> str:
    """The first word of a name says what the entry holds."""
    return "." + name.partition(" ")[0]


class Toolchain:
    """The compiler is imported only if something is not in the cache."""

    def __init__(self, target: Target, flags: tuple[str, ...], announce: Callable[[str], None]) -> None:
        self._target, self._flags, self._announce = target, flags, announce
        self._is_cached = not any("dump" in flag_name(flag) for flag in flags)
        # A kernel's name stands for the code that wrote it. This is the code that compiles and stores it.
        code = own_code("mlir"), [digest(Path(str(module.__file__))) for module in (library, executables)]
        facts = compiler_version(), code, target, flags, flag_digests(flags, digest)
        self._identity = repr(facts)

    def _key(self, name: str) -> str:
        return digest(f"{self._identity} {name}".encode())

    def find(self, name: str) -> bytes | None:
        return cache.read(self._key(name), _suffix(name)) if self._is_cached else None

    def holds(self, name: str) -> bool:
        return (cache.folder() / self._key(name)).is_dir()

    def store(self, name: str, data: bytes) -> None:
        if self._is_cached:
            cache.offer(self._key(name), data, _suffix(name))

    def claim(self, name: str) -> AbstractContextManager[None]:
        return cache.claim(self._key(name))

    @cached_property
    def _new_pipeline(self) -> Callable[[], "Pipeline"]:
        from shortrt.compiler.driver.pipeline import Pipeline, set_flags

        self._announce("reading flags")
        set_flags(merge_flags(_OWN_FLAGS, self._flags))
        return Pipeline

    def compile_kernels(self, groups: Sequence[Sequence[Function]]) -> list[Batch]:
        from iree.compiler import ir

        from shortrt.compiler import irtools
        from shortrt.compiler.mlir.repairs.vulkan.integers import emulate_integers
        from shortrt.compiler.mlir.repairs.vulkan.matrices import withhold_cooperative_matrices
        from shortrt.compiler.mlir.repairs.vulkan.version import stamp_shaders

        pipeline = self._new_pipeline()
        self._announce("generating code")
        # IREE gives all functions of a shader one block of constants, and each function of a CUDA module the shared
        # memory of them all.
        if self._target.backend != "cpu":
            groups = [[function] for group in groups for function in group]
        text = "\n".join(as_executable(f"kernels{at}", group) for at, group in enumerate(groups))
        with pipeline.context, ir.Location.unknown():
            module = pipeline.parse(text.encode(), "kernels", text=True, reached="stream")
            pipeline.advance("executable-sources")
            (device,) = [op.attributes["initial_value"] for op in irtools.children(module) if op.name == "util.global"]
            if self._target.backend == "cpu":
                passes = f"hal.executable(hal.executable.variant(builtin.module({_TO_LLVM})))"
                pipeline.run(passes, completes="executable-targets")
            elif self._target.backend == "vulkan":
                withhold_cooperative_matrices(module)
                emulate_integers(module)
                pipeline.advance("executable-targets")
                stamp_shaders(module)
            pipeline.advance("hal")
            batches = []
            for at, group in enumerate(groups):
                binary, *_ = irtools.children(ir.SymbolTable(module)[f"kernels{at}"].operation)
                code, kind = bytes(memoryview(binary.attributes["data"])), binary.attributes["format"].value
                batches.append(Batch([function.name for function in group], kind, str(device), code))
        return batches

    def compile_program(self, text: str) -> bytes:
        name = f"program {digest(text.encode())}"
        if (compiled := self.find(name)) is None:
            pipeline = self._new_pipeline()
            self._announce("generating code")
            pipeline.parse(text.encode(), "program", text=True)
            pipeline.run(_TO_BYTECODE)
            self.store(name, compiled := pipeline.serialize())
        return compiled

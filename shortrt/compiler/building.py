"""Finding a compiled program in the cache, or having it compiled."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache as memoize
from importlib.util import find_spec
from pathlib import Path

from shortrt.compiler import cache
from shortrt.compiler.fingerprints import digest
from shortrt.compiler.recipes import Kind, Recipe, default_recipes
from shortrt.compiler.sources import Source, open_source
from shortrt.compiler.targets import Target, host_cpu
from shortrt.errors import ArgumentError, CompileError

Shapes = dict[str, tuple[int, ...]]

# IREE narrows f64 unless told otherwise.
_EXACT = ("--iree-input-demote-f64-to-f32=false", "--iree-input-demote-i64-to-i32=false")


class CompilerMissing(CompileError):
    """The program is not in the cache, and there is no compiler to make it."""


def build(
    source: os.PathLike[str] | str | bytes,
    target: Target,
    *,
    flags: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    recipe: Recipe | None = None,
    cached_only: bool = False,
) -> Path:
    """The .vmfb in the cache for a file, MLIR text or bytes, compiled now if it is not there.

    Without a `recipe`, the target's default ones are tried in order until one compiles. With `cached_only`,
    behave as if there were no compiler.
    """
    opened, flags = open_source(source), _checked_flags(flags)
    recipes = [recipe] if recipe else default_recipes(target, _kind(opened), flags)
    return _cached(opened, target, flags, _checked_shapes(shapes), recipes, cached_only)


def request_key(
    source: os.PathLike[str] | str | bytes,
    target: Target,
    *,
    flags: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> str:
    """A digest of what is asked of `build`, whichever shortrt and compiler then do it."""
    return _request(open_source(source), target, _checked_flags(flags), _checked_shapes(shapes))


def build_vm(text: str) -> Path:
    """The .vmfb in the cache for a module in the `vm` dialect, which runs on any device."""
    return _cached(open_source(text), None, (), {}, [Recipe("vm")], False)


def _request(source: Source, target: Target | None, flags: tuple[str, ...], shapes: Shapes) -> str:
    try:
        contents = _source_digests(source), _flag_digests(flags)
    except OSError as error:
        raise CompileError(f"Cannot read {error.filename}, which {source.name} needs: {error.strerror}.") from None
    return digest(repr((contents, target, flags, sorted(shapes.items()))).encode())


def _key(source: Source, target: Target | None, flags: tuple[str, ...], shapes: Shapes, recipes: list[Recipe]) -> str:
    tools = _compiler_version(), _own_code(_kind(source))
    return digest(repr((tools, _request(source, target, flags, shapes), recipes)).encode())


def _cached(
    source: Source,
    target: Target | None,
    flags: tuple[str, ...],
    shapes: Shapes,
    recipes: list[Recipe],
    cached_only: bool,
) -> Path:
    # Whoever asks for dumps wants the compiler to run.
    reuse = not any("dump" in _name(flag) for flag in flags)
    for _ in range(3):
        key = _key(source, target, flags, shapes, recipes)
        if reuse and (entry := cache.find(key)):
            return entry
        if cached_only or find_spec("iree.compiler") is None:
            raise CompilerMissing(
                f"{source.name} is not in the cache for this target, and IREE's compiler is not installed.\n"
                "Install it with: pip install iree-base-compiler, or load a .vmfb that was compiled elsewhere."
            )
        if target and target.host not in ("", host_cpu()):
            raise ArgumentError("This target is the CPU of another machine.\nName the chip, as in cpu:x86-64-v3.")
        with cache.claim(key):
            if reuse and (entry := cache.find(key)):
                return entry
            program = _compile(source, target, flags, shapes, recipes)
            # If a file was saved meanwhile, there is no telling which version was compiled.
            if _key(source, target, flags, shapes, recipes) == key:
                return cache.store(key, program)
    raise CompileError(
        f"{source.name}, or a file that it or a flag names, changes each time it is compiled.\nCompile a copy of it."
    )


def _compile(
    source: Source, target: Target | None, flags: tuple[str, ...], shapes: Shapes, recipes: list[Recipe]
) -> bytes:
    """Compile with the first recipe that works."""
    import logging

    from shortrt.compiler.jobs import Job, RecipeFailed
    from shortrt.compiler.process import run

    log = logging.getLogger("shortrt")
    ours = [*target.flags, *_EXACT] if target else []
    if target and target.fenced:
        ours.append("--iree-execution-model=async-external")

    failures: list[tuple[str, RecipeFailed]] = []
    for recipe in recipes:
        try:
            program = run(Job(source, target, merge_flags(ours, recipe.flags, flags), shapes, recipe))
        except RecipeFailed as error:
            failures.append((recipe.name, error))
            log.debug("With the recipe %r: %s", recipe.name, error)
            continue
        # A source that no recipe compiles gets its error alone.
        if failures:
            failed = " or ".join(repr(name) for name, _ in failures)
            log.warning("%s does not compile with the recipe %s, so it uses %r.", source.name, failed, recipe.name)
        log.info("Compiled %s with the recipe %r.", source.name, recipe.name)
        return program
    raise CompileError(*failures[-1][1].args)


def merge_flags(*layers: Sequence[str]) -> tuple[str, ...]:
    """Join lists of flags, where one in a later list replaces those of its name in the earlier ones."""
    merged: list[str] = []
    for layer in layers:
        names = {_name(flag) for flag in layer}
        if "iree-hal-target-backends" in names:  # The older way to say the same.
            names.add("iree-hal-target-device")
        if any(name.startswith("iree-vulkan-") for name in names):
            # These have no say over a device that is described in full.
            merged = [re.sub(r'=#hal.device.target<"vulkan".*', "=vulkan", flag) for flag in merged]
        merged = [flag for flag in merged if _name(flag) not in names] + list(layer)
    return tuple(merged)


def _name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]


def _kind(source: Source) -> Kind:
    return "onnx" if source.form == "onnx" else "mlir"


def _checked_flags(flags: Iterable[str]) -> tuple[str, ...]:
    checked = tuple(flags) if isinstance(flags, Iterable) and not isinstance(flags, str) else None
    if checked is None or not all(isinstance(flag, str) and flag.startswith("-") for flag in checked):
        raise ArgumentError(
            f"flags must be a list of iree-compile flags, each written --name or --name=value, but got {flags!r}.\n"
            'For example: flags=["--iree-opt-level=O2"]'
        )
    return checked


def _checked_shapes(shapes: Mapping[str, Sequence[int]] | None) -> Shapes:
    try:
        checked = {name: tuple(map(operator.index, shape)) for name, shape in (shapes or {}).items()}
        if all(isinstance(name, str) and min(shape, default=0) >= 0 for name, shape in checked.items()):
            return checked
    except (AttributeError, TypeError):
        pass
    raise ArgumentError(
        f"shapes must map input names to sizes that are integers and not negative, but got {shapes!r}.\n"
        'For example: shapes={"input_ids": (1, 128)}'
    )


def _source_digests(source: Source) -> list[str]:
    if isinstance(source.content, bytes):
        return [digest(source.content)]
    own = cache.file_digest(source.content)
    if source.form != "onnx":
        return [own]
    from shortrt.compiler.onnx_external import source_files

    return [own, *map(cache.file_digest, source_files(source.content))]


def _flag_digests(flags: tuple[str, ...]) -> list[str]:
    """The contents of the files that flags name, such as a tuning spec, also inside a pass pipeline."""
    digests = []
    for flag in flags:
        value = flag.partition("=")[2]
        if "dump" in _name(flag):  # Written, not read.
            continue
        for word in dict.fromkeys([value, *re.split(r"[\s,=@{}()\"']+", value)]):
            if os.path.isfile(word):
                digests.append(cache.file_digest(Path(word)))
    return digests


@memoize
def _compiler_version() -> str:
    """The compiler's version, read without importing it.

    The two IREE packages are released together, so the runtime's stands in where there is no compiler.
    """
    spec = find_spec("iree")
    for package in ("compiler", "_runtime_libs"):
        for root in spec.submodule_search_locations or () if spec else ():
            try:
                text = Path(root, package, "version.py").read_text()
            except OSError:
                continue
            return " ".join(line for line in text.splitlines() if line.startswith(("VERSION", "REVISIONS")))
    return "unknown"


@memoize
def _own_code(kind: Kind) -> str:
    """A digest of the part of shortrt that shapes a compiled program, so that changing it outdates the cache."""
    here = os.path.dirname(__file__)
    names = [name for name in os.listdir(here) if kind == "onnx" or not name.startswith("onnx_")]
    if kind == "onnx":
        names += [f"kernels/{name}" for name in os.listdir(f"{here}/kernels")]
    contents = []
    for name in sorted(names):
        if name.endswith((".py", ".mlir")):
            with open(f"{here}/{name}", "rb") as file:
                contents.append(file.read())
    return digest(b"".join(contents))

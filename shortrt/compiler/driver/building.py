"""Finding a compiled program in the cache, or having it compiled."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache as memoize
from importlib.util import find_spec
from pathlib import Path

from shortrt.compiler.driver import cache
from shortrt.compiler.driver.fingerprints import Digest, digest
from shortrt.compiler.driver.flags import checked_flags, flag_name
from shortrt.compiler.driver.linked_files import linked_files
from shortrt.compiler.driver.model_flags import check_model_flags
from shortrt.compiler.driver.recipes import Kind, Recipe, default_recipes
from shortrt.compiler.driver.targets import Target, host_cpu
from shortrt.compiler.frontends.sources import MODELS, Exported, Source, open_source
from shortrt.compiler.verdicts import CHECKED, ELSEWHERE, NO_REFERENCE, OFF, Check
from shortrt.errors import ArgumentError, CompileError

Shapes = dict[str, tuple[int, ...]]

# What MLIR does not go through.
_ONLY_FOR_GRAPHS = (
    "checking",
    "compiler/backend",
    "compiler/frontends/frameworks",
    "compiler/frontends/onnx",
    "compiler/graph",
    "formats/vmfb",
    "kernels",
)


class CompilerMissing(CompileError):
    """The program is not in the cache, and there is no compiler to make it."""


def build(
    source: os.PathLike[str] | str | bytes | Exported | Source,
    target: Target,
    *,
    flags: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    recipe: Recipe | None = None,
    cached_only: bool = False,
    check: Check = OFF,
) -> Path:
    """The .vmfb in the cache for a file, MLIR text or bytes, compiled now if it is not there.

    Without a `recipe`, the target's default ones are tried in order until one compiles and passes `check`. With
    `cached_only`, behave as if there were no compiler.
    """
    opened, flags = source if isinstance(source, Exported | Source) else open_source(source), checked_flags(flags)
    if opened.form in MODELS:
        check_model_flags(flags, target, opened.name)
    recipes = [recipe] if recipe else default_recipes(target, _kind(opened), flags)
    check = check if opened.form == "onnx" else NO_REFERENCE
    return _cached(opened, target, flags, checked_shapes(shapes), recipes, cached_only, check)


def request_key(
    source: os.PathLike[str] | str | bytes,
    target: Target,
    *,
    flags: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    digest: Digest = digest,
) -> str:
    """A digest of what is asked of `build`, whichever shortrt and compiler then do it."""
    return _request(open_source(source), target, checked_flags(flags), checked_shapes(shapes), digest)


def build_vm(text: str) -> Path:
    """The .vmfb in the cache for a module in the `vm` dialect, which runs on any device."""
    return _cached(open_source(text), None, (), {}, [Recipe("vm")], False, NO_REFERENCE)


def _request(
    source: Source | Exported, target: Target | None, flags: tuple[str, ...], shapes: Shapes, digest: Digest
) -> str:
    try:
        contents = _source_digests(source, digest), flag_digests(flags, digest)
    except OSError as error:
        raise CompileError(f"Cannot read {error.filename}, which {source.name} needs: {error.strerror}.") from None
    return digest(repr((contents, target, flags, sorted(shapes.items()))).encode())


def _key(
    source: Source | Exported, target: Target | None, flags: tuple[str, ...], shapes: Shapes, recipes: list[Recipe]
) -> str:
    tools = compiler_version(), own_code(_kind(source))
    request = _request(source, target, flags, shapes, digest)
    linked = [] if isinstance(source, Exported) else [(file.name, digest(file)) for file in linked_files(source, flags)]
    return digest(repr((tools, request, linked, recipes)).encode())


def _cached(
    source: Source | Exported,
    target: Target | None,
    flags: tuple[str, ...],
    shapes: Shapes,
    recipes: list[Recipe],
    cached_only: bool,
    check: Check,
) -> Path:
    def find(*names: str) -> Path | None:
        # Whoever asks for dumps wants the compiler to run.
        wanted = () if any("dump" in flag_name(flag) for flag in flags) else names
        return next(filter(None, (cache.find(key + name) for name in wanted)), None)

    others = (CHECKED, OFF.name, ELSEWHERE.name) if check.name else ()
    for _ in range(3):
        key = _key(source, target, flags, shapes, recipes)
        if entry := find(*[CHECKED] * (check is OFF), check.name):
            return entry
        if cached_only or find_spec("iree.compiler") is None:
            if entry := find(*others):
                return entry
            raise CompilerMissing(
                f"{source.name} is not in the cache for this target, and IREE's compiler is not installed.\n"
                "Compile or save it elsewhere, or run: pip install 'iree-base-compiler==3.14.*'"
            )
        if target and target.host not in ("", host_cpu()):
            raise ArgumentError("This target is the CPU of another machine.\nName the chip, as in cpu:x86-64-v3.")
        from shortrt.compiler.driver.attempts import first_sound_build

        with cache.claim(key + check.name), cache.draft(key + check.name) as draft:
            if entry := find(check.name):
                return entry
            plain = source.convert(shapes) if isinstance(source, Exported) else source
            try:
                program, by_chance = first_sound_build(
                    plain, target, flags, shapes, recipes, check, find(*others), draft
                )
            except CompileError:
                cache.keep_to_limit()  # A model that is refused has left its kernels there too.
                raise
            # If a file was saved meanwhile, there is no telling which version was compiled.
            if _key(source, target, flags, shapes, recipes) == key:
                if by_chance:
                    return cache.keep_for_now(program)
                if check.name not in ("", *others) and not find(CHECKED):  # Samples are tried besides made-up inputs.
                    cache.store(key + CHECKED, program)
                return cache.store(key + check.name, program)
    raise CompileError(
        f"{source.name}, or a file that it or a flag names, changes each time it is compiled.\nCompile a copy of it."
    )


def _kind(source: Source | Exported) -> Kind:
    return "onnx" if source.form in MODELS else "mlir"


def checked_shapes(shapes: Mapping[str, Sequence[int]] | None) -> Shapes:
    try:
        checked = {name: tuple(map(operator.index, shape)) for name, shape in (shapes or {}).items()}
        if all(isinstance(name, str) and all(0 <= n < 2**48 for n in shape) for name, shape in checked.items()):
            return checked
    except (AttributeError, TypeError):
        pass
    raise ArgumentError(
        f"shapes must map input names to sizes that are integers from 0 to below 2**48, but got {shapes!r}.\n"
        'For example: shapes={"input_ids": (1, 128)}'
    )


def _source_digests(source: Source | Exported, digest: Digest) -> list[str]:
    if isinstance(source, Exported):
        return list(map(digest, source.identity()))
    if isinstance(source.content, bytes) or source.form != "onnx":
        return [digest(source.content)]
    from shortrt.compiler.frontends.onnx.external import source_files

    own, *external = map(digest, source_files(source.content))
    return [own, own, *external]  # as in the names of stored tuning records


def flag_digests(flags: tuple[str, ...], digest: Digest) -> list[str]:
    """The contents of the files that flags name, such as a tuning spec, also inside a pass pipeline."""
    digests = []
    for flag in flags:
        value = flag.partition("=")[2]
        if "dump" in flag_name(flag):  # Written, not read.
            continue
        for word in dict.fromkeys([value, *re.split(r"[\s,=@{}()\"']+", value)]):
            if os.path.isfile(word):
                digests.append(digest(Path(word)))
    return digests


@memoize
def compiler_version() -> str:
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


def shaping_files(kind: Kind) -> list[str]:
    """The files of shortrt's that shape a compiled program. One that is moved or added counts for every kind."""
    root, found = os.path.dirname(os.path.dirname(os.path.dirname(__file__))), []
    skipped = () if kind == "onnx" else tuple(os.path.join(root, *name.split("/")) for name in _ONLY_FOR_GRAPHS)
    for top in ("checking", "compiler", os.path.join("formats", "vmfb"), "kernels"):
        for folder, folders, names in os.walk(os.path.join(root, top)):
            folders[:] = [name for name in folders if name != "__pycache__"]
            found += [os.path.join(folder, name) for name in names if folder not in skipped]
            if folder in skipped:
                folders.clear()
    return sorted([*found, os.path.join(root, "dtypes.py"), os.path.join(root, "errors.py")])


@memoize
def own_code(kind: Kind) -> str:
    """A digest of those."""
    return digest(b"".join(Path(path).read_bytes() for path in shaping_files(kind)))

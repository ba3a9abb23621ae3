"""What the tests ask of the compiler: noted on one device, compiled for others, and put into their caches."""

import hashlib
import importlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shortrt.compiler import Target
from shortrt.compiler.driver import building, cache
from shortrt.compiler.frontends.sources import Source
from shortrt.compiler.verdicts import NO_REFERENCE
from shortrt.files import atomic_write


class Request(NamedTuple):
    """One compilation, but for its target."""

    kind: str  # cpu, gpu, or vm for a module that runs anywhere
    source: Source
    settings: tuple[Any, ...]  # flags, shapes and recipes
    elsewhere: bool = False  # for IREE's own compiler, and then the settings are its flags

    @property
    def name(self) -> str:
        return hashlib.sha256(repr((self.kind, self.source.content, *self[2:])).encode()).hexdigest()[:32]

    def compile(self, target: Target | None) -> Path:
        if self.elsewhere:
            return Path(_support().compile_elsewhere(self._text(), target, *self.settings))
        flags, shapes, recipes = self.settings
        return building._cached(self.source, target, flags, shapes, recipes, False, NO_REFERENCE)

    def install(self, target: Target | None, program: bytes) -> None:
        """Make `program` what a machine with no compiler finds when it asks this for `target`."""
        if self.elsewhere:
            path = _support().elsewhere_path(self._text(), target, self.settings)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(program)
        else:
            cache.store(building._key(self.source, target, *self.settings), program)

    def _text(self) -> str:
        assert isinstance(self.source.content, bytes)
        return self.source.content.decode()


def _support() -> Any:
    return importlib.import_module("support")


def record_into(folder: str) -> None:
    """From now on, leave a file in `folder` for each compilation that succeeds in this process."""
    ours, theirs = building._cached, _support().compile_elsewhere

    def note(source: Source, target: Target | None, settings: tuple[Any, ...], elsewhere: bool) -> None:
        content = source.content.read_bytes() if isinstance(source.content, Path) else source.content
        kind = "vm" if target is None else "cpu" if target.backend == "cpu" else "gpu"
        request = Request(kind, source._replace(name="<source>", content=content), settings, elsewhere)
        with atomic_write(Path(folder, f"{request.name}.request")) as file:
            pickle.dump(request, file)

    def cached(source: Source, target: Target | None, *rest: Any) -> Path:
        program = ours(source, target, *rest)
        note(source, target, rest[:3], False)
        return program

    def compile_elsewhere(text: str, target: Any, *flags: str) -> Any:
        program = theirs(text, target, *flags)
        note(Source("", "text", text.encode()), _support().resolve_target(target), flags, True)
        return program

    building._cached = cached  # type: ignore[assignment]
    _support().compile_elsewhere = compile_elsewhere


def read(folder: Path) -> Iterator[Request]:
    for path in sorted(folder.glob("*.request")):
        yield pickle.loads(path.read_bytes())

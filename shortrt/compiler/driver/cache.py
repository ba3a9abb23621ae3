"""The on-disk cache of compiled programs.

An entry is `<folder>/v1/<key>/<digest>.vmfb`: an ordinary .vmfb, named after its own contents. One rename therefore
publishes both the program and its checksum, and nothing in an entry depends on where the folder lies.
Compiled kernels and host programs, from which models are put together, are entries with other suffixes.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Event

from shortrt.compiler.driver import upkeep
from shortrt.compiler.driver.fingerprints import digest
from shortrt.errors import CompileError, LoadError
from shortrt.files import atomic_write, exclusive_lock

_FORMAT = "v1"
_PARTIAL, _DRAFT = ".partial", ".draft"
_ABANDONED = 24 * 3600  # seconds, after which no process is still at work on a draft
_CONTENTS = "contents"
_ADVICE = "Make room there, or set SHORTRT_CACHE to another folder."


def folder() -> Path:
    """Where the cache lies: SHORTRT_CACHE, or the platform's folder for caches."""
    if chosen := os.environ.get("SHORTRT_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)), _FORMAT)
    if sys.platform == "linux":
        # The XDG rule is one line, and importing platformdirs takes several times as long as a cache hit.
        base = os.environ.get("XDG_CACHE_HOME", "")
        return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "shortrt", _FORMAT)
    import platformdirs

    return platformdirs.user_cache_path("shortrt", appauthor=False) / _FORMAT


def find(key: str, suffix: str = ".vmfb") -> Path | None:
    """The entry for a key, if there is an undamaged one."""
    for root in (folder(), *_spares):
        upkeep.use(root / key)
        try:
            names = os.listdir(root / key)
        except OSError:
            continue
        for name in names:
            if name.endswith(suffix):
                with suppress(OSError):
                    if digest(root / key / name) + suffix == name:
                        return root / key / name
    return None


@contextmanager
def claim(key: str) -> Iterator[None]:
    """Be the only one who builds a key, so that processes which start together compile once.

    This saves work and no more: where the lock cannot be had, each builds its own copy and either is right.
    """
    lock = folder() / f"{key}.lock"
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(exclusive_lock(lock, wait=True))
            held.callback(_discard, lock)
        yield


def _discard(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


@contextmanager
def draft(key: str) -> Iterator[Path]:
    """The name of a file in which the entry for a key can be prepared, if the cache can be written."""
    file = folder() / key / f"{os.urandom(6).hex()}{_DRAFT}"
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
    upkeep.use(file.parent, user := Event())
    try:
        yield file
    finally:
        del user
        _discard(file)
        with suppress(OSError):
            file.parent.rmdir()


def store(key: str, program: Path | bytes) -> Path:
    """Make `program` the entry for a key. If the cache cannot be written, it is kept until the process ends."""

    def in_the_cache() -> Path:
        upkeep.trim(folder(), upkeep.limit() - (len(program) if isinstance(program, bytes) else 0))
        upkeep.use(folder() / key)
        return _publish(folder(), key, program)

    return _here_or_spare(in_the_cache, lambda root: _publish(root, key, program))


def read(key: str, suffix: str) -> bytes | None:
    """The contents of an entry that was offered."""
    with suppress(OSError):
        return entry.read_bytes() if (entry := find(key, suffix)) else None
    return None


def offer(key: str, data: bytes, suffix: str) -> None:
    """Keep part of a program in place of whatever the key had, if the cache can be written. `store` makes room."""
    with suppress(OSError):
        entry = _publish(folder(), key, data, suffix)
        for other in entry.parent.iterdir():
            if other != entry:
                other.unlink()


def _here_or_spare(in_the_cache: Callable[[], Path], under: Callable[[Path], Path]) -> Path:
    """Make an entry in the cache, or else, with a warning, under a temporary folder."""
    try:
        return in_the_cache()
    except OSError as error:
        problem = f"The cache folder {folder().parent} cannot be written ({error.strerror or error})"
    try:
        entry = under(_spare())
    except OSError as error:
        raise CompileError(f"{problem}, nor can a temporary one ({error.strerror or error}).\n{_ADVICE}") from None
    _warn_once(f"{problem}, so programs are compiled again in each process. {_ADVICE}")
    return entry


def derived(sources: Sequence[Path], settings: object, fill: Callable[[Path], None]) -> Path:
    """A folder of files, such as packed weights, that `fill` makes once from `sources` and what `settings` spells."""

    def made(root: Path) -> Path:
        if _is_whole(entry := root / key):
            return entry
        entry.mkdir(parents=True, exist_ok=True)
        upkeep.use(entry)
        for left in entry.iterdir():
            left.unlink()
        fill(entry)
        if _derived_key(sources, settings) != key:
            raise LoadError(
                f"{sources[0]}, or a file beside it, changed while it was read.\n"
                "Load it again once it is completely written."
            )
        (entry / _CONTENTS).write_bytes(_listing(entry))
        upkeep.trim(root, upkeep.limit())
        return entry

    key = _derived_key(sources, settings)
    if _is_whole(folder() / key):  # before the claim, so that processes read it side by side
        return folder() / key
    with claim(key):
        return _here_or_spare(lambda: made(folder()), made)


def is_derived(sources: Sequence[Path], settings: object) -> bool:
    """Whether `derived` would find its folder ready."""
    return _is_whole(folder() / _derived_key(sources, settings))


def _derived_key(sources: Sequence[Path], settings: object) -> str:
    return digest(repr((list(map(digest, sources)), settings)).encode())


def _is_whole(entry: Path) -> bool:
    upkeep.use(entry)
    try:
        return (entry / _CONTENTS).read_bytes() == _listing(entry)
    except OSError:
        return False


def _listing(entry: Path) -> bytes:
    files = sorted(file for file in entry.iterdir() if file.name != _CONTENTS)
    return os.fsencode("".join(f"{digest(file)} {file.name}\n" for file in files))


def owns(file: Path) -> bool:
    """Whether a file is the cache's. Those are replaced and never overwritten, so they are safe to map."""
    return file.parent.parent in (folder(), *_spares)


def hold(file: Path, user: object) -> None:
    """If a file lies in the cache, keep it there for as long as `user` lives."""
    if file.parent.parent == folder():
        upkeep.use(file.parent, user)


def keep_to_limit() -> None:
    with suppress(OSError):
        upkeep.trim(folder(), upkeep.limit())


def clear() -> list[upkeep.Entry]:
    """Remove all but tuning records and what is in use."""
    return upkeep.trim(folder(), 0)


def keep_for_now(program: Path | bytes) -> Path:
    """A file for a program that must not enter the cache. It lasts until the process ends."""
    keep_to_limit()
    try:
        return _publish(_spare(), digest(program), program)
    except OSError as error:
        raise CompileError(f"A temporary folder cannot be written ({error.strerror or error}).\nMake room.") from None


def _publish(root: Path, key: str, program: Path | bytes, suffix: str = ".vmfb") -> Path:
    entry = root / key / f"{digest(program)}{suffix}"
    entry.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(program, bytes):
        with atomic_write(entry) as file:
            file.write(program)
    elif program.parent == entry.parent:  # Its name is its checksum, so it need not reach the disk first.
        program.replace(entry)
    else:
        import shutil

        with atomic_write(entry) as file, open(program, "rb") as source:
            shutil.copyfileobj(source, file)
    for other in entry.parent.iterdir():
        with suppress(OSError):
            if other != entry and _is_litter(other):
                other.unlink()
    return entry


def _is_litter(file: Path) -> bool:
    """What a killed writer left, or a damaged entry. A sound one stays: another process may be about to open it."""
    if file.suffix == _DRAFT:
        return file.stat().st_mtime < time.time() - _ABANDONED
    return file.suffix == _PARTIAL or digest(file) != file.stem


_spares: list[Path] = []


def _spare() -> Path:
    """A temporary folder that stands in for the cache."""
    import atexit
    import shutil
    import tempfile

    if not _spares:
        spare, owner = Path(tempfile.mkdtemp(prefix="shortrt-")), os.getpid()

        @atexit.register
        def remove() -> None:
            if os.getpid() == owner:  # A forked child must not take it from its parent.
                shutil.rmtree(spare, ignore_errors=True)

        _spares.append(spare)
    return _spares[0]


@cache
def _warn_once(message: str) -> None:
    import logging

    logging.getLogger("shortrt").warning(message)

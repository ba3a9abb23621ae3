"""Keeping the cache within its limit. The entries used longest ago go first, unless a process is using them.

A process marks an entry as in use by a shared lock on one byte of a file, which the system lifts when it ends.
`filelock` has no locks on bytes, and a file for each entry would cost a descriptor for each.
"""

import os
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import get_ident
from typing import NamedTuple

from shortrt.errors import ArgumentError

VARIABLE, DEFAULT = "SHORTRT_CACHE_LIMIT", "20GiB"
_KEYED = re.compile(r"[0-9a-f]{32}")  # the start of an entry's name. Tuning records have a folder of their own.

_files: dict[tuple[int, Path], int] = {}  # by process and cache
_users: dict[Path, list[weakref.ref[object]]] = {}
_latest: dict[int, Path] = {}  # by thread: the entry that it is about to open


class Entry(NamedTuple):
    used: float
    nbytes: int
    path: Path


def limit() -> int:
    text = os.environ.get(VARIABLE) or DEFAULT
    if not (found := re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([kmgt]?)(i?)(b?)\s*", text.lower())):
        raise ArgumentError(f"{VARIABLE} must be a size such as 500MB or 40GiB, but is {text!r}.")
    return int(float(found[1]) * (1000 if found[4] and not found[3] else 1024) ** " kmgt".index(found[2] or " "))


def use(entry: Path, user: object = None) -> None:
    """Note that an entry is needed: for as long as `user` lives, or else until this thread finds another."""
    if not _KEYED.match(entry.name):
        return
    _latest[get_ident()] = entry
    _users[entry] = [each for each in _users.get(entry, ()) if each()] + [
        weakref.ref(user) for _ in range(user is not None)
    ]
    with suppress(OSError):
        _lock(entry, "LOCK_SH")
        os.utime(entry)


def _lock(entry: Path, how: str) -> None:
    """Only an exclusive lock fails instead of waiting."""
    with suppress(ImportError):
        import fcntl

        if (key := (os.getpid(), entry.parent)) not in _files:
            _files[key] = os.open(entry.parent / "in-use", os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.lockf(_files[key], getattr(fcntl, how) | fcntl.LOCK_NB * (how == "LOCK_EX"), 1, int(entry.name[:7], 16))


def entries(root: Path) -> Iterator[Entry]:
    for name in os.listdir(root) if root.is_dir() else ():
        with suppress(OSError), os.scandir(path := os.path.join(root, name)) as files:
            if _KEYED.match(name):
                yield Entry(os.stat(path).st_mtime, sum(file.stat().st_size for file in files), Path(path))


def trim(root: Path, most: int) -> list[Entry]:
    """Remove entries until the rest take no more than `most` bytes. Gives those that went."""
    import shutil

    needed = {entry for entry, users in list(_users.items()) if any(each() for each in users)} | {
        *list(_latest.values())
    }
    for entry in set(_users) - needed:
        _users.pop(entry, None)
        with suppress(OSError):
            _lock(entry, "LOCK_UN")
    found, gone = sorted(entries(root)), []
    total, shared = sum(each.nbytes for each in found), {entry.name[:7] for entry in needed}
    for each in found:
        if total > most and each.nbytes and each.path.name[:7] not in shared:
            with suppress(OSError):  # another process is using it
                _lock(each.path, "LOCK_EX")
                shutil.rmtree(each.path, ignore_errors=True)
                _lock(each.path, "LOCK_UN")
                total -= each.nbytes
                gone.append(each)
    return gone

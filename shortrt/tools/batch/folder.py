"""The folder of results, which is sound wherever a kill or a power cut stops it.

Until a run is complete, its results lie in `.unfinished/`, as .npy files that lack their magic and so open nowhere.
`done` there has a byte for each batch, which is set only once the batch's rows are on the disk. Version 1 of the
manifest covers this layout too.
"""

import io
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from shortrt.dtypes import Array, describe
from shortrt.errors import ArgumentError
from shortrt.files import exclusive_lock
from shortrt.formats.arrays import Entry, read_entries
from shortrt.tools.batch import manifest as manifests
from shortrt.tools.batch.manifest import DTYPES, Manifest
from shortrt.tools.batch.names import file_names
from shortrt.tools.batch.plan import Plan

_WORK = ".unfinished"
_MAGIC = b"\x93NUMPY"


def inspect(path: Path, wanted: Manifest) -> Manifest | None:
    """The manifest of an earlier run of the same work. Refuses a folder that holds other work, and changes nothing."""
    stored = manifests.read(path)
    if stored and (what := manifests.difference(stored, wanted)):
        raise ArgumentError(f"{path} holds a run with {what}.\nChoose another folder, or remove this one.")
    return stored


def is_finished(path: Path, manifest: Manifest) -> bool:
    """Whether nothing is left to do, not even tidying up. Raises if a result has gone since."""
    if manifest["complete"]:
        for result in manifest["results"]:
            _published(path, result)
    return manifest["complete"] and not (path / _WORK).exists()


def open_results(path: Path, manifest: Manifest) -> dict[str, Array]:
    """The results of a complete run, mapped."""
    return {result["file"].removesuffix(".npy"): _published(path, result).array() for result in manifest["results"]}


def _published(path: Path, result: dict[str, Any]) -> Entry:
    with suppress(ArgumentError):
        entries = [entry.typed(DTYPES[result["dtype"]]) for entry in read_entries(path / result["file"])]
        if [(entry.dtype.name, list(entry.shape)) for entry in entries] == [(result["dtype"], result["shape"])]:
            return entries[0]
    raise ArgumentError(
        f"{path / result['file']} is missing, or is not the result that the manifest lists.\n"
        "Choose another folder, or remove this one."
    )


@contextmanager
def claim(path: Path, wanted: Manifest, plan: Plan) -> Iterator["Folder"]:
    """Be the only run in a folder, for the length of the block."""
    with _locked(path) as lock:
        folder = Folder(path, inspect(path, wanted), wanted, plan)
        with folder._cleanup:
            try:
                folder._resume()
                yield folder
            finally:
                if folder.manifest["complete"] or not (path / manifests.NAME).exists():
                    folder._discard_work()
                    lock.unlink()
                    with suppress(OSError):  # another run has just come to try the lock
                        lock.parent.rmdir()


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    lock = path / _WORK / "lock"
    if lock.parent.is_symlink():
        raise ArgumentError(f"{lock.parent} is a link, and results are written only inside {path}.\nRemove it.")
    with ExitStack() as held:
        try:
            held.enter_context(exclusive_lock(lock, wait=False))
        except TimeoutError:
            raise ArgumentError(f"Another run is at work in {path}.\nWait for it to end, or stop it.") from None
        yield lock


def _open(path: Path, flags: int, cleanup: ExitStack) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o666)
    cleanup.callback(os.close, descriptor)
    return descriptor


def _sync_folder(path: Path) -> None:
    with suppress(OSError), ExitStack() as cleanup:  # some file systems cannot
        cleanup.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        os.fsync(descriptor)


def _write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def _size(result: dict[str, Any]) -> int:
    return int(result["offset"] + math.prod(result["shape"]) * DTYPES[result["dtype"]].itemsize)


class Folder:
    """A claimed folder. Any thread may `put`; the rest is for the one that claimed it."""

    def __init__(self, path: Path, stored: Manifest | None, wanted: Manifest, plan: Plan) -> None:
        self.manifest = stored or wanted
        self.rows_done = 0
        self._path, self._work, self._plan = path, path / _WORK, plan
        self._cleanup = ExitStack()
        self._lock = threading.Lock()
        self._done = bytearray(plan.batches)
        self._marks = -1
        self._files: list[int] = []
        self._unsaved: list[int] = []

    def _part(self, at: int) -> Path:
        return self._work / f"{at}.part"

    def _resume(self) -> None:
        for leftover in self._path.glob(f".{manifests.NAME}.*.partial"):
            leftover.unlink()
        results, marks = self.manifest["results"], self._work / "done"
        if self.manifest["complete"]:
            return
        done = marks.read_bytes() if marks.exists() else b""
        sound = bool(results) and len(done) == len(self._done) and set(done) <= {0, 1}
        for at, result in enumerate(results):
            if self._part(at).exists():
                sound &= self._part(at).stat().st_size == _size(result)
            else:  # fine if the run was stopped while it renamed its results
                sound &= all(done) and (self._path / result["file"]).exists()
        if not sound:
            self._refuse_existing(file_names(self._plan.result_names))
            self._discard_work()
            self.manifest["results"] = []
            return
        waiting = [at for at in range(len(results)) if self._part(at).exists()]
        self._refuse_existing([results[at]["file"] for at in waiting])
        self._done = bytearray(done)
        self._marks = _open(marks, 0, self._cleanup)
        self._files = [_open(self._part(at), 0, self._cleanup) for at in waiting]
        self.rows_done = sum(done[:-1]) * self._plan.batch_size + done[-1] * len(self._plan.rows_of(len(done) - 1))

    def _refuse_existing(self, names: Sequence[str]) -> None:
        for name in names:
            if os.path.lexists(self._path / name):
                raise ArgumentError(
                    f"{self._path / name} exists, and would be overwritten.\nChoose another folder, or move the file."
                )

    def _discard_work(self) -> None:
        for file in (self._work / "done", *self._work.glob("*.part")):
            file.unlink(missing_ok=True)

    def missing(self) -> Iterator[int]:
        """The batches that are not written yet, in order."""
        at = -1
        while (at := self._done.find(0, at + 1)) >= 0:
            yield at

    def save_manifest(self, complete: bool = False) -> None:
        manifests.write(self._path, self.manifest | {"complete": complete})
        _sync_folder(self._path)
        self.manifest["complete"] = complete

    def put(self, batch: int, arrays: Sequence[Array]) -> None:
        """Write the rows of one batch. They count as done after the next `checkpoint`."""
        rows = self._plan.rows_of(batch)
        with self._lock:
            if not self._files:
                self._create(arrays)
        for descriptor, result, array in zip(self._files, self.manifest["results"], arrays, strict=True):
            if (array.dtype.name, *array.shape[1:]) != (result["dtype"], *result["shape"][1:]):
                raise ArgumentError(
                    f"Result {result['name']!r} has rows of {describe(array.dtype, array.shape[1:])}, but another "
                    f"batch gave {describe(DTYPES[result['dtype']], result['shape'][1:])}.\n"
                    "One file holds rows of one shape: have the program pad them."
                )
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            _write_at(descriptor, data, result["offset"] + rows.start * (len(data) // len(rows)))
        with self._lock:
            self._done[batch] = 1
            self._unsaved.append(batch)
            self.rows_done += len(rows)

    def _create(self, arrays: Sequence[Array]) -> None:
        """Only a batch's results tell their shapes for certain."""
        self._discard_work()
        names, results, files = self._plan.result_names, [], []
        for at, (name, file, array) in enumerate(zip(names, file_names(names), arrays, strict=True)):
            header, shape = io.BytesIO(), (self._plan.rows, *array.shape[1:])
            descr = array.dtype.str if array.dtype.isbuiltin != 2 else f"|V{array.itemsize}"  # np.load lacks ml_dtypes
            np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
            result = {"name": name, "file": file, "dtype": array.dtype.name, "shape": list(shape)}
            results.append(result | {"offset": header.tell()})
            files.append(_open(self._part(at), os.O_CREAT | os.O_EXCL, self._cleanup))
            _write_at(files[-1], header.getvalue()[len(_MAGIC) :], len(_MAGIC))
            os.ftruncate(files[-1], _size(results[-1]))
        self._marks = _open(self._work / "done", os.O_CREAT | os.O_EXCL, self._cleanup)
        os.ftruncate(self._marks, len(self._done))
        _sync_folder(self._work)
        self.manifest["results"] = results
        self.save_manifest()
        self._files = files

    def checkpoint(self) -> None:
        """Make what is written so far last."""
        with self._lock:
            batches, self._unsaved = self._unsaved, []
            low = min(batches, default=0)
            marks = bytes(self._done[low : max(batches, default=-1) + 1])
        if marks:
            try:
                for descriptor in self._files:
                    os.fsync(descriptor)
            except BaseException:  # after a failed sync, a later one can succeed although these rows are lost
                for batch in batches:
                    self._done[batch] = 0
                raise
            _write_at(self._marks, marks, low)
            os.fsync(self._marks)

    def publish(self) -> None:
        """Give the finished results their magic and their names."""
        self.checkpoint()
        for descriptor in self._files:
            _write_at(descriptor, _MAGIC, 0)
            os.fsync(descriptor)
        for at, result in enumerate(self.manifest["results"]):
            if self._part(at).exists():
                self._refuse_existing([result["file"]])
                os.rename(self._part(at), self._path / result["file"])
            _published(self._path, result)
        _sync_folder(self._path)

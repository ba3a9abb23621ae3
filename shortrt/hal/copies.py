"""Moving bytes: between host and device, and within a device. All of it is ordered by barriers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError
from shortrt.hal import recording
from shortrt.hal.allocation import ALIGNMENT, Allocation, allocate
from shortrt.hal.backend import Backend
from shortrt.hal.events import Event
from shortrt.hal.locks import Locked, Mapping
from shortrt.hal.queue import NativeCall, dependencies, settle, wait_for
from shortrt.hal.runtime import rt
from shortrt.hal.single_queue import prepare_transfer
from shortrt.hal.spans import Span, span

CHUNK = 8 << 20  # the most that one staging buffer carries
_POOLED = 8  # staging buffers kept for reuse: pinned memory is slow to allocate
_TILE = 1 << 20  # a long fill pattern is repeated this far, then copied
_BRIEF_READ = 512 << 10  # a copy that may keep other threads waiting
_SHARED_READ = 8 << 20  # from here, the workers of a CPU device copy to the host sooner than one thread does


def locked(reads: Sequence[Span], writes: Sequence[Span]) -> Locked:
    """Keep other threads off this memory, so that several steps count as one."""
    return Locked((writes or reads)[0]._allocation.device.locks, reads, writes)


def host_access(reads: Sequence[Span] = (), writes: Sequence[Span] = ()) -> Locked:
    """Wait for the device to be done with this memory, and keep it so for the block."""
    return Locked((writes or reads)[0]._allocation.device.locks, reads, writes, settle)


@contextmanager
def copying_on_host(source: Span, target: Span) -> Iterator[None]:
    """`host_access` for a copy, which like one on the device passes a fault on."""
    with locked([source], [target]):
        if faulty := wait_for([source], [target]):
            target._allocation.device.queue.conclude("A copy", faulty, [target])
        yield


def open_mapping(storage: Span, mode: str, is_dense: bool, read: Callable[[], Array]) -> tuple[Mapping, Array]:
    """Hand memory to the user, as what `read` gives. With `is_dense`, that is all of its bytes."""
    if mode not in ("r", "rw", "w"):
        raise ArgumentError(f"map(): mode must be 'r', 'rw' or 'w', but got {mode!r}.")
    recording.refuse_reading()
    if mode == "w" and is_dense:
        forgive(storage)
    with host_access(*(([storage], []) if mode == "r" else ([], [storage]))):
        (host := read()).flags.writeable = mode != "r"
        return Mapping(storage._allocation.device.locks, storage, mode != "r"), host


def host_bytes(storage: Span) -> Array:
    """The memory of mappable storage, as uint8."""
    return storage._allocation.host_bytes()[storage.offset : storage.offset + storage.nbytes]


def is_idle(reads: Sequence[Span], writes: Sequence[Span]) -> bool:
    """Whether the host could touch this memory without waiting."""
    return not any(dependencies(reads, writes))


def forgive(target: Span) -> None:
    """Before a write: memory that a failed call left undefined is good again once all of it is replaced."""
    allocation = target._allocation
    if (writer := allocation.writer) is None or target.nbytes < allocation.nbytes:
        return
    if any(status.failure and status.failure.reported for status in writer.statuses):
        writer.wait()  # it inherits a fault that has been raised elsewhere
    if writer.failure and writer.failure.reported and allocation.writer is writer:
        allocation.writer = None


def copy_runs(target: Span, source: Span, runs: Sequence[tuple[int, int, int]]) -> None:
    """Copy each (target offset, source offset, nbytes). No run may overlap another, or itself."""
    with locked([source], [target]):
        if source.mappable and target.mappable and is_idle([source], [target]):
            into, out_of = host_bytes(target), host_bytes(source)
            for to, at, nbytes in runs:
                into[to : to + nbytes] = out_of[at : at + nbytes]
        elif runs := [run for run in runs if run[2]]:
            _queue_copy(target, source, runs)


def _queue_copy(target: Span, source: Span, runs: Sequence[tuple[int, int, int]]) -> Event:
    device, into, out_of = target._allocation.device, target._allocation, source._allocation

    def prepare(wait: object, signal: object) -> NativeCall:
        if len(runs) == 1:
            to, at, nbytes = runs[0]
            ends = out_of.buffer, source.offset + at, into.buffer, target.offset + to
            return prepare_transfer(device, "device.queue.copy", wait, signal, *ends, nbytes, 0)
        commands = rt.HalCommandBuffer(device.hal)
        for to, at, nbytes in runs:
            commands.copy(out_of.buffer, into.buffer, source.offset + at, target.offset + to, nbytes)
        commands.end()
        return device.prepare_hal("device.queue.execute", device.ref, device.call_queue, wait, signal, commands, 0)

    if len(runs) > 1:
        into.wait_for_memory(into.nbytes)
        out_of.wait_for_memory(out_of.nbytes)
    event = device.queue.transfer("A copy", prepare, [source], [target])
    device.queue.charge(event, sum(run[2] for run in runs))
    return event


def fill(target: Span, pattern: bytes) -> None:
    """Repeat `pattern` over `target`, whose size is a multiple of the pattern's."""
    if not target.nbytes:
        return
    with locked([], [target]):
        if target.mappable and is_idle([], [target]):
            _fill_memory(host_bytes(target), pattern)
        elif (pattern * 4)[:4] * len(pattern) == pattern * 4 and target.nbytes >= 8:
            _fill_words(target, (pattern * 4)[:4])
        else:  # the HAL silently cuts a longer pattern to four bytes
            size = min(target.nbytes, max(_TILE // len(pattern), 1) * len(pattern))
            runs = [(to, 0, min(size, target.nbytes - to)) for to in range(0, target.nbytes, size)]
            with _staging(target._allocation.device, size) as tile:
                _fill_memory(host_bytes(tile), pattern)
                _queue_copy(target, tile, runs)


def _fill_memory(memory: Array, pattern: bytes) -> None:
    if pattern == pattern[:1] * len(pattern):
        memory.fill(pattern[0])
    else:
        unit = np.dtype(f"u{len(pattern)}" if len(pattern) in (2, 4, 8) else f"V{len(pattern)}")
        memory.view(unit)[...] = np.frombuffer(pattern, unit)


def _fill_words(target: Span, word: bytes) -> None:
    """Vulkan fills wrong bytes unless the range is whole, aligned words, so the ragged ends are uploaded."""
    device, head = target._allocation.device, -target.offset % 4
    body = (target.nbytes - head) // 4 * 4
    turned = (word * 2)[head : head + 4]
    where = target._allocation.buffer, target.offset + head, body, int.from_bytes(turned, "little"), 4, 0

    def prepare(wait: object, signal: object) -> NativeCall:
        return prepare_transfer(device, "device.queue.fill", wait, signal, *where)

    device.queue.charge(device.queue.transfer("A fill", prepare, [], [target]), body)
    for at, piece in ((0, word[:head]), (head + body, turned[: target.nbytes - head - body])):
        upload(target.subspan(at, len(piece)), np.frombuffer(piece, np.uint8))


def upload(target: Span, data: Array) -> None:
    """Write `data` in C order to the start of `target`. The caller may change `data` as soon as this returns."""
    if not data.size:
        return
    with locked([], [target]):
        if target.mappable and is_idle([], [target]):
            np.ndarray(data.shape, data.dtype, host_bytes(target))[...] = data
            return
        at = 0
        for piece in _pieces(data):
            with _staging(target._allocation.device, piece.nbytes) as stage:
                np.ndarray(piece.shape, piece.dtype, host_bytes(stage))[...] = piece
                _queue_copy(target, stage, [(at, 0, piece.nbytes)])
            at += piece.nbytes


def _pieces(data: Array) -> Iterator[Array]:
    """`data` in C order, cut along its leading axes into chunks."""
    if data.nbytes <= CHUNK:
        yield data
    elif rows := CHUNK // (data.nbytes // len(data)):
        yield from (data[at : at + rows] for at in range(0, len(data), rows))
    else:
        for row in data:
            yield from _pieces(row)


def stored(device: Backend, data: Array, origin: str, host: bool = False) -> Span:
    """New storage that holds a copy of `data`."""
    storage = span(allocate(device, data.nbytes, origin, host), 0, data.nbytes)
    if storage.mappable:  # nobody else knows of it yet, so it needs no lock
        np.ndarray(data.shape, data.dtype, storage._allocation.host_bytes())[...] = data
    else:
        upload(storage, data)
    return storage


def read_mapped(allocation: Allocation, at: int, nbytes: int) -> Array | bytearray:
    """`download` for a CPU device, with a short cut for a little memory that nothing writes."""
    if nbytes <= _BRIEF_READ and allocation.writer is None:
        memory = allocation.host_view()[at : at + nbytes]
        # Unlike NumPy, a bytearray copies without letting another thread run, so this needs no lock.
        if not allocation.device.locks.held and allocation.writer is None:
            return bytearray(memory)
    return download(span(allocation, at, nbytes))


def download(source: Span) -> Array:
    """A copy of the bytes, once everything that writes them is done."""
    device = source._allocation.device
    with Locked(device.locks, (source,), ()):
        if source.nbytes >= _SHARED_READ and device.is_cpu and device.is_async:
            return _download_by_workers(source)
        if source.mappable or not source.nbytes:
            if source._allocation.writer is not None:
                settle([source], [])
            return host_bytes(source).copy() if source.nbytes else np.empty(0, np.uint8)
        result = np.empty(source.nbytes, np.uint8)
        for at in range(0, source.nbytes, CHUNK):
            nbytes = min(CHUNK, source.nbytes - at)
            with _staging(device, nbytes) as stage:
                _queue_copy(stage, source, [(0, at, nbytes)])
                settle([stage], [])
                result[at : at + nbytes] = host_bytes(stage)
        return result


def _download_by_workers(source: Span) -> Array:
    settle([source], [])
    target = span(_uncounted(source._allocation.device, source.nbytes, host=False), 0, source.nbytes)
    _queue_copy(target, source, [(0, 0, source.nbytes)])
    settle([target], [])
    return host_bytes(target)


def _uncounted(device: Backend, nbytes: int, host: bool) -> Allocation:
    """Mappable memory that stays out of `Device.memory()`."""
    allocation = allocate(device, 0, "", host, room=nbytes)
    allocation._bytes = np.frombuffer(allocation.buffer.map(), np.uint8)
    return allocation


@contextmanager
def staged(device: Backend, arrays: Sequence[Array]) -> Iterator[list[Span]]:
    """Copies of up to `CHUNK` bytes in all, which work that is queued within the block may read."""
    starts = list(accumulate((x.nbytes + -x.nbytes % ALIGNMENT for x in arrays), initial=0))
    with _staging(device, starts.pop()) as stage:
        parts = [stage.subspan(start, x.nbytes) for start, x in zip(starts, arrays, strict=True)]
        for part, x in zip(parts, arrays, strict=True):
            np.ndarray(x.shape, x.dtype, host_bytes(part))[...] = x
        yield parts


@contextmanager
def _staging(device: Backend, nbytes: int) -> Iterator[Span]:
    """Idle host memory that the device can reach, from a small pool."""
    size, pool = max(4096, 1 << math.ceil(math.log2(nbytes))), device.staging
    for _ in range(len(pool)):
        try:
            stage = pool.pop(0)  # atomic, so no two threads get the same one
        except IndexError:
            continue
        if stage.nbytes == size and is_idle([], [stage]):
            break
        pool.append(stage)
    else:
        stage = span(_uncounted(device, size, host=True), 0, size)
    yield span(stage._allocation, 0, nbytes)
    pool.append(stage)  # not after an error, which may have left it marked as failed
    del pool[:-_POOLED]

"""Running batches on one device, with reading, upload, compute and writing overlapped.

A device has a few slots, each a thread with its own staging buffers that takes a batch through every step. While
one waits for the device, the others read the next batch and write the last.
"""

import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.creation import empty
from shortrt.dtypes import Array, describe
from shortrt.errors import ArgumentError, DeviceError, Error
from shortrt.execution.function import caller_of, flat_call
from shortrt.execution.program import Program
from shortrt.execution.signature import Signature
from shortrt.hal.device import Device, backend_of
from shortrt.tools.batch.folder import Folder
from shortrt.tools.batch.model import Model
from shortrt.tools.batch.plan import Plan, no_rows
from shortrt.tools.batch.rows import Column, Reader

SLOTS = 3
TICK = 0.25  # seconds between checkpoints

Sink = Callable[[int, Sequence[Array]], None]


class Failure(NamedTuple):
    batch: int
    error: Exception


def explain(plan: Plan, failure: Failure, where: str, last: int | None = None) -> Error:
    """The error for a batch that failed, with its rows. With `last`, it may be any batch up to that one."""
    rows, error = plan.rows_of(failure.batch), failure.error
    reason = error if isinstance(error, Error) else getattr(error, "strerror", None) or repr(error)
    kind = ArgumentError if isinstance(error, ArgumentError) else Error if isinstance(error, OSError) else DeviceError
    explained = kind(
        f"Rows {rows[0]} to {plan.rows_of(last or failure.batch)[-1]} failed on {where}: {reason}\n"
        "Finished batches are kept, and the same command goes on from them."
    )
    explained.__cause__ = None if isinstance(error, Error | OSError) else error
    return explained


def keeps_state(signature: Signature) -> bool:
    """Only a program that shortrt compiled says so, and only such a one knows its effects."""
    return signature.stateful and all(value.effect != "unknown" for value in signature.inputs)


class _Slot:
    """The buffers that one batch at a time passes through."""

    def __init__(self, device: Device, plan: Plan) -> None:
        shapes = [(plan.shape_of(column), column.dtype) for column in plan.columns]
        self.staged = [empty(*shape, device=device, host=not backend_of(device).is_cpu) for shape in shapes]
        # A CPU computes on the staging buffers themselves.
        self.resident = self.staged if backend_of(device).is_cpu else [empty(*shape, device=device) for shape in shapes]
        self._downloads: dict[int, DeviceArray] = {}

    def download(self, at: int, result: DeviceArray) -> DeviceArray:
        if backend_of(result.device).is_cpu:
            return result
        staged = self._downloads.get(at)
        if staged is None or (staged.shape, staged.dtype) != (result.shape, result.dtype):
            staged = self._downloads[at] = empty(result.shape, result.dtype, device=result.device, host=True)
        staged.copy_from(result)
        return staged


class Lane:
    """A program loaded on one device."""

    def __init__(self, model: Model, device: Device) -> None:
        self._program, self._name = model.load(device)
        self.signature = caller_of(self._program[self._name]).signature
        self.record = {"uri": device.uri, "name": backend_of(device).info.get("name", ""), "host": platform.node()}
        self._slots: list[_Slot] = []
        self._readers: list[Reader] = []
        self._reading, self._computing = threading.Lock(), threading.Semaphore(1 if backend_of(device).is_cpu else 2)
        self._threads = ThreadPoolExecutor(SLOTS, "shortrt-batch")

    def start(
        self, plan: Plan, batches: Iterator[int], sink: Sink, stop: threading.Event
    ) -> list[Future[Failure | None]]:
        """Run `batches` into `sink`, until they end or `stop` is set, which a failure does."""
        if not self._slots:
            self._slots = [_Slot(self._program.device, plan) for _ in range(min(SLOTS, plan.batches))]
            self._readers = [Reader(column) for column in plan.columns]
        return [self._threads.submit(self._work, plan, slot, batches, sink, stop) for slot in self._slots]

    def _work(
        self, plan: Plan, slot: _Slot, batches: Iterator[int], sink: Sink, stop: threading.Event
    ) -> Failure | None:
        batch: int | None = None
        try:
            while True:
                with self._reading:  # taken together, so that files are read front to back
                    if stop.is_set() or (batch := next(batches, None)) is None:
                        return None
                    rows = plan.rows_of(batch)
                    self._read(slot, rows)
                size = plan.batch_size if plan.padded else len(rows)
                results = self._compute(plan, slot, size)
                with ExitStack() as mapped:
                    sink(batch, [mapped.enter_context(result.map())[: len(rows)] for result in results])
                del results  # or they would live on beside those of the next batch
        except Exception as error:
            stop.set()
            if batch is None:
                raise
            return Failure(batch, error)

    def _read(self, slot: _Slot, rows: range) -> None:
        for reader, staged in zip(self._readers, slot.staged, strict=True):
            with staged.map("w") as host:
                reader.read(rows.start, host[: len(rows)])
                host[len(rows) :] = host[len(rows) - 1]  # zeros might be rows that the program rejects

    def _compute(self, plan: Plan, slot: _Slot, size: int) -> list[DeviceArray]:
        if slot.resident is not slot.staged:
            for resident, staged in zip(slot.resident, slot.staged, strict=True):
                resident.copy_from(staged)
        columns = (array if size == plan.batch_size else array[:size] for array in slot.resident)
        arguments = [next(columns) if isinstance(argument, Column) else argument for argument in plan.arguments]
        # State that outlived a batch would make results depend on where a run was stopped.
        program: Program = self._program.instance() if keeps_state(self.signature) else self._program
        # A GPU has the next call queued while it works. On a CPU, two calls at once would only share its caches.
        with self._computing:
            returned = flat_call(program[self._name])(*arguments)
            results: Sequence[Any] = returned if isinstance(returned, tuple) else [returned]
            for name, result in zip(plan.result_names, results, strict=True):
                if not isinstance(result, DeviceArray):
                    raise no_rows(self.signature, name, type(result).__name__)
                if result.wait().shape[:1] != (size,):
                    raise no_rows(self.signature, name, describe(result.dtype, result.shape))
        return [slot.download(at, result) for at, result in enumerate(results)]

    def close(self) -> None:
        self._threads.shutdown()
        for reader in self._readers:
            reader.close()
        self._program.close()


def first_failure(futures: Sequence[Future[Failure | None]]) -> Failure | None:
    return min(filter(None, (future.result() for future in futures)), key=lambda each: each.batch, default=None)


class Machine:
    """The devices of this machine."""

    def __init__(self, model: Model, devices: Sequence[Device], cleanup: ExitStack) -> None:
        self._lanes = []
        for device in devices:
            self._lanes.append(lane := Lane(model, device))
            cleanup.callback(lane.close)
        self.signature = self._lanes[0].signature
        self.devices = [lane.record for lane in self._lanes]

    def run(self, plan: Plan, folder: Folder, tick: Callable[[], None]) -> None:
        """Write every missing batch, and call `tick` now and then."""
        lanes, stop = self._lanes, threading.Event()

        def share(at: int) -> Iterator[int]:
            # Devices round differently, so a batch has its own device, whichever is free and wherever a run resumes.
            return (batch for batch in folder.missing() if batch % len(lanes) == at)

        futures: list[Future[Failure | None]] = []
        try:
            for at, lane in enumerate(lanes):
                futures += lane.start(plan, share(at), folder.put, stop)
            while wait(futures, TICK).not_done:
                tick()
        finally:
            stop.set()
            _outlast(futures)
        if failure := first_failure(futures):
            raise explain(plan, failure, lanes[failure.batch % len(lanes)].record["uri"])


def _outlast(futures: Sequence[Future[Any]]) -> None:
    """Wait through any further Ctrl-C, since no thread may write once the folder's files are closed."""
    while not all(future.done() for future in futures):
        with suppress(KeyboardInterrupt):
            wait(futures)

"""One running batch for all callers of a model. A thread of its own takes the steps, so Ctrl-C never cuts one short."""

import atexit
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from weakref import WeakSet

from shortrt.dtypes import Array
from shortrt.errors import Error
from shortrt.llm.sequences import Sequences, Tokens, Work

SLOTS = 16  # sequences in a step
CHUNK = 256  # tokens in a step, which bounds the memory for activations


class Job(ABC):
    """It wants scores after all of its `ids`, and may add to those when it has them."""

    scores_each = 0  # If it wants those after each token, how many at a time. It then shares no past.

    def __init__(self, ids: list[int]) -> None:
        self.ids, self.prompt_length, self.done = ids, len(ids), False
        self.error: BaseException | None = None
        self._waiting: list[Future[None]] = []

    @abstractmethod
    def take(self, scores: Array) -> None: ...

    @property
    def is_paused(self) -> bool:
        return False

    @property
    def has_news(self) -> bool:
        return self.done

    def news(self) -> "Future[None]":
        self._waiting.append(future := Future[None]())
        self.announce()
        return future

    def announce(self) -> None:
        with suppress(IndexError):
            while self.has_news:
                with suppress(InvalidStateError):  # A task that waited was cancelled.
                    self._waiting.pop().set_result(None)

    def end(self, error: BaseException | None = None) -> None:
        self.error, self.done = self.error or error, True
        self.announce()


class Scheduler:
    def __init__(self, sequences: Sequences) -> None:
        self._sequences, self._open = sequences, dict[Job, Tokens]()
        self._lock, self._jobs = threading.Lock(), list[Job]()
        self._worker: threading.Thread | None = None
        _schedulers.add(self)

    def submit(self, *jobs: Job) -> None:
        """With none, it looks whether one that was paused can go on."""
        with self._lock:
            self._jobs += jobs
            if self._worker is None or not self._worker.is_alive():
                self._worker = threading.Thread(target=self._work, name="shortrt-generate", daemon=True)
                self._worker.start()

    def finish(self, *jobs: Job) -> None:
        try:
            self.submit(*jobs)
            for job in jobs:
                job.news().result()
                if job.error:
                    raise job.error
        finally:
            for job in jobs:
                job.end()

    def stop(self) -> None:
        with self._lock:
            jobs, worker, self._jobs = self._jobs, self._worker, []
        for job in jobs:
            job.end(Error("Python is exiting."))
        if worker:
            worker.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                self._jobs = [job for job in self._jobs if not job.done]
                batch = [job for job in self._jobs if not job.is_paused][:SLOTS]
                for job in [job for job in self._open if job not in batch]:
                    self._sequences.close(self._open.pop(job))
                if not batch:
                    self._worker = None
                    return
            try:
                self._step(batch)
            except BaseException as error:
                # The longest is the likeliest to be beyond the device. The others start again, to the same tokens.
                max(batch, key=lambda job: len(job.ids)).end(error)
                self._open.clear()
                self._sequences.clear()

    def _step(self, batch: list[Job]) -> None:
        plan, room = dict[Job, Work](), CHUNK
        for job in sorted(batch, key=self._left):
            if room:
                sequence = self._sequence_of(job)
                start = len(sequence.ids)
                ids = job.ids[start : start + min(room, job.scores_each or room)]
                plan[job] = Work(sequence, ids, len(ids) if job.scores_each else int(start + len(ids) == len(job.ids)))
                room -= len(ids)
        scores, at = self._sequences.run(list(plan.values())), 0
        for job, work in plan.items():
            own = scores[at : (at := at + work.scored)]
            try:
                if work.scored and not job.done:
                    job.take(own)
            except Exception as error:
                job.end(error)
            job.announce()

    def _left(self, job: Job) -> bool:
        """Whether it is still in its prompt, and so comes after those that decode."""
        return job not in self._open or len(job.ids) - len(self._open[job].ids) > 1

    def _sequence_of(self, job: Job) -> Tokens:
        if job in self._open and self._open[job].is_long != self._sequences.is_long(job.ids):
            self._sequences.close(self._open.pop(job))
        if job not in self._open:
            self._open[job] = self._sequences.open(job.ids, job.prompt_length, reuses=not job.scores_each)
        return self._open[job]


_schedulers = WeakSet[Scheduler]()


@atexit.register
def _stop_all() -> None:
    for scheduler in list(_schedulers):
        scheduler.stop()

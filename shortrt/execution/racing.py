"""Whether a call on `local-task` runs on the caller's thread or on the workers.

The compiler's estimate knows neither the machine nor which branches are taken. So where it could be wrong, a model's
calls now and then take the other way, and are timed. Their results are the same either way.
"""

import time
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from shortrt.execution.signature import Signature
from shortrt.hal.events import Event

_TOO_SHORT_FOR_WORKERS = 60e-6  # seconds, which is what it takes to wake them and hear back
_TOO_LONG_FOR_THE_CALLER = 1e-3  # seconds, for which it should be free to do something else
_WORTH_WAITING_FOR = 4e-3  # seconds, beside which it hardly counts that a call is recorded and queued anew
_HEAD_START = 1.1  # The caller's thread keeps closer to its best time.
_HOPELESS = 2.5  # times the leader's time
_TRIALS = 4  # calls in a row, since the first ones find cold caches and no short path
_LONG_CALLS = 2  # on the caller's thread, after which it gets no more
_KEPT = 256


class Start(NamedTuple):
    clock: float
    work: float  # the thread's own time, which does not pass while another has its core


def start() -> Start:
    return Start(time.monotonic(), time.thread_time())


class Race:
    """The best times of both ways, for arguments of about one size."""

    def __init__(self, is_small: bool) -> None:
        self.is_small = is_small  # the caller's thread leads
        self._inline = self._queued = inf
        self._calls = 0
        self._long_calls = 0  # A model's values may pick a far longer branch than they did at first.
        self._is_awaited = False  # the last queued call, for most of its time
        self._last: tuple[Event, float] | None = None  # a queued call, and when it started

    @property
    def is_settled(self) -> bool:
        return self._inline <= _TOO_SHORT_FOR_WORKERS and self._long_calls < _LONG_CALLS

    @property
    def is_measured(self) -> bool:
        return self._inline < inf and self._queued < inf

    @property
    def seconds(self) -> float:
        """The best time, or 0 before there is one."""
        best = min(self._inline, self._queued)
        return best if best < inf else 0

    def runs_inline(self) -> bool:
        """For the next call."""
        if (last := self._last) and last[0].done:
            (event, started), self._last = last, None
            # This is longer if the caller had a use for its time, and soon too long for a trial of its thread.
            seconds = event.ended_by - started
            self._is_awaited = event.awaited_from - started < seconds / 2
            self._enter(False, seconds)
        return self.is_small != (self._into_trial() < _TRIALS and self._is_open())

    def may_wait(self) -> bool:
        """Whether the next call on the workers may end before it returns, since its caller would only wait for it.

        The first call of each trial finds out anew.
        """
        return self._is_awaited and self._queued < _WORTH_WAITING_FOR and self._into_trial() != 0

    def count(self, started: Start) -> None:
        """A call that may have been queued, so that its time tells only if it is long."""
        self._calls += 1
        is_late = time.monotonic() - started.clock > _WORTH_WAITING_FOR
        if is_late and time.thread_time() - started.work > _WORTH_WAITING_FOR:
            self._long_calls += 1
            self.is_small &= self._long_calls < _LONG_CALLS

    def ran(self, started: Start, is_inline: bool) -> None:
        seconds = time.monotonic() - started.clock
        self.count(started)
        self._enter(is_inline, seconds)

    def queued(self, started: Start, event: Event) -> None:
        self._calls += 1
        self._last = event, started.clock

    def _enter(self, is_inline: bool, seconds: float) -> None:
        if is_inline:
            self._inline = min(self._inline, seconds)
        else:
            self._queued = min(self._queued, seconds)
        if self.is_measured:
            self.is_small = self._inline <= min(self._queued * _HEAD_START, _TOO_LONG_FOR_THE_CALLER)
        self.is_small = (self.is_small or self.is_settled) and self._long_calls < _LONG_CALLS

    def _into_trial(self) -> int:
        """The calls since the last trial began. One does at 4, 16, 64 and so on, as the cores may be busy at first."""
        octaves = (self._calls.bit_length() - 1) & ~1
        return self._calls - (1 << octaves) if octaves > 0 else _TRIALS

    def _is_open(self) -> bool:
        """Whether the other way might win."""
        if self.is_small:
            return not self.is_settled
        is_hopeless = self._queued * _HOPELESS < self._inline < inf or self._long_calls >= _LONG_CALLS
        return self._queued < _TOO_LONG_FOR_THE_CALLER and not is_hopeless


class Races:
    """Those of one function."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._dynamic = [at for at, value in enumerate(signature.inputs) if None in (value.shape or ())]
        self._by_sizes: dict[tuple[int, ...], Race] = {}
        self._last: tuple[tuple[int, ...], Race] | None = None

    def find(self, arguments: Sequence[Any]) -> Race:
        """The race for checked arrays. Their sizes count in steps of half an octave."""
        sizes = tuple([(arguments[at].size ** 2).bit_length() for at in self._dynamic])
        if (race := self._by_sizes.get(sizes)) is None:
            if len(self._by_sizes) >= _KEPT:
                self._by_sizes.clear()
            race = self._by_sizes[sizes] = Race(self._guess(sizes, arguments))
        self._last = sizes, race
        return race

    def _guess(self, sizes: tuple[int, ...], arguments: Sequence[Any]) -> bool:
        """A decoder's cache grows from call to call, and its next size is best judged by its last."""
        if self._last:
            earlier, race = self._last
            if race.is_measured and all(0 <= size - other <= 1 for size, other in zip(sizes, earlier, strict=True)):
                return race.is_small
        return self._signature.is_small(arguments)

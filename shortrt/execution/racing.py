"""Whether a call on `local-task` runs on the caller's thread or on the workers.

The compiler's estimate knows neither the machine nor which branches are taken. So where it could be wrong, a model's
calls now and then take the other way, and are timed. Their results are the same either way.
"""

import time
from collections.abc import Sequence
from math import inf
from typing import Any

from shortrt.execution.signature import Signature
from shortrt.hal.events import Event

_TOO_SHORT_FOR_WORKERS = 60e-6  # seconds, which is what it takes to wake them and hear back
_TOO_LONG_FOR_THE_CALLER = 1e-3  # seconds, for which it should be free to do something else
_HEAD_START = 1.15  # The caller's thread keeps closer to its best time, and can replay a call.
_HOPELESS = 2.5  # times the leader's time
_TRIALS = 3  # calls in a row, since the first finds cold caches
_KEPT = 256


class Race:
    """The best times of both ways, for arguments of about one size."""

    def __init__(self, is_small: bool) -> None:
        self.is_small = is_small  # the caller's thread leads
        self._inline = self._queued = inf
        self._calls = 0
        self._last: tuple[Event, float] | None = None  # a queued call, and when it started

    @property
    def is_settled(self) -> bool:
        return self._inline <= _TOO_SHORT_FOR_WORKERS

    @property
    def is_measured(self) -> bool:
        return self._inline < inf and self._queued < inf

    def runs_inline(self) -> bool:
        """For the next call."""
        if (last := self._last) and last[0].done:
            self._last = None
            # This is longer if the caller had a use for its time, and soon too long for a trial of its thread.
            self._queued = min(self._queued, last[0].ended_by - last[1])
            self._judge()
        return self.is_small != self._is_trial()

    def count(self) -> None:
        """A call that was not timed."""
        self._calls += 1

    def ran(self, started: float) -> None:
        self._calls += 1
        self._inline = min(self._inline, time.monotonic() - started)
        self._judge()

    def queued(self, started: float, event: Event) -> None:
        self._calls += 1
        self._last = event, started

    def _judge(self) -> None:
        if self.is_measured:
            self.is_small = self._inline <= min(self._queued * _HEAD_START, _TOO_LONG_FOR_THE_CALLER)

    def _is_trial(self) -> bool:
        """From the calls 4, 16, 64 and so on, since other work may have kept the cores busy at first."""
        latest = 4 ** ((self._calls.bit_length() - 1) // 2)
        if latest < 4 or self._calls >= latest + _TRIALS:
            return False
        if self.is_small:
            return not self.is_settled
        is_hopeless = self._queued * _HOPELESS < self._inline < inf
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

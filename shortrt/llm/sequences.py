"""Sequences in the slots of one cache, and the steps that continue them together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.creation import empty
from shortrt.dtypes import Array, DType
from shortrt.errors import ArgumentError
from shortrt.execution.program import Program
from shortrt.hal.device import backend_of
from shortrt.llm.architecture import Architecture
from shortrt.llm.layers import MOST_GPU_BYTES

CHUNK = 256  # prompt tokens to a call, which bounds the memory for activations
_SPARE = 256  # positions of room beyond those needed


class Cache:
    """The keys and values of several sequences. It grows as they do, and remembers whose they are."""

    def __init__(self, program: Program, model: Architecture, dtype: DType, slots: int) -> None:
        self._program, self._model = program, model
        self._array = empty((slots, *model.cache_shape(0)), dtype, device=program.device)
        self._held: list[list[int]] = [[] for _ in range(slots)]
        self._long_from = getattr(model.layers[0].rotary, "long_from", None) or math.inf
        self._long = [False] * slots  # whether a slot's keys were turned as those of a long sequence

    def hidden(self, slot: int, ids: Sequence[int], reuse: bool = True) -> Iterator[DeviceArray]:
        """Bring a slot to these tokens. Gives the last layer's rows for those that were not there yet, in parts."""
        start = self._rewind(slot, ids if reuse else ids[:1], len(ids))
        for first in range(start, len(ids), CHUNK):
            part = ids[first : first + CHUNK]
            places = [(position, slot, self._long[slot]) for position in range(first, first + len(part))]
            rows: DeviceArray = self._program.prefill(np.int32(part), np.int32(places), self._array)[0]  # type: ignore[arg-type]
            self._held[slot] += part
            yield rows

    def scores(self, sequences: dict[int, list[int]]) -> Array:
        """For the token after each slot's sequence."""
        for slot, ids in sequences.items():
            if self._rewind(slot, ids, len(ids)) < len(ids) - 1:
                if len(sequences) == 1:
                    *_, rows = (rows.wait() for rows in self.hidden(slot, ids))
                    return np.asarray(self._program.scores(rows[-1:]).numpy())
                for rows in self.hidden(slot, ids):
                    rows.wait()
                self._rewind(slot, ids, len(ids))
        tokens = np.array([ids[-1] for ids in sequences.values()], np.int32)
        places = np.array([(len(ids) - 1, slot, self._long[slot]) for slot, ids in sequences.items()], np.int32)
        if len(sequences) == 1:
            scores = self._program.decode(tokens, places, self._array)[0]
        else:
            scores = self._program.scores(self._program.forward(tokens, places, self._array)[0])
        for slot, ids in sequences.items():
            self._held[slot].append(ids[-1])
        return np.asarray(scores.numpy())

    def _rewind(self, slot: int, ids: Sequence[int], length: int) -> int:
        """Keep what the slot shares with all but the last of `ids`, make room for `length`, and give what is kept."""
        held = self._held[slot]
        if self._long[slot] != (length > self._long_from):
            held.clear()
            self._long[slot] = not self._long[slot]
        del held[len(ids) - 1 :]
        if held != ids[: len(held)]:
            del held[next(at for at, token in enumerate(held) if token != ids[at]) :]
        if length > self._array.shape[-2]:
            self._grow(length)
        return len(held)

    def _grow(self, needed: int) -> None:
        old, device = self._array, self._program.device
        room = min(max(needed + _SPARE, old.shape[-2] * 3 // 2), self._model.context)
        if not backend_of(device).is_cpu:
            most = MOST_GPU_BYTES // (len(old) * math.prod(self._model.cache_shape(1)) * old.dtype.itemsize)
            if (room := min(room, most)) < needed:
                raise ArgumentError(
                    f"On a GPU the cache must stay under 4 GiB, or {most} positions.\nUse fewer tokens."
                )
        new = empty((len(old), *self._model.cache_shape(room)), old.dtype, device=device)
        for slot, held in enumerate(self._held):
            if held:
                new[slot, ..., : len(held), :] = old[slot, ..., : len(held), :]
        self._array = new

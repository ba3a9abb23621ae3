"""Sequences and the pages of their state. A new one takes over what it shares with any other that is still there."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shortrt.arrays.creation import empty
from shortrt.dtypes import Array
from shortrt.execution.program import Program
from shortrt.execution.steps import Steps
from shortrt.hal.device import Device
from shortrt.kernels.layers.paged.pages import PAGE
from shortrt.llm.layers import RECURRENT
from shortrt.llm.preparing import Facts

KEPT_BYTES, KEPT_SEQUENCES = 512 << 20, 64
_TEMPLATE_TAIL = 16  # tokens at the end of a prompt that a chat template may spell otherwise in the next turn


class Pools:
    """The states that have one window, and so one table. A page has the same number in each."""

    def __init__(self, device: Device, window: int | None, inputs: Sequence[Any]) -> None:
        self.window, self._device, self._inputs = window, device, inputs
        self.count, self.arrays = 0, list[Any]()  # Nothing is allocated yet, so that a failed model can start anew.
        self.page_bytes = sum(int(np.prod(each.shape[1:])) * each.dtype.itemsize for each in inputs)

    def needed(self, length: int) -> range:
        """The pages of a sequence that are read when it goes on from this length."""
        reach = length if self.window is None else 1 if self.window == RECURRENT else self.window - 1
        return range(max(length - reach, 0) // PAGE, -(-length // PAGE))

    def grow(self, count: int) -> None:
        old, self.count = self.count, max(count, self.count * 3 // 2)
        for at, each in enumerate(self._inputs):  # one at a time, so that few are there twice
            larger = empty((self.count, *each.shape[1:]), each.dtype, device=self._device)
            if old:
                larger[:old] = self.arrays[at]
            self.arrays[at : at + 1] = [larger]


@dataclass(eq=False)
class Tokens:
    """A sequence as far as it has been computed."""

    tables: list[dict[int, int]]  # for each `Pools`, its pages by their place in the sequence
    is_long: bool
    ids: list[int] = field(default_factory=list)
    mark: int = 0  # an earlier length from which it can go on, whatever its windows have left behind


class Work(NamedTuple):
    sequence: Tokens
    ids: Sequence[int]  # that it goes on with
    scored: int  # how many of the last get scores


class Sequences:
    def __init__(self, program: Program, facts: Facts, weight_bytes: int) -> None:
        self._device, self._facts, self._limit = program.device, facts, max(KEPT_BYTES, weight_bytes // 4)
        self._inputs, self._steps = program.main.signature.inputs, Steps(program.main)
        self.clear()

    def clear(self) -> None:
        self._open, self._kept, self._pools, first = list[Tokens](), list[Tokens](), list[Pools](), 3
        self._steps.forget()
        for window, count in self._facts.lifetimes:
            self._pools.append(Pools(self._device, window, self._inputs[first : first + count]))
            first += count + 1

    def is_long(self, ids: Sequence[int]) -> bool:
        return self._facts.long_from is not None and len(ids) > self._facts.long_from

    def open(self, ids: Sequence[int], prompt_length: int, reuses: bool) -> Tokens:
        """A sequence that has as many of these tokens as can be had without computing, except for the last."""
        new = Tokens([{} for _ in self._pools], self.is_long(ids))
        others = [each for each in (*self._open, *self._kept) if reuses and each.is_long == new.is_long]
        length, old = max(((self._shared(each, ids), each) for each in others), key=lambda x: x[0], default=(0, new))
        if old in self._kept and length == len(old.ids):
            self._kept.remove(new := old)
        self._open.append(new)
        if length and new is not old:
            self._fork(new, old, length)
        new.mark = max(prompt_length - _TEMPLATE_TAIL, 0) // PAGE * PAGE
        for at, pools in enumerate(self._pools):
            if pools.window is None:  # once for a whole prompt
                self._make_room(at, len(ids) // PAGE + 1 - len(new.tables[at]))
        return new

    def close(self, sequence: Tokens) -> None:
        self._open.remove(sequence)
        others = [each for each in self._kept if each.ids != sequence.ids[: len(each.ids)]]
        self._kept = [*others, sequence][-KEPT_SEQUENCES:]

    def _shared(self, old: Tokens, ids: Sequence[int]) -> int:
        """The greatest length from which both can go on."""
        count = min(len(old.ids), len(ids) - 1)
        if old.ids[:count] != ids[:count]:
            count = next(at for at in range(count) if old.ids[at] != ids[at])

        def is_there(length: int) -> bool:
            if length % PAGE and length < len(old.ids) and any(pools.window == RECURRENT for pools in self._pools):
                return False
            pairs = zip(self._pools, old.tables, strict=True)
            return all(page in table for pools, table in pairs for page in pools.needed(length))

        return next(filter(is_there, (count, *range(count // PAGE * PAGE, 0, -PAGE))), 0)

    def _fork(self, new: Tokens, old: Tokens, length: int) -> None:
        """Full pages are shared, since nothing writes them again."""
        new.ids = old.ids[:length]
        new.tables = [
            {page: own[page] for page in pools.needed(length)}
            for pools, own in zip(self._pools, old.tables, strict=True)
        ]
        for at, (pools, table) in enumerate(zip(self._pools, new.tables, strict=True)) if length % PAGE else ():
            source, target = table[length // PAGE], self._make_room(at, 1)[0]
            table[length // PAGE] = target
            for array in pools.arrays:
                array[target] = array[source]

    def _used(self, at: int, sequences: Iterable[Tokens]) -> set[int]:
        return {page for each in sequences for page in each.tables[at].values()}

    def _make_room(self, at: int, count: int) -> list[int]:
        """Gives at least so many free pages of one `Pools`. The sequences that ended first make way for them."""
        while True:
            used = [self._used(each, (*self._open, *self._kept)) for each in range(len(self._pools))]
            taken = sum(len(pages) * pools.page_bytes for pages, pools in zip(used, self._pools, strict=True))
            if not self._kept or taken + count * self._pools[at].page_bytes <= self._limit:
                break
            del self._kept[0]
        if len(used[at]) + count > self._pools[at].count:
            self._steps.forget()
            self._pools[at].grow(len(used[at]) + count)
        return [page for page in range(self._pools[at].count) if page not in used[at]]

    def run(self, batch: Sequence[Work]) -> Array:
        """Continue some sequences in one call. Gives the scores that were asked for."""
        tokens, wanted = list[tuple[int, ...]](), list[int]()
        for number, (sequence, ids, scored) in enumerate(batch):
            start, count = len(sequence.ids), len(ids)
            tokens += [(token, start + at, number, at, count - at, sequence.is_long) for at, token in enumerate(ids)]
            wanted += range(len(tokens) - scored, len(tokens))
        tables = [self._table(at, batch) for at in range(len(self._pools))]
        scores = self._call(np.array(tokens, np.int32), np.array(wanted, np.int32), *tables).wait().numpy()
        for sequence, ids, _ in batch:
            sequence.ids += ids
            for pools, table in zip(self._pools, sequence.tables, strict=True):
                if pools.window is not None:
                    for page in table.keys() - {*pools.needed(len(sequence.ids)), *pools.needed(sequence.mark)}:
                        del table[page]
        return np.asarray(scores)

    def _call(self, *given: Array) -> Any:
        states = (x for table, pools in zip(given[2:], self._pools, strict=True) for x in (table, *pools.arrays))
        if not len(given[1]):  # no scores, and so no result that a replay could give
            self._steps.forget()
        return self._steps.call(given, itertools.chain(given[:2], states))

    def _table(self, at: int, batch: Sequence[Work]) -> Array:
        """With new pages for the tokens to come."""
        stops = [-(-(len(work.sequence.ids) + len(work.ids)) // PAGE) for work in batch]
        table = np.zeros((len(batch), max(stops)), np.int32)
        for row, (sequence, _, _), stop in zip(table, batch, stops, strict=True):
            own = sequence.tables[at]
            if new := [page for page in range(len(sequence.ids) // PAGE, stop) if page not in own]:
                own.update(zip(new, self._make_room(at, len(new)), strict=False))
            row[list(own)] = list(own.values())
        return table

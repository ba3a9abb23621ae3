"""Placing the values of a run of dispatches in one buffer, so that those which are alive together do not overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shortrt.compiler.backend.vm import Function, Number

ALIGNMENT = 64


@dataclass(eq=False)
class Storage:
    """The memory of a value. It has no `buffer` until it is placed."""

    nbytes: Number
    likely: int = 0  # a guess at that
    owner: object = None  # the body that may overwrite it or hand it on. An argument or a constant has none.
    first: int = 0  # the steps of that body from which and until which it is alive
    last: int = 0
    buffer: str = ""
    offset: Number = 0


def place(f: Function, storages: Sequence[Storage]) -> Number:
    """Set their offsets, and give the bytes that they take.

    The largest take the lowest gap that fits their likely size. That only settles which lies above which: the offsets
    are then computed from the true sizes, so they are right for any.
    """
    order = sorted(storages, key=lambda each: -each.likely)
    firsts, lasts = (np.array([getattr(each, side) for each in order]) for side in ("first", "last"))
    starts, ends, rivals = np.zeros(len(order), object), np.zeros(len(order), object), []
    for at, storage in enumerate(order):
        others = np.flatnonzero((firsts <= storage.last) & (lasts >= storage.first))
        rivals.append(others[others != at])
        start, length = 0, max(storage.likely, 1)
        for other in sorted(others[others < at], key=starts.__getitem__):
            if starts[other] >= start + length:
                break
            start = max(start, ends[other])
        starts[at], ends[at] = start, start + length

    tops: dict[int, Number] = {}
    for at in sorted(range(len(order)), key=starts.__getitem__):
        storage = order[at]
        storage.offset = _highest(f, [tops[other] for other in rivals[at] if other in tops])
        tops[at] = f.apply("addi", storage.offset, f.aligned(f.apply("maxsi", storage.nbytes, 1), ALIGNMENT))
    return _highest(f, list(tops.values()))


def _highest(f: Function, numbers: Sequence[Number]) -> Number:
    """In one order, so that the layers of a model share the code."""
    top: Number = max((each for each in numbers if isinstance(each, int)), default=0)
    for name in sorted({each for each in numbers if isinstance(each, str)}, key=lambda name: (len(name), name)):
        top = name if top == 0 else f.apply("maxsi", top, name)
    return top

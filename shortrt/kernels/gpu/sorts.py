"""A merge sort in which each element has a thread, and what a scatter does with its sorted targets.

The elements stay where they are. What is sorted is `places`, which says for each rank where that element lies in its
row. These kernels take one element at a time, so a CPU can run them too.
"""
# ruff: noqa: B023 (Python runs the body of a kernel's loop once)

from collections.abc import Callable

import numpy as np

from shortrt.dtypes import DType
from shortrt.kernels import arithmetic
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, unravel
from shortrt.kernels.primitives.keys import Order
from shortrt.kernels.targets.machine import Machine

MERGED_BITS = 3  # A round merges 8 runs, which takes more searches than 2 but a third of the dispatches.
STRETCH = 1 << 15  # updates in a round. lavapipe ends a thread's loops after 65,535 steps.


def _position(pointer: Pointer) -> Value:
    return pointer.get().cast("index_cast", "index")


def _bisect(k: Kernel, start: Index, stop: Index, holds: Callable[[Value], Value]) -> Value:
    """The end of those places from `start` on for which something holds."""
    bounds = [k.lift(start, "index"), k.lift(stop, "index")]
    for _ in k.when(k.compare("slt", *bounds), carry=bounds):
        for _ in k.repeat(state := [k.lift(1, "i1"), *bounds]):
            _, low, high = state
            middle = low + (high - low) // 2
            is_within = holds(middle)
            low, high = k.select(is_within, middle + 1, low), k.select(is_within, high, middle)
            state[:] = k.compare("slt", low, high), low, high
        bounds[:] = state[1:]
    return bounds[0]


def merge(machine: Machine, merged: Tensor, x: Tensor, places: Tensor, step: Tensor, order: Order) -> Kernel:
    """One round, on x[row, place]. `step` holds its number, and how many elements of each row are wanted in the end.

    An element's new rank is its own in its run, plus the number of those before it in each of the other runs.
    """
    k = Kernel("merge", machine, typed=True)
    result, (elements, (rows, length)) = k.update(merged).pointer, k.input(x)
    sorted_places, numbers = k.input(places).pointer, k.input(step).pointer
    row, rank = unravel(k.distribute(rows * length, work=64), [rows, length])
    first = row * length
    width, wanted = k.lift(1, "index") << _position(numbers) * MERGED_BITS, _position(numbers + 1)

    def key(place: Value) -> Value:
        return order.key((elements + (first + place)).get())

    own_run = rank // width
    first_run = own_run >> MERGED_BITS << MERGED_BITS
    end_run = k.at_most(first_run + (1 << MERGED_BITS), (k.lift(length, "index") - 1) // width + 1)
    for _ in k.when(k.compare("slt", rank % width, wanted)):
        own_place = _position(sorted_places + (first + rank))
        own_key = key(own_place)

        def precedes(other_rank: Value) -> Value:
            place = _position(sorted_places + (first + other_rank))
            other_key = key(place)
            wins_tie = k.compare("eq", other_key, own_key) & k.compare("slt", place, own_place)
            return k.compare("slt", other_key, own_key) | wins_tie

        for run in k.range(first_run, end_run, carry=(ahead := [k.lift(0, "index")])):
            start = run * width
            stop = start + k.at_most(k.at_most(width, wanted), length - start)
            ahead[0] += _bisect(k, start, stop, precedes) - start
        (result + (first + first_run * width + ahead[0])).put(k.integer(own_place))
    return k


def last_of_equals(machine: Machine, lasts: Tensor, targets: Tensor, places: Tensor) -> Kernel:
    """For each of targets[row, update], the place of the last update in its row that has the same one."""
    k = Kernel("last_of_equals", machine, typed=True)
    result, (keys, (rows, length)), sorted_places = k.update(lasts).pointer, k.input(targets), k.input(places).pointer
    item = k.distribute(rows * length, work=64)
    first, own = item - item % length, (keys + item).get()

    def is_no_later(rank: Value) -> Value:
        return k.compare("sle", (keys + (first + _position(sorted_places + rank))).get(), own)

    end = _bisect(k, first, first + length, is_no_later)
    (result + item).put((sorted_places + (end - 1)).get())
    return k


def accumulate(
    machine: Machine,
    totals: Tensor,
    updates: Tensor,
    targets: Tensor,
    places: Tensor,
    step: Tensor,
    operator: str,
    dtype: DType,
) -> Kernel:
    """One round of applying updates[row, update, column] in their order, for a `STRETCH` of the sorted ones.

    `totals` starts with what each update's target holds. That of a target's last update ends as what it will hold.
    """
    k = Kernel("accumulate", machine, typed=True)
    result, (rows, length, columns) = k.update(totals)
    terms, keys, sorted_places, number = (k.input(each).pointer for each in (updates, targets, places, step))
    grid = [rows, k.at_most(length, STRETCH), columns]
    row, offset, column = unravel(k.distribute(grid[1] * rows * columns, work=8), grid)
    first, stretch_start = row * length, _position(number) * STRETCH
    start, stop = stretch_start + offset, stretch_start + k.at_most(length - stretch_start, STRETCH)

    def update_at(rank: Value) -> Value:
        return first + _position(sorted_places + (first + rank))

    def element(pointer: Pointer, update: Value) -> Value:
        stored = (pointer + (update * columns + column)).get()
        return k.compare("ne", stored, 0) if dtype == np.bool_ else stored

    for _ in k.when(k.compare("slt", start, stop)):
        own, previous = update_at(start), update_at(k.at_least(start - 1, 0))
        target = (keys + own).get()
        continues = k.compare("eq", (keys + previous).get(), target)
        for _ in k.when(~continues | k.compare("eq", offset, 0)):
            end = _bisect(k, start, stop, lambda rank: k.compare("eq", (keys + update_at(rank)).get(), target))
            total = [element(result, k.select(continues, previous, own))]
            for rank in k.range(start, end, carry=total):
                total[0] = arithmetic.compute(k, operator, [total[0], element(terms, update_at(rank))], [dtype, dtype])
            stored = total[0].cast("extui", "i8") if dtype == np.bool_ else total[0]
            (result + (update_at(end - 1) * columns + column)).put(stored)
    return k

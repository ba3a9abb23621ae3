"""Kernels that find the places of the first elements in some order, or of those that a mask picks.

Of two that are equal, the earlier comes first.
"""
# ruff: noqa: B023 (Python runs the body of a kernel's loop once)

from functools import reduce
from typing import NamedTuple

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Address, Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, static, unravel
from shortrt.kernels.primitives.keys import Order
from shortrt.kernels.targets.machine import Machine

_MOST_SHARES = 64  # of the rows, each with working memory for one
_MOST_COUNTED = 10  # vectors of keys, up to which comparing all pairs beats a radix sort
_MOST_DIGIT_BITS = 11
_ENOUGH_ROUNDS = 256  # elements of a group
_TOGETHER = 4  # vectors, for each time that a running best is loaded and stored


def insertion(machine: Machine, places: Tensor, x: Tensor, order: Order) -> Kernel:
    """A few along the middle axis of x[outer, place, inner]. Each lane keeps its best so far in registers, in order."""
    k = Kernel("insertion", machine)
    (result, (_, count, _)), (elements, (outer, length, inner)) = k.update(places), k.input(x)
    grid = [outer, ceil_div(inner, k.lanes)]
    slab, vector = unravel(k.distribute(grid[0] * grid[1], work=length * count * 4), grid)
    column, slots = vector * k.lanes, static(count)
    mask = None if isinstance(inner, int) and inner % k.lanes == 0 else k.first_lanes(inner - column)

    best = [k.lift(0, element, k.lanes) for _ in range(slots) for element in (order.element, "i32")]
    for place in k.range(0, length, carry=best):
        key = order.key((elements + ((slab * length + place) * inner + column)).get(k.lanes, mask))
        beats = [k.compare("slt", key, best[2 * slot]) | k.compare("sle", place, slot) for slot in range(slots)]
        for slot in reversed(range(slots)):
            for part, new in enumerate((key, k.integer(place))):
                at = 2 * slot + part
                entering = k.select(beats[slot - 1], best[at - 2], new) if slot else new
                best[at] = k.select(beats[slot], entering, best[at])
    for slot, found in enumerate(best[1::2]):
        (result + ((slab * count + slot) * inner + column)).put(found.cast("extui", "i64"), mask)
    return k


def listing(machine: Machine, places: Tensor, mask: Tensor) -> Kernel:
    """The places at which a mask holds go to the start of `places`, and their number to its end."""
    k = Kernel("listing", machine)
    result, (flags, (length,)) = k.update(places).pointer, k.input(mask)
    k.distribute(1, work=length)
    (result + length).put(list_places(flags, length, result).cast("index_cast", "i64"))
    return k


def list_places(flags: Pointer, length: Index, target: Pointer) -> Value:
    """Write the places of the bytes that are not 0, and give their number."""
    k = flags.code
    for start in k.range(0, length, 64, carry=(found := [k.lift(0, "index")])):
        holds = k.compare("ne", (flags + start).get(64, k.first_lanes(length - start, 64)), 0)
        bits = holds.reinterpret("i64", 1)
        for _ in k.range(0, _count("ctpop", bits), carry=(state := [found[0], bits])):
            size, rest = state
            (target + size).put((start + _count("cttz", rest)).cast("index_cast", target.element))
            state[:] = size + 1, rest & rest - 1
        found[0] = state[0]
    return found[0]


def _count(operation: str, bits: Value) -> Value:
    """Of its ones (ctpop), or its leading (ctlz) or trailing (cttz) zeros."""
    return bits.code.apply(f"math.{operation}", bits).cast("index_cast", "index")


class _List(NamedTuple):
    """Keys, and the places that they came from. There is room for a vector beyond the last."""

    keys: Pointer
    places: Pointer

    def at(self, offset: Index) -> "_List":
        return _List(self.keys + offset, self.places + offset)

    def put(self, key: Value, place: Value) -> None:
        self.keys.put(key)
        self.places.put(place)


def sort(machine: Machine, places: Tensor, x: Tensor, order: Order) -> Kernel:
    """Any number along the rows of x[row, place].

    If they are few, it first sorts the best of each of twice as many groups. The wanted elements are no worse than as
    many of those, and that bar leaves hardly more than them to be sorted.
    """
    k = Kernel("sort", machine)
    (result, (_, count)), (elements, (rows, length)) = k.update(places), k.input(x)
    shares, room = k.at_most(rows, _MOST_SHARES), length + k.lanes
    lists = _List(k.output([shares, 2, room], order.element), k.output([shares, 2, room], "i32"))
    share = k.distribute(shares * k.at_most(count, 1), work=ceil_div(rows, _MOST_SHARES) * (length + count * 32))
    own = lists.at(share * room * 2)
    groups = k.lift(ceil_div(count * 2, k.lanes) * k.lanes, "index")
    is_few = k.compare("sle", groups * 2, length)

    for row in k.range(share * rows // shares, (share + 1) * rows // shares):
        source = elements + row * length
        state = [k.lift(order.last, order.element), k.lift(0, "index")]
        for stage in k.range(k.select(is_few, 0, 1), 2, carry=state):
            (found,) = k.branch(
                k.compare("eq", stage, 0),
                lambda: [_best_of_groups(k, order, source, length, groups, own)],
                lambda: [_candidates(k, order, source, length, state[0], count, own)],
            )
            (start,) = k.branch(
                k.compare("sle", found, _MOST_COUNTED * k.lanes),
                lambda: [_sort_by_counting(k, own, room, found)],
                lambda: [_sort_by_digits(k, order, own, room, found)],
            )
            state[:] = (own.keys + (start + count - 1)).get(), start
        for rank in k.range(0, count, k.lanes):
            ranked = (own.places + (state[1] + rank)).get(k.lanes)
            (result + (row * count + rank)).put(ranked.cast("extui", "i64"), k.first_lanes(count - rank))
    return k


def _best_of_groups(k: Kernel, order: Order, source: Pointer, length: Index, groups: Value, target: _List) -> Value:
    """The groups interleave, so that neighbours, which tend to be alike, fall into different ones."""
    rounds = length // groups
    for group in k.range(0, groups, k.lanes):
        (target.keys + group).put(k.lift(order.last, order.element, k.lanes))
    sparseness = k.at_most(rounds // _ENOUGH_ROUNDS + 1, 8)  # Any sample gives a bar, and a smaller one a lower bar.
    for first in k.range(0, rounds, sparseness * _TOGETHER):
        sources = [source + k.at_most(first + at, rounds - 1) * groups for at in range(_TOGETHER)]
        for group in k.range(0, groups, k.lanes):
            keys = [order.key((each + group).get(k.lanes)) for each in sources]
            (target.keys + group).put(reduce(k.at_most, [*keys, (target.keys + group).get(k.lanes)]))
    return groups


def _candidates(
    k: Kernel, order: Order, source: Pointer, length: Index, bar: Value, wanted: Index, target: _List
) -> Value:
    """List the elements that are no worse than `bar`, and give their number. Ties with it count only while needed."""
    found, whole = [k.lift(0, "index")], k.lift(length - length % k.lanes, "index")

    def take(start: Value, mask: Value | None) -> None:
        keys = order.key((source + start).get(k.lanes, mask))
        passes = k.compare("sle", keys, bar)
        for _ in k.when(k.any(passes), carry=found):
            passes &= k.compare("ne", keys, bar) | k.compare("slt", found[0], wanted)
            found[0] = _append(k, target, found[0], keys, start, passes & mask if mask else passes)

    for start in k.range(0, whole, k.lanes, carry=found):
        take(start, None)
    for start in k.range(whole, length, k.lanes, carry=found):
        take(start, k.first_lanes(length - start))
    return found[0]


def _append(k: Kernel, target: _List, size: Value, keys: Value, start: Value, chosen: Value) -> Value:
    """Add some lanes to a list, and give its new size. All are written behind it first, and then those move up."""
    end, bits = target.at(size), chosen.reinterpret(f"i{k.lanes}", 1).cast("extui", "i32")
    end.put(keys, k.iota() + k.integer(start))
    count = _count("ctpop", bits)
    for at in k.range(0, count % k.lanes, carry=(rest := [bits])):
        lane = _count("cttz", rest[0])
        end.at(at).put((end.keys + lane).get(), k.integer(start + lane))
        rest[0] &= rest[0] - 1
    return size + count


def _sort_by_counting(k: Kernel, given: _List, room: Index, size: Value) -> Value:
    """Each key's rank is the number of those before it. Gives the offset of the sorted list."""
    for start in k.range(0, size, k.lanes):
        keys, numbers = (given.keys + start).get(k.lanes), k.iota() + k.integer(start)
        for other in k.range(0, size, carry=(ranks := [k.lift(0, "i32", k.lanes)])):
            rival = (given.keys + other).get()
            wins_tie = k.compare("eq", rival, keys) & k.compare("slt", k.integer(other), numbers)
            ranks[0] = k.select(k.compare("slt", rival, keys) | wins_tie, ranks[0] + 1, ranks[0])
        for pointer in given:
            assert isinstance(pointer, Address)
            (pointer + room).put_each(ranks[0], (pointer + start).get(k.lanes), k.first_lanes(size - start))
    return k.lift(room, "index")


def _sort_by_digits(k: Kernel, order: Order, given: _List, room: Index, size: Value) -> Value:
    """A radix sort from the lowest digit, of the bits in which the keys differ. Gives the offset of the sorted list."""
    counts = k.stack(1 << _MOST_DIGIT_BITS).view("i32")
    lowest, highest = _extremes(k, given.keys, size)
    bits = order.bits - _count("ctlz", highest - lowest)
    size_bits = 32 - _count("ctlz", k.integer(size))
    rounds = k.at_least(ceil_div(bits, k.at_most(size_bits - 1, _MOST_DIGIT_BITS)), 1)
    digit_bits = k.at_least(ceil_div(bits, rounds), 1)
    digits = k.lift(1, "index") << digit_bits

    for shift in k.range(0, bits, digit_bits, carry=(offset := [k.lift(0, "index")])):
        source, target = given.at(offset[0]), given.at(room - offset[0])

        def next_in_bucket(key: Value) -> Value:
            digit = ((key - lowest) >> shift.cast("index_cast", order.element)).cast("index_cast", "index")
            counter = counts + (digit & digits - 1)
            counter.put((before := counter.get()) + 1)
            return before.cast("index_cast", "index")

        for digit in k.range(0, digits, k.lanes):
            (counts + digit).put(k.lift(0, "i32", k.lanes))
        for at in k.range(0, size):
            next_in_bucket((source.keys + at).get())
        for digit in k.range(0, digits, carry=(total := [k.lift(0, "i32")])):
            count = (counts + digit).get()
            (counts + digit).put(total[0])
            total[0] += count
        for at in k.range(0, size):
            key = (source.keys + at).get()
            target.at(next_in_bucket(key)).put(key, (source.places + at).get())
        offset[0] = room - offset[0]
    return offset[0]


def _extremes(k: Kernel, keys: Pointer, size: Value) -> tuple[Value, Value]:
    """Of at least a vector of keys."""
    for start in k.range(0, size, k.lanes, carry=(found := [keys.get(k.lanes)] * 2)):
        vector = (keys + k.at_most(start, size - k.lanes)).get(k.lanes)
        found[:] = k.at_most(found[0], vector), k.at_least(found[1], vector)
    return k.fold(found[:1], k.at_most), k.fold(found[1:], k.at_least)

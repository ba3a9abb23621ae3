"""Non-maximum suppression on a CPU. It may stop early, so it takes the boxes from a heap instead of sorting them."""

from collections.abc import Callable

from shortrt.kernels.cpu.sorts import list_places
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.targets.machine import Machine

Order = Callable[[Value, Value], Value]  # whether one place belongs above another


def _at(pointer: Pointer, place: Value) -> Value:
    return (pointer + place.cast("index_cast", "index")).read()


def _falling(keys: Pointer) -> Order:
    """The larger key first, and of two equal ones the earlier."""
    k = keys.code

    def above(a: Value, b: Value) -> Value:
        first, second = _at(keys, a), _at(keys, b)
        return k.compare("ogt", first, second) | k.compare("oeq", first, second) & k.compare("slt", a, b)

    return above


def _sink(heap: Pointer, size: Index, start: Index, entry: Value, above: Order) -> None:
    """Put an entry at `start` of a heap that is not empty, or as far below as it belongs."""
    k = heap.code
    for _ in k.repeat(state := [k.lift(1, "i1"), k.lift(start, "index")]):
        left = state[1] * 2 + 1
        a, b = ((heap + k.at_most(left + side, size - 1)).read() for side in (0, 1))
        child = k.select(right := above(b, a), b, a)
        moves = k.compare("slt", left, size) & above(child, entry)
        (heap + state[1]).store(k.select(moves, child, entry))
        state[:] = moves, k.select(right, left + 1, left)


def _heapify(heap: Pointer, size: Index, above: Order) -> None:
    for done in heap.code.range(0, size // 2):
        _sink(heap, size, start := size // 2 - 1 - done, (heap + start).read(), above)


def suppression(
    machine: Machine, boxes: Tensor, scores: Tensor, passes: Tensor, overlap: Tensor, kept: Tensor
) -> Kernel:
    """Non-maximum suppression of boxes[batch, box, 4], low corner first, by scores[batch, class, box].

    Of the boxes that pass, the places of the best that overlap no better one go to the start of each row of `kept`.
    """
    k = Kernel("suppression", machine)
    corners, (keys, (batch, classes, count)) = k.input(boxes).pointer, k.input(scores)
    flags, limit, (result, (*_, most)) = k.input(passes).pointer, k.input(overlap).pointer, k.update(kept)
    heaps, sides = k.output([batch, classes, count], "i32"), k.output([batch, classes, 5, most])
    row = k.distribute(batch * classes * k.at_most(most, 1), work=count * 16)
    heap, above, known = heaps + row * count, _falling(keys + row * count), sides + row * most * 5
    found = list_places(flags + row * count, count, heap)
    _heapify(heap, found, above)
    for _ in k.when(k.compare("sgt", found, 0)):
        for _ in k.repeat(state := [k.lift(1, "i1"), found, k.lift(0, "index")]):
            best, left, taken = heap.read(), state[1] - 1, state[2]
            _sink(heap, k.at_least(left, 1), 0, (heap + left).read(), above)
            first = corners + (row // classes * count + best.cast("index_cast", "index")) * 4
            own = [(first + at).read() for at in range(4)]
            own.append((own[2] - own[0]) * (own[3] - own[1]))
            for start in k.range(0, taken, k.lanes, carry=(hits := [k.lift(0)])):
                other = [(known + (at * most + start)).load(taken - start) for at in range(5)]
                height, width = (k.at_most(own[i + 2], other[i + 2]) - k.at_least(own[i], other[i]) for i in (0, 1))
                shared = k.at_least(height, 0) * k.at_least(width, 0)
                hits[0] = k.select(k.compare("ogt", shared / (own[4] + other[4] - shared), limit.read()), 1, hits[0])
            for _ in k.when(k.compare("oeq", k.fold(hits), 0), carry=(now := [taken])):
                (result + (row * most + taken)).store(best)
                for at, side in enumerate(own):
                    (known + (at * most + taken)).store(side)
                now[0] = taken + 1
            state[:] = k.compare("sgt", left, 0) & k.compare("slt", now[0], most), left, now[0]
    return k

"""Reading and writing the lanes of a vector, which lie evenly spaced in memory or wherever they like."""

from collections.abc import Sequence

from shortrt.kernels.language.pointers import WIDTHS, Address
from shortrt.kernels.language.values import Code, Index, Value

WIDEST_STRIDE = 8  # up to which it is faster to load all that lies between the lanes
_LINE, _FAR = 64, 1024  # bytes
_ROWS_AHEAD = 8


def all_lanes(k: Code, lanes: int) -> Value:
    return k.lift(k.lift(1, "i1"), "i1", lanes)


def _reversed(x: Value) -> Value:
    return x.code.shuffle(x, x, range(x.lanes - 1, -1, -1))


def read_spaced(first: Address, stride: int, lanes: int, mask: Value | None, count: "Index | None") -> Value:
    """For a stride from -1 to `WIDEST_STRIDE`. Nothing is read beyond the last lane that the mask has."""
    k = first.code
    if stride == 1:
        return first.get(lanes, mask)
    if stride == -1:
        return _reversed((first + (1 - lanes)).get(lanes, mask and _reversed(mask)))
    places = range(0, lanes * stride, stride)
    if mask is None:
        half = lanes * stride // 2
        front, back = first.get(half), (first + (half - stride + 1)).get(half)
        return k.shuffle(front, back, [at if at < half else at + stride - 1 for at in places])
    if count is not None:
        spaced = k.first_lanes((k.at_most(count, lanes) - 1) * stride + 1, lanes * stride)
    else:
        none = k.lift(k.lift(0, "i1"), "i1", lanes)
        spaced = k.shuffle(mask, none, [lanes if at % stride else at // stride for at in range(lanes * stride)])
    whole = first.get(lanes * stride, spaced)
    return k.shuffle(whole, whole, places)


def fetch_ahead(first: Address, pitch: Index, lanes: int) -> None:
    """Ask for the same columns of a later row. The hardware does not look beyond a page."""
    if not isinstance(pitch, int) or pitch * WIDTHS[first.element] >= _FAR:
        for line in range(0, lanes, _LINE // WIDTHS[first.element]):
            (first + pitch * _ROWS_AHEAD + line).prefetch()


def read_scattered(buffer: Address, offsets: Value, mask: Value | None, may_follow: bool) -> Value:
    """With `may_follow`, the offsets are often consecutive, as those of a reflection are away from its edges."""
    k, lanes = buffer.code, offsets.lanes
    wanted = mask or all_lanes(k, lanes)

    def gather() -> list[Value]:
        return [buffer.get_each(offsets.cast("index_cast", "i64"), wanted)]

    if not may_follow:
        return gather()[0]
    jumps = k.compare("ne", offsets, k.iota(lanes, "index") + offsets[0]) & wanted
    return k.branch(k.any(jumps), gather, lambda: [(buffer + offsets[0]).get(lanes, mask)])[0]


def interleave(vectors: Sequence[Value]) -> Value:
    """The first lane of each, then the second of each, and so on."""
    k, count, lanes = vectors[0].code, len(vectors), vectors[0].lanes
    joined = [*vectors, *[vectors[-1]] * (2 ** (count - 1).bit_length() - count)]
    while len(joined) > 2:
        joined = [k.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(joined[::2], joined[1::2], strict=True)]
    return k.shuffle(joined[0], joined[1], [part * lanes + lane for lane in range(lanes) for part in range(count)])

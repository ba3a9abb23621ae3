"""Sizes for dynamic axes. A model seldom says which it takes, so each function gives several, to try in order."""

from collections.abc import Callable, Iterator

from shortrt.checking.axes import Axes, Sizes

# From an axis and the number of its symbol to a size. The leading axis is usually the batch. Images may have to be
# large or divisible, audio long, and axes of different names equal.
_GUESSES: list[Callable[[int, int], int]] = [
    lambda axis, number: 2 + 3 * number + 3 * (axis > 0),
    lambda axis, number: 2 + 5 * axis,
    lambda axis, number: 2 + 3 * number if axis else 1,
    lambda axis, number: 32 + 32 * number if axis else 2 + 2 * number,
    lambda axis, number: 32 * axis or 2,
    lambda axis, number: 3 if axis == 1 else 32 * axis or 2,
    lambda axis, number: 224 if axis else 2,
    lambda axis, number: 4000 + 800 * number if axis else 2 + 2 * number,
    lambda axis, number: 4,
    lambda axis, number: 32 * axis or 1,
    lambda axis, number: 512 if axis else 1,
]
# Exporters also name the axes that a model fixes. These are the usual shapes of images and of spectrograms.
_USUAL = [*((1, 3, side, side) for side in (224, 256, 384, 512, 640)), (1, 80, 3000), (1, 128, 3000)]
# Just past a power of two, so that a kernel does several whole tiles or blocks and then a ragged one. Blocks of rows
# and of keys have 128.
_RAGGED = (261, 133, 67, 37, 19, 7)
_STRIDE = 32  # A network that halves an image five times needs multiples of this.
_MOST_ALONE = 4  # symbols that are each tried at 1 by themselves


def first(axes: Axes) -> Iterator[Sizes]:
    """Small ones that differ from one another and from 1."""
    if (example := axes.of_example()) is not None:
        yield example
    for guess in _GUESSES:
        yield {symbol: guess(place, number) for number, (symbol, place) in enumerate(axes.places.items())}
    for shape in _USUAL:
        if axes.ranks == {len(shape)}:
            yield {symbol: shape[place] for symbol, place in axes.places.items()}
    yield dict.fromkeys(axes.places, 1)


def long(axes: Axes, base: Sizes) -> Iterator[Sizes]:
    """Long sequences and large images. Axes that were equal stay so, and the second may be a count of channels."""
    ranks = {size: rank for rank, size in enumerate(sorted(set(base.values())))}
    for length in _RAGGED:
        ragged = {symbol: max(length, size + 5) + 6 * ranks[size] for symbol, size in base.items()}
        rounded = {symbol: -(-size // _STRIDE) * _STRIDE for symbol, size in ragged.items()}
        for grown, lowest in ((ragged, 1), (rounded, 1), (ragged, 2), (rounded, 2)):
            if changes := {symbol: grown[symbol] for symbol, place in axes.places.items() if place >= lowest}:
                yield base | changes
                yield base | changes | _leading(axes, 1)
    yield {symbol: 2 * size for symbol, size in base.items()}
    yield {symbol: size + 1 for symbol, size in base.items()}
    yield {symbol: max(size - 1, 1) for symbol, size in base.items()}


def many(axes: Axes, base: Sizes) -> Iterator[Sizes]:
    """Large batches."""
    return (base | _leading(axes, size) for size in (*_RAGGED, 256, 4, 3))


def whole(axes: Axes, base: Sizes) -> Iterator[Sizes]:
    """Whole tiles and no ragged one."""
    yield {symbol: 64 if place else 16 for symbol, place in axes.places.items()}
    yield {symbol: 64 if place else base[symbol] for symbol, place in axes.places.items()}


def single(axes: Axes, base: Sizes) -> list[Sizes]:
    """Sizes of 1, one at a time, sizes of 2, and an empty past. These are all to be tried."""
    alone = [base | {symbol: 1} for symbol in list(base)[:_MOST_ALONE]]
    empty = [base | {symbol: 0} for symbol in base if "past" in symbol.lower()]
    return [*alone, dict.fromkeys(base, 2), *empty[:1]]


def consistent(axes: Axes, sizes: Sizes) -> Iterator[Sizes]:
    """The sizes with a decoder's mask as long as it has to be, then as they are."""
    if total := axes.total():
        symbol, parts = total
        yield sizes | {symbol: sum(sizes[part] for part in parts)}
    yield sizes


def _leading(axes: Axes, size: int) -> Sizes:
    return {symbol: size for symbol, place in axes.places.items() if not place}

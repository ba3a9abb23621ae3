"""One tile's way from the image to its points, and from their products to the result.

The transforms mix all the pixels of a tile, and rely on cancellation to part them again. A NaN, an infinity or a pixel
far larger than its neighbours would spoil results whose windows do not cover it. Such a tile's first point is made NaN,
which reaches its products and has it convolved directly.
"""

import itertools
import math
from collections.abc import Sequence

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, unravel
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.image import Image, Joined, Window
from shortrt.kernels.layers.panels import accumulate
from shortrt.kernels.layers.winograd.transforms import Tiling, chunks, from_image, points, to_results
from shortrt.kernels.weights.packing import into_panels

# A tile's mean square may be this many times that of its weakest central pixel.
_MOST_CONTRAST = 228


class Tiled:
    """An image cut into tiles. Along a dilated axis, that many tiles interleave."""

    def __init__(
        self, k: Kernel, x: Tensor | Joined, window: Window, tiling: Tiling, fill: Tensor | float = 0.0
    ) -> None:
        self._k, self.window, self.tiling = k, window, tiling
        self.image = Image(k, x, window, fill, overhangs=True)
        self.steps = [step if axis.results > 1 else 1 for axis, step in zip(tiling, window.dilations, strict=True)]
        batch, *sizes = self.image.positions
        spans = zip(tiling, sizes, self.steps, strict=True)
        self.grid = [batch, *(ceil_div(size, axis.results * step) * step for axis, size, step in spans)]
        self.depth = chunks(tiling) * self.image.channels  # of a point

    def place(self, tile: Value) -> list[Value]:
        """That of its first result."""
        batch, *numbers = unravel(tile, self.grid)
        spans = zip(self.tiling, numbers, self.steps, strict=True)
        return [batch, *(n // step * (axis.results * step) + n % step for axis, n, step in spans)]

    def spread(self, tile: Value, target: Pointer, stride: int, groups: int = 1) -> None:
        """Transform one tile. The channels of each of its points lie `stride` after those of the last."""
        k, image, tiling, channels = self._k, self.image, self.tiling, self.image.depth
        corner, is_float = image.corner_at(self.place(tile)), image.element == "f32"
        squares = [k.lift(0)] * 3 * is_float
        for chunk in k.range(0, chunks(tiling) * image.segments, carry=squares):
            *numbers, number = unravel(chunk, [*(axis.chunks for axis in tiling), image.segments])
            segment = image.segment(number)
            taps = [[n * axis.taps + at for at in range(axis.points)] for axis, n in zip(tiling, numbers, strict=True)]
            pixels = [image.pixel(corner, tap, segment) for tap in itertools.product(*taps)]
            for channel in k.range(0, channels, k.lanes, carry=squares):
                count = channels - channel if channels % k.lanes else None
                values = [(pixel + channel).load(count) for pixel in pixels]
                for at, value in enumerate(values if is_float else ()):
                    squares[at % 3] = k.fma(value, value, squares[at % 3])
                for at, value in enumerate(from_image(tiling, values)):
                    place = target + (chunk * channels + channel) + at * stride
                    if count is None:
                        place.store(value)
                    else:
                        place.put(value, k.first_lanes(count))
        if is_float:
            mean = k.fold([squares[0] + squares[1] + squares[2]]) * (1 / (points(tiling) * chunks(tiling)))
            # Unordered, so that a NaN counts. The tiny term lets a tile of zeros pass.
            for _ in k.when(k.compare("uge", mean, k.fma(self._weakest(corner), _MOST_CONTRAST, 1e-32))):
                for first in k.range(0, channels, channels // groups):
                    (target + first).store(k.lift(math.nan, "f32", 1))

    def _weakest(self, corner: Sequence[Value]) -> Value:
        """The least sum of squares among central pixels, one of which every window of the tile covers."""
        k, image, window, (batch, *starts) = self._k, self.image, self.window, corner
        coordinates: list[list[Value]] = []
        for axis, start, taps, step, size in zip(
            self.tiling, starts, window.sizes, window.dilations, image.sizes, strict=True
        ):
            last = axis.results - 1
            central = {(last + taps - 1) // 2} if last < taps else {*range(taps - 1, last, taps), last}
            # In place of one in the padding stands the nearest of the image that the tile has.
            lowest = (start + window.before[len(coordinates)] * step) % step
            highest = size - 1 - (k.at_least(size - 1 - lowest, 0)) % step
            coordinates.append([k.at_least(k.at_most(start + at * step, highest), lowest) for at in sorted(central)])
        places, depth = list(itertools.product(*coordinates)), image.depth
        for number in k.range(0, image.segments, carry=(squares := [k.lift(0)] * len(places))):
            pixels = [image.pixel([batch, *place], [0] * len(starts), image.segment(number)) for place in places]
            for channel in k.range(0, depth, k.lanes, carry=squares):
                for at, pixel in enumerate(pixels):
                    value = (pixel + channel).load(depth - channel if depth % k.lanes else None)
                    squares[at] = k.fma(value, value, squares[at])
        while len(squares) & len(squares) - 1:
            squares.append(squares[0])
        return k.fold([k.fold(squares)], k.at_most)


class Result:
    """The convolution's result. `weights` are its own, for the tiles that are convolved directly."""

    def __init__(self, k: Kernel, tiled: Tiled, weights: Array, epilogue: Epilogue) -> None:
        self._k, self._tiled, (self._depth, self._columns) = k, tiled, weights.shape[-2:]
        self._per_group = self._columns * self._depth // tiled.image.channels
        is_exact = weights.dtype.kind == "i"
        self._panels = None if is_exact else k.constant(into_panels(weights.reshape(-1, self._columns), k.lanes))
        self._output = Output(k, [*tiled.image.positions, self._columns], epilogue)

    def gather(self, tile: Value, source: Pointer, stride: int) -> None:
        """Transform one tile's products back and store them. They lie as `spread` leaves its points."""
        k, tiled, tiling, columns = self._k, self._tiled, self._tiled.tiling, self._columns
        place = tiled.place(tile)
        finished = k.stack(math.prod(axis.results for axis in tiling) * k.lanes)
        for column in k.range(0, columns, k.lanes):
            count = columns - column if columns % k.lanes else None
            products = [(source + column + at * stride).load(count) for at in range(points(tiling))]
            for at, value in enumerate(to_results(tiling, products)):
                (finished + at * k.lanes).store(value if self._panels else value.cast("sitofp", "f32") * 0.25)
            for _ in k.when(k.compare("uno", products[0][0], products[0][0])) if self._panels else ():
                self._directly(place, column, finished)

            def store(axis: int, position: Value, slot: Index) -> None:
                if axis == len(tiling):
                    self._output.store(position, column, (finished + slot * k.lanes).load(), count)  # noqa: B023
                    return
                results, step = tiling[axis].results, tiled.steps[axis]
                size, first = tiled.image.positions[1 + axis], place[1 + axis]
                inside = k.at_most(ceil_div(k.at_least(size - first, 0), step), results)
                for at in k.range(0, inside) if results > 1 else [0]:
                    store(axis + 1, position * size + first + at * step, slot * results + at)

            store(0, place[0], 0)

    def _directly(self, place: Sequence[Value], column: Value, finished: Pointer) -> None:
        """A vector of columns for each of a tile's results, a line of them at a time."""
        assert self._panels is not None
        k, window, image = self._k, self._tiled.window, self._tiled.image
        depth = self._depth // image.segments
        *outer, length = (axis.results for axis in self._tiled.tiling)
        corner, taps = image.corner_at(place), math.prod(window.sizes) * image.segments
        for line in k.range(0, math.prod(outer)):
            sums = [k.lift(0)] * length
            for tap in k.range(0, taps, carry=sums):
                *offsets, last, number = unravel(tap, [*window.sizes, image.segments])
                offsets = [offset + at for offset, at in zip(offsets, unravel(line, outer), strict=True)]
                pixels = [image.pixel(corner, [*offsets, last + at], image.segment(number)) for at in range(length)]
                given = [pixel + column // self._per_group * depth for pixel in pixels]
                accumulate(k, sums, given, self._panels + (column * taps + tap * k.lanes) * depth, depth)
            for at, value in enumerate(sums):
                (finished + (line * length + at) * k.lanes).store(value)

"""Fixed-size windows over an array, so that a fixed-shape program can run over an input of any size."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

from shortrt.arrays.array import DeviceArray, fresh
from shortrt.arrays.values import convert
from shortrt.dtypes import Array
from shortrt.errors import ArgumentError
from shortrt.hal.device import backend_of
from shortrt.layout.grid import Grid
from shortrt.layout.strided import Ints, IntsLike


@dataclass(frozen=True, eq=False)
class Tile:
    """One window. `coord` and `valid` have an entry for each tiled axis, and leave the halo out."""

    array: DeviceArray  # the tile with its halo: a view if all of it lies in the array, else a padded copy
    coord: Ints  # where in the array the tile starts
    valid: Ints  # how many of its elements lie in the array


class Tiles(Sequence[Tile]):
    """The tiles of an array in row-major order. Each is made when it is asked for."""

    def __init__(self, x: DeviceArray, grid: Grid, fill: Array, numbers: range) -> None:
        self._x, self._grid, self._fill, self._numbers = x, grid, fill, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Tile]:
        return map(self._tile, self._numbers)

    @overload
    def __getitem__(self, key: int) -> Tile: ...
    @overload
    def __getitem__(self, key: slice) -> "Tiles": ...
    def __getitem__(self, key: int | slice) -> "Tile | Tiles":
        if isinstance(key, slice):
            return Tiles(self._x, self._grid, self._fill, self._numbers[key])
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"index {key} is out of bounds for {len(self)} tiles")
        return self._tile(self._numbers[key])

    def split(self, n: int) -> list["Tiles"]:
        """Deal the tiles out in turn to `n` workers, so that no two shares differ by more than one."""
        if operator.index(n) < 1:
            raise ArgumentError(f"split() needs at least one worker, but got {n}.")
        return [self[worker::n] for worker in range(n)]

    def _tile(self, number: int) -> Tile:
        cell = self._grid.cell(number)
        window = inside = self._x[cell.in_array]
        if inside.shape != self._grid.window:
            window = fresh(backend_of(inside.device), self._grid.window, inside.dtype, "tiles()")
            window.copy_from(self._fill)
            window[cell.in_window] = inside
        return Tile(window, cell.coord, cell.valid)

    def __repr__(self) -> str:
        grid = self._grid
        return f"<{len(self)} tiles of {grid.tile} with a halo of {grid.halo}, over {grid.shape}>"


def tiles(x: DeviceArray, tile: IntsLike, *, halo: IntsLike = 0, fill: Any = 0) -> Tiles:
    """Cut the leading axes of `x` into tiles of shape `tile`, each with `halo` more elements on every side.

    All windows have one shape: where one reaches outside `x`, it holds `fill`.

    >>> [(t.coord, t.valid, t.array.shape) for t in tiles(zeros((5, 3), np.float32), (4,), halo=1)]
    [((0,), (4,), (6, 3)), ((4,), (1,), (6, 3))]
    """
    if not isinstance(x, DeviceArray):
        raise ArgumentError(f"tiles() takes a DeviceArray, but got {type(x).__name__}. Use asarray() first.")
    grid, value = Grid(x.shape, tile, halo), convert(fill, x.dtype, "tiles(): fill")
    if value.ndim:
        raise ArgumentError(f"tiles(): fill must be one value, but got shape {value.shape}.")
    return Tiles(x, grid, value.copy(), range(grid.size))

"""Shape, signed strides and offset: where each element of a view lies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from operator import index
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

Ints = tuple[int, ...]
IntsLike = SupportsIndex | Iterable[SupportsIndex]

_new = object.__new__


def as_ints(values: Any, what: str) -> Ints:
    """One integer, or a sequence of them, as a tuple of Python ints."""
    try:
        return tuple(map(index, values))
    except TypeError:
        try:
            return (index(values),)
        except TypeError:
            raise TypeError(f"{what} must be an integer or a sequence of integers, but got {values!r}.") from None


def as_shape(shape: IntsLike) -> Ints:
    sizes = as_ints(shape, "shape")
    if sizes and min(sizes) < 0:
        raise ValueError(f"negative dimensions are not allowed, but got shape {sizes}.")
    return sizes


def row_major(shape: Sequence[int]) -> Ints:
    """The strides of a dense array. An empty axis counts as 1, so that no stride looks like a broadcast."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def merge_axes(shape: Ints, *strides: Ints) -> tuple[Ints, tuple[Ints, ...]]:
    """Drop unit axes, and join the neighbours that every operand walks as one axis. Row-major order is kept."""
    if 0 in shape:
        return (0,), ((1,),) * len(strides)
    sizes: list[int] = []
    steps: list[list[int]] = []
    for size, *step in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if sizes and steps[-1] == [size * inner for inner in step]:
            sizes[-1] *= size
            steps[-1] = step
        else:
            sizes.append(size)
            steps.append(step)
    return tuple(sizes), tuple(zip(*steps, strict=True)) if sizes else ((),) * len(strides)


class Layout:
    """An immutable map from coordinates to offsets, counted in elements. Row-major unless `strides` are given.

    >>> print(Layout((4, 6))[1:, ::-2])
    (3,3):(6,-2)+11

    Two layouts are equal when they have one shape and send every coordinate to the same offset.
    """

    __slots__ = ("_contiguous", "_offset", "_shape", "_strides")
    _shape: Ints
    _strides: Ints
    _offset: int
    _contiguous: bool | None  # None until someone asks

    def __init__(self, shape: IntsLike, strides: IntsLike | None = None, offset: SupportsIndex = 0) -> None:
        self._shape = as_shape(shape)
        self._offset = index(offset)
        if strides is None:
            self._strides, self._contiguous = row_major(self._shape), True
        else:
            self._strides, self._contiguous = as_ints(strides, "strides"), None
            if len(self._strides) != len(self._shape):
                raise ValueError(f"Shape {self._shape} needs {len(self._shape)} strides, but got {self._strides}.")

    @property
    def shape(self) -> Ints:
        """The length of each axis."""
        return self._shape

    @property
    def strides(self) -> Ints:
        """The elements from one to the next along each axis."""
        return self._strides

    @property
    def offset(self) -> int:
        """Where the element at coordinate (0, ..., 0) lies."""
        return self._offset

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self._shape)

    @property
    def cosize(self) -> int:
        """The number of elements from the lowest address touched to the highest; 0 if there are none."""
        low, high = extent(self)
        return high - low

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are one run of memory, in row-major order."""
        if self._contiguous is None:
            self._contiguous = True if 0 in self._shape else _is_dense(self._shape, self._strides)
        return self._contiguous

    def __getitem__(self, key: Any) -> Layout:
        """NumPy's basic indexing: integers, slices, `None` and `...`."""
        # Every view of an array comes through here, so it is one loop that calls no Python function.
        shape, strides, offset = self._shape, self._strides, self._offset
        sizes: Ints = ()
        steps: Ints = ()
        axis, rank = 0, len(shape)
        items = key if type(key) is tuple else (key,)
        for item in items:
            kind = type(item)
            if kind is slice and axis < rank:
                start, stop, step = item.indices(shape[axis])
                stride = strides[axis]
                size = stop - start if step == 1 else -((start - stop) // step)
                if size > 0:
                    offset += start * stride
                    sizes += (size,)
                    steps += (stride * step if size > 1 else stride,)
                else:
                    sizes += (0,)
                    steps += (stride,)
                axis += 1
            elif kind is int and axis < rank:
                size = shape[axis]
                if not -size <= item < size:
                    raise IndexError(f"index {item} is out of bounds for axis {axis} with size {size}")
                offset += (item + size if item < 0 else item) * strides[axis]
                axis += 1
            elif item is None:
                sizes += (1,)
                steps += (0,)
            elif item is ...:
                end = rank + 1
                seen = False
                for other in items:
                    if other is ...:
                        if seen:
                            raise IndexError("an index can only have a single ellipsis ('...')")
                        seen = True
                    if seen and other is not None:
                        end -= 1
                if end > axis:
                    sizes += shape[axis:end]
                    steps += strides[axis:end]
                    axis = end
            else:
                return self[_plain_key(key, rank)]
        view = _new(Layout)
        view._shape = sizes + shape[axis:]
        view._strides = steps + strides[axis:]
        view._offset = offset
        view._contiguous = None
        return view

    def slice(self, base: IntsLike, shape: IntsLike) -> Layout:
        """The window of `shape` whose first element is at `base`. A size of -1 reaches to the end of its axis."""
        starts, sizes = as_ints(base, "base"), list(as_ints(shape, "shape"))
        if not len(starts) == len(sizes) == len(self._shape):
            raise ValueError(
                f"A window of shape {self._shape} needs {len(self._shape)} starts and sizes, "
                f"but got {starts} and {tuple(sizes)}."
            )
        offset = self._offset
        for axis, (start, size, length) in enumerate(zip(starts, sizes, self._shape, strict=True)):
            if size < -1:
                raise ValueError(f"The size of axis {axis} must be at least 0, or -1 for the rest, but got {size}.")
            if start < 0 or start + max(size, 0) > length:
                raise IndexError(
                    f"A window at {start} of size {size} is out of bounds for axis {axis} with size {length}."
                )
            if size == -1:
                sizes[axis] = length - start
            offset += start * self._strides[axis]
        return make_layout(tuple(sizes), self._strides, self._offset if 0 in sizes else offset)

    def reshape(self, shape: IntsLike) -> Layout:
        """The same elements in the same order, with `shape`, which may hold one -1. Raises where NumPy would copy."""
        sizes = _resolve_wildcard(as_ints(shape, "shape"), prod(self._shape))
        if self.is_contiguous:
            view = make_layout(sizes, row_major(sizes), self._offset)
            view._contiguous = True
            return view
        # From the inside out, each new axis takes a factor of one evenly spaced run; it cannot span two.
        run_sizes, (run_strides,) = merge_axes(self._shape, self._strides)
        runs = list(zip(run_sizes, run_strides, strict=True))
        left, stride = 1, 1
        strides = []
        for size in reversed(sizes):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % size:
                raise ValueError(f"Cannot reshape {self} to {sizes} without a copy. Call .contiguous() first.")
            strides.append(stride)
            left, stride = left // size, stride * size
        return make_layout(sizes, tuple(reversed(strides)), self._offset)

    def transpose(self, *axes: Any) -> Layout:
        """Permute the axes; with none given, reverse them."""
        shape, strides = self._shape, self._strides
        if not axes or (len(axes) == 1 and axes[0] is None):
            return make_layout(shape[::-1], strides[::-1], self._offset)
        order = as_ints(axes[0] if len(axes) == 1 else axes, "axes")
        if sorted(order) != [*range(len(shape))]:
            if len(order) != len(shape):
                raise ValueError(f"axes {order} don't match an array of {len(shape)} dimensions.")
            order = normalize_axis_tuple(order, len(shape), "axes")
        return make_layout(tuple([shape[a] for a in order]), tuple([strides[a] for a in order]), self._offset)

    def broadcast_to(self, shape: IntsLike) -> Layout:
        """Repeat unit axes, and add leading ones, with a stride of 0."""
        sizes = as_shape(shape)
        added = len(sizes) - len(self._shape)
        if added >= 0:
            strides = [0] * added
            for have, stride, want in zip(self._shape, self._strides, sizes[added:], strict=True):
                if have != want and have != 1:
                    break
                strides.append(stride if have == want else 0)
            else:
                return make_layout(sizes, tuple(strides), self._offset)
        raise ValueError(f"could not broadcast shape {self._shape} to {sizes}.")

    def squeeze(self, axis: IntsLike | None = None) -> Layout:
        """Drop the given unit axes, or all of them."""
        shape, strides = self._shape, self._strides
        if axis is None:
            kept = [a for a, size in enumerate(shape) if size != 1]
        else:
            dropped = normalize_axis_tuple(as_ints(axis, "axis"), len(shape))
            for a in dropped:
                if shape[a] != 1:
                    raise ValueError(f"cannot squeeze axis {a} of shape {shape}: its size is not 1.")
            kept = [a for a in range(len(shape)) if a not in dropped]
        return make_layout(tuple([shape[a] for a in kept]), tuple([strides[a] for a in kept]), self._offset)

    def expand_dims(self, axis: IntsLike) -> Layout:
        """Insert unit axes, at these positions of the result."""
        shape, strides = self._shape, self._strides
        if type(axis) is int and 0 <= axis <= len(shape):
            added: Sequence[int] = (axis,)
        else:
            axes = as_ints(axis, "axis")
            added = sorted(normalize_axis_tuple(axes, len(shape) + len(axes)))
        for a in added:
            stride = shape[a] * strides[a] if a < len(shape) else 1  # keeps a dense layout's strides row-major
            shape, strides = (*shape[:a], 1, *shape[a:]), (*strides[:a], stride, *strides[a:])
        return make_layout(shape, strides, self._offset)

    def coalesce(self) -> Layout:
        """The layout of the lowest rank that visits the same offsets in the same order."""
        shape, (strides,) = merge_axes(self._shape, self._strides)
        return make_layout(shape, strides, self._offset)

    def _key(self) -> tuple[Any, ...]:
        if 0 in self._shape:
            return (self._shape,)
        return self._shape, self._offset, *(s for n, s in zip(self._shape, self._strides, strict=True) if n != 1)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Layout) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self._shape, self._strides, self._offset)

    def __str__(self) -> str:
        shape, strides = (",".join(map(str, values)) for values in (self._shape, self._strides))
        return f"({shape}):({strides})" + (f"{self._offset:+}" if self._offset else "")

    def __repr__(self) -> str:
        return f"Layout({self._shape}, {self._strides}, offset={self._offset})"


def make_layout(shape: Ints, strides: Ints, offset: int) -> Layout:
    """A Layout from tuples of Python ints, unchecked."""
    layout = _new(Layout)
    layout._shape = shape
    layout._strides = strides
    layout._offset = offset
    layout._contiguous = None
    return layout


def extent(layout: Layout) -> tuple[int, int]:
    """The lowest element touched and one past the highest. An empty layout gives (0, 0), which any storage holds."""
    low = high = layout._offset
    for size, stride in zip(layout._shape, layout._strides, strict=True):
        if size == 0:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high + 1


def is_broadcast(layout: Layout) -> bool:
    """Whether an axis repeats elements."""
    shape, strides = layout._shape, layout._strides
    return 0 in strides and 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides, strict=True))


def _is_dense(shape: Ints, strides: Ints) -> bool:
    expected, axis = 1, len(shape)
    while axis:
        axis -= 1
        if shape[axis] != 1:
            if strides[axis] != expected:
                return False
            expected *= shape[axis]
    return True


def _resolve_wildcard(shape: Ints, size: int) -> Ints:
    if shape and min(shape) < 0:
        if min(shape) < -1 or shape.count(-1) > 1:
            raise ValueError(f"A shape may hold one -1 and no other negative size, but got {shape}.")
        known = -prod(shape)
        if known and size % known == 0:
            return tuple([size // known if n == -1 else n for n in shape])
    elif prod(shape) == size:
        return shape
    raise ValueError(f"cannot reshape array of size {size} into shape {shape}.")


def _plain_key(key: Any, rank: int) -> tuple[Any, ...]:
    """`key` with its integers as Python ints, or the reason why it is no basic index for this rank."""
    items = tuple(map(_plain_item, key if isinstance(key, tuple) else (key,)))
    indexed = sum(item is not None and item is not ... for item in items)
    if indexed > rank:
        raise IndexError(f"too many indices for array: array is {rank}-dimensional, but {indexed} were indexed")
    return items


def _plain_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if not isinstance(item, bool | np.bool_) and getattr(item, "ndim", 0) == 0:  # to NumPy a bool is a mask
        try:
            return index(item)
        except TypeError:
            pass
    raise IndexError(
        f"Only integers, slices, None and ... make a view, but got an index of type {type(item).__name__}."
    )

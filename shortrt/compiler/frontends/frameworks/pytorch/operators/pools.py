"""Adaptive pools. PyTorch's own definitions hold only for the sizes that they were traced with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from onnxscript import opset18 as op

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten, positions

_WORKING = {ir.DataType.FLOAT16: ir.DataType.FLOAT, ir.DataType.BFLOAT16: ir.DataType.FLOAT}


class _Windows(NamedTuple):
    """Along one axis. Both are [window, tap], and a short window repeats its last element."""

    places: Any
    is_own: Any  # the tap is no such repeat


def _windows(x: Any, axis: int, wanted: Any) -> _Windows:
    length = op.Gather(op.Shape(x), axis)
    count = op.Squeeze(wanted) if isinstance(wanted, ir.Value) else op.Constant(value_int=wanted)
    numbers, divisor = positions(count, 1), op.Max(count, 1)
    starts, stops = numbers * length / divisor, ((numbers + 1) * length + divisor - 1) / divisor
    places = starts + positions((length + divisor * 2 - 2) / divisor)
    return _Windows(op.Min(places, stops - 1), places < stops)


def _even_window(x: Any, counts: Sequence[Any]) -> list[int] | None:
    """If all windows are alike, they are those of a plain pool, which has a kernel."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    is_even = all(isinstance(n, int) and isinstance(count, int) and count and n % count == 0 for n, count in pairs)
    return [n // count for n, count in pairs] if is_even else None


def _plain(pool: Any, x: Any, window: list[int]) -> Any:
    if len(x.shape) == len(window) + 2:
        return pool(x, kernel_shape=window, strides=window)
    return op.Squeeze(pool(op.Unsqueeze(x, [0]), kernel_shape=window, strides=window), [0])


def _average(x: Any, output_size: Sequence[Any]) -> Any:
    """One axis at a time, from the first, along which whole rows are vectors."""
    if window := _even_window(x, output_size):
        return _plain(op.AveragePool, x, window)
    rank, y = len(x.shape), op.Cast(x, to=_WORKING.get(x.dtype, x.dtype))
    for axis, count in enumerate(output_size, rank - len(output_size)):
        places, is_own = _windows(x, axis, count)
        is_own = op.Unsqueeze(is_own, list(range(2, rank + 1 - axis))) if axis < rank - 1 else is_own
        terms = op.Where(is_own, op.Gather(y, places, axis=axis), op.CastLike(0, y))
        y = op.ReduceSum(terms, [axis + 1], keepdims=False) / op.ReduceSum(op.CastLike(is_own, y), [1], keepdims=False)
    return op.CastLike(y, x)


def _largest(x: Any, output_size: Sequence[Any]) -> Any:
    rank, y = len(x.shape), x
    axes = range(rank - len(output_size), rank)
    windows = {axis: _windows(x, axis, count).places for axis, count in zip(axes, output_size, strict=True)}
    if window := _even_window(x, output_size):
        return _plain(lambda *args, **named: op.MaxPool(*args, **named)[0], x, window), _places(x, windows)
    for axis, places in windows.items():
        y = op.ReduceMax(op.Gather(y, places, axis=axis), [axis + 1], keepdims=False)
    return y, _places(x, windows)


def _places(x: Any, windows: dict[int, Any]) -> Any:
    """Of each window's first maximum in its image, which is why the last axis comes first. Most programs drop them."""
    image = op.Shape(x, start=min(windows))
    numbers = op.Expand(op.Reshape(positions(op.ReduceProd(image, keepdims=False)), image), op.Shape(x))
    for axis, places in reversed(windows.items()):
        taps = op.Gather(x, places, axis=axis)
        chosen = op.GatherElements(op.Gather(numbers, places, axis=axis), op.ArgMax(taps, axis=axis + 1), axis=axis + 1)
        x, numbers = op.ReduceMax(taps, [axis + 1], keepdims=False), op.Squeeze(chosen, [axis + 1])
    return numbers


POOLS: Table = {
    **dict.fromkeys((aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default), _average),
    **dict.fromkeys((aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default), _largest),
}

"""Recognising floats that are whole numbers times a scale, as a quantised model's weights are."""

import numpy as np

from shortrt.dtypes import Array

_MOST = 255  # of a level less its zero point


def weight_levels(weights: Array) -> tuple[Array, Array] | None:
    """Whole numbers of at most 255, and a scale for each place of the last axis.

    They are found from the floats, since those may have been transposed or cut up since they were dequantised.
    """
    flat = weights.reshape(-1, weights.shape[-1]).T
    ordered = np.sort(np.abs(flat), axis=1)
    gaps, largest = np.diff(ordered, axis=1, prepend=np.float32(0)), ordered[:, -1:]
    top = np.rint(largest / gaps.min(1, keepdims=True, where=gaps > 0, initial=np.inf))
    missed = ~_are_whole(flat, largest, top)
    # One row is enough to tell that weights were never quantised.
    for places in (np.flatnonzero(missed)[:1], np.flatnonzero(missed)[1:]):
        top[places, 0] = _search(flat[places])
        if not top[places].all():
            return None
    scales = _scales(largest, top)
    levels = np.rint(flat / scales)
    kind = np.int8 if levels.min() >= -128 and levels.max() <= 127 else np.int16
    return levels.astype(kind).T.reshape(weights.shape), scales[:, 0]


def _scales(largest: Array, top: Array) -> Array:
    return np.where(top > 0, largest / np.maximum(top, 1), 1)


def _are_whole(rows: Array, largest: Array, top: Array) -> Array:
    """For each row, whether it is whole numbers of a scale if its largest number is `top` of them."""
    scales = _scales(largest, top)
    errors = np.abs(np.rint(rows / scales) * scales - rows)
    return np.asarray((errors <= 2.0**-21 * largest).all(1) & (top[:, 0] <= _MOST))


def _search(rows: Array) -> Array:
    """The `top` of each row, or 0. A short row may have no two levels that are neighbours."""
    largest, found = np.abs(rows).max(1, keepdims=True), np.zeros(len(rows), np.float32)
    for top in (127, *range(1, _MOST + 1)):  # the first is what a scale for each channel gives
        if (places := np.flatnonzero(found == 0)).size:
            fits = _are_whole(rows[places], largest[places], np.full((len(places), 1), top, np.float32))
            found[places[fits]] = top
    return found

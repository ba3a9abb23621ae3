"""Moving the pixels of an image to other places."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from shortrt.kernels.language.kernel import Buffer, Kernel, Tensor
from shortrt.kernels.language.values import Index, Value, product, static, unravel
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.targets.machine import Machine


class Taps(NamedTuple):
    """What the results along an axis are made of: [tap, result] of i32 places, and of weights if there are several."""

    places: Tensor
    weights: Tensor | None = None


def resample(machine: Machine, x: Tensor, axes: Sequence[Taps], epilogue: Epilogue) -> Kernel:
    """x[batch, *spatial, channels] read through the taps of each spatial axis, whose places must lie within it."""
    k = Kernel("resample", machine)
    pointer, (batch, *spatial, channels) = k.input(x)
    tables = [(k.input(places), None if weights is None else k.input(weights)) for places, weights in axes]
    *outer, width = (places.shape[1] for places, _ in tables)
    output, count = (
        Output(k, [batch, *outer, width, channels], epilogue),
        math.prod(static(p.shape[0]) for p, _ in tables),
    )
    line = k.distribute(batch * product(outer), width * channels * (2 * count + 2) // k.lanes)

    def taps(places: Buffer, weights: Buffer | None, at: Index) -> list[tuple[Value, Value | None]]:
        offsets = [tap * places.shape[1] + at for tap in range(static(places.shape[0]))]
        found = [(places.pointer + each).read().cast("index_cast", "index") for each in offsets]
        return [
            (place, weights and (weights.pointer + each).read()) for place, each in zip(found, offsets, strict=True)
        ]

    image, *coordinates = unravel(line, [batch, *outer])
    for across in k.range(0, width):
        sources = []
        for chosen in itertools.product(
            *(taps(*pair, at) for pair, at in zip(tables, [*coordinates, across], strict=True))
        ):
            pixel, factor = image, k.lift(1)
            for (place, weight), size in zip(chosen, spatial, strict=True):
                pixel, factor = pixel * size + place, factor if weight is None else factor * weight
            sources.append((pointer + pixel * channels, factor))
        for column in k.range(0, channels, k.lanes):
            left = channels - column if channels % k.lanes else None
            (first, factor), *others = sources
            total = (first + column).load(left) * factor
            for source, factor in others:
                total = k.fma((source + column).load(left), factor, total)
            output.store(line * width + across, column, total, left)
    return k

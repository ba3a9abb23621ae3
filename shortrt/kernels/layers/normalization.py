"""Layer and root-mean-square normalisation of the last axis, and the statistics of groups of channels."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, product, static, unravel
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.sums import summing
from shortrt.kernels.targets.machine import Machine

RUN = 128  # pixels that stay in the cache for a second pass


class Norm(NamedTuple):
    """One that another kernel applies as it reads a row."""

    gain: Tensor | None
    bias: Tensor | None
    epsilon: float
    centered: bool


def normalized(k: Kernel, norm: Norm | None, width: int) -> Callable[[Pointer], Callable[..., Value]]:
    """`reader(row)(column, count)` gives a vector of the normalised row."""
    if norm is None:
        return lambda row: lambda column, count=None: (row + column).load(count)
    gain, bias = (k.input(each).pointer if each else None for each in (norm.gain, norm.bias))

    def read(row: Pointer) -> Callable[..., Value]:
        center, factor = statistics(k, row, width, norm.epsilon, norm.centered)

        def load(column: Index, count: "Index | None" = None) -> Value:
            x = ((row + column).load(count) - center) * factor
            x = x * (gain + column).load(count) if gain else x
            return x + (bias + column).load(count) if bias else x

        return load

    return read


def statistics(k: Kernel, row: Pointer, width: Index, epsilon: float, centered: bool) -> tuple[Value, Value]:
    """What to subtract from a row, and what to multiply it by then."""
    whole, rest, count = width - width % k.lanes, width % k.lanes, k.number(width)

    def mean(term: Callable[[Value], Value]) -> Value:
        total = [k.select(k.first_lanes(rest), term((row + whole).load(rest)), k.lift(0)) if rest else k.lift(0)]
        for column in summing(k, whole, k.lanes, total):
            total[0] = total[0] + term((row + column).load())
        return k.fold(total) / count

    center = mean(lambda values: values) if centered else k.lift(0)
    return center, 1 / k.root(mean(lambda values: (values - center) * (values - center)) + epsilon)


def normalization(machine: Machine, x: Tensor, epsilon: float, centered: bool, epilogue: Epilogue) -> Kernel:
    """d / sqrt(mean(d^2) + epsilon), where d is x, less its mean if `centered`. Scale and bias are in the epilogue."""
    k = Kernel("normalization", machine)
    pointer, shape = k.input(x)
    width = shape[-1]
    output, item = Output(k, shape, epilogue), k.distribute(product(shape[:-1]), work=width)
    center, factor = statistics(k, row := pointer + item * width, width, epsilon, centered)
    for column in k.range(0, width, k.lanes):
        left = width - column if width % k.lanes else None
        output.store(item, column, ((row + column).load(left) - center) * factor, left)
    return k


def moments(machine: Machine, x: Tensor) -> Kernel:
    """From [batch, *spatial, channels] to [batch, runs of pixels, 2, channels]: means, and squared deviations."""
    k = Kernel("moments", machine)
    pointer, (batch, *spatial, channels) = k.input(x)
    pixels = product(spatial)
    runs = ceil_div(pixels, RUN)
    result = k.output([batch, runs, 2, channels])
    image, run = unravel(item := k.distribute(batch * runs, channels * (RUN // 2)), [batch, runs])
    start, length = pointer + (image * pixels + run * RUN) * channels, k.at_most(pixels - run * RUN, RUN)
    vectors = max(n for n in (1, 2, 4) if n == 1 or static(channels) % (n * k.lanes) == 0)
    for column in k.range(0, channels, vectors * k.lanes):
        count = channels - column if channels % k.lanes else None
        means, squares = [k.lift(0)] * vectors, [k.lift(0)] * vectors
        for pixel in k.range(0, length, carry=means):
            for v in range(vectors):
                means[v] += (start + (pixel * channels + column + v * k.lanes)).load(count)
        means = [total / k.number(length) for total in means]
        for pixel in k.range(0, length, carry=squares):
            for v in range(vectors):
                deviation = (start + (pixel * channels + column + v * k.lanes)).load(count) - means[v]
                squares[v] = k.fma(deviation, deviation, squares[v])
        for v, half in itertools.product(range(vectors), range(2)):
            (result + ((item * 2 + half) * channels + column + v * k.lanes)).store((means, squares)[half][v], count)
    return k


def group_statistics(machine: Machine, parts: Tensor, x: Tensor, groups: int, epsilon: float) -> Kernel:
    """From the `moments` of x to [2, batch, channels]: the mean of each channel's group, and 1 over its deviation."""
    k = Kernel("group_statistics", machine)
    pointer, (batch, runs, _, channels) = k.input(parts)
    pixels, size = product(k.input(x).shape[1:-1]), static(channels) // groups
    result = k.output([2, batch, channels])
    image, group = unravel(k.distribute(batch * groups, runs * (size * 8)), [batch, groups])

    def average(term: Callable[[Value, Value, Value], Value]) -> Value:
        for run in summing(k, runs, 1, total := [k.lift(0, "f32", 1)]):
            start, length = pointer + ((image * runs + run) * 2 * channels + group * size), pixels - run * RUN
            for at in k.range(0, size, carry=(part := [k.lift(0, "f32", 1)])):
                part[0] += term((start + at).read(), (start + channels + at).read(), k.number(k.at_most(length, RUN)))
            total[0] += part[0]
        return total[0] / k.number(pixels * size)

    first = (pointer + (image * runs * 2 * channels + group * size)).read()  # so that a large mean loses no digits
    center = first + average(lambda mean, _, length: (mean - first) * length)
    variance = average(lambda mean, squares, length: squares + (mean - center) * (mean - center) * length)
    for at in k.range(0, size):
        (place := result + (image * channels + group * size + at)).store(center)
        (place + batch * channels).store(1 / k.root(variance + epsilon))
    return k

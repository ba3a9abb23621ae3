"""A kernel that is nothing but an epilogue, and the range that dynamic quantisation takes."""

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import Value, ceil_div, product, unravel
from shortrt.kernels.layers.epilogue import OPERATORS, Epilogue, Output
from shortrt.kernels.targets.machine import Machine

_RUN = 4096  # elements of a row in one item
_TOGETHER = 4  # vectors, so that a comparison need not wait for the last


def elementwise(machine: Machine, x: Tensor, epilogue: Epilogue) -> Kernel:
    k = Kernel("elementwise", machine)
    pointer, (*outer, width) = k.input(x)
    output, grid = Output(k, [*outer, width], epilogue), [product(outer), ceil_div(width, _RUN)]
    work = k.at_most(width, _RUN) * (len(epilogue.steps) + 4) // k.lanes
    row, run = unravel(k.distribute(product(grid), work), grid)
    end = k.at_most(run * _RUN + _RUN, width)
    whole = end - end % k.lanes
    for column in k.range(run * _RUN, whole, k.lanes):
        output.store(row, column, (pointer + (row * width + column)).floats())
    for column in k.range(whole, end, k.lanes) if width % k.lanes else ():
        output.store(row, column, (pointer + (row * width + column)).floats(end - column), end - column)
    return k


def quantization_range(machine: Machine, x: Tensor) -> Kernel:
    """The scale and the zero point that spread the elements and 0 over the range from 0 to 255. NaN is passed over."""
    k = Kernel("quantization_range", machine)
    pointer, shape = k.input(x)
    result, count, step = k.output([2]), product(shape), _TOGETHER * k.lanes
    k.distribute(1, 1)
    ends = [k.lift(0)] * (2 * _TOGETHER)

    def include(at: int, values: Value) -> None:
        ends[2 * at : 2 * at + 2] = k.at_most(ends[2 * at], values), k.at_least(ends[2 * at + 1], values)

    for start in k.range(0, count - count % step, step, carry=ends):
        for at in range(_TOGETHER):
            include(at, (pointer + (start + at * k.lanes)).load())
    for start in k.range(count - count % step, count, k.lanes, carry=ends):
        include(0, (pointer + start).load(count - start))
    low, high = k.fold(ends[::2], k.at_most, most=1), k.fold(ends[1::2], k.at_least, most=1)
    result.store(scale := k.select(k.compare("oeq", low, high), k.lift(1, "f32", 1), (high - low) / 255))
    (result + 1).store(OPERATORS["Round"](k, k.at_most((0 - low) / scale, 255)))
    return k

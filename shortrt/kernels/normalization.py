"""Layer and root-mean-square normalisation of the last axis."""

from collections.abc import Callable

from shortrt.kernels.epilogue import Epilogue, Output
from shortrt.kernels.kernel import Kernel, Tensor
from shortrt.kernels.language import Value, product
from shortrt.kernels.machine import Machine


def normalization(machine: Machine, x: Tensor, epsilon: float, centered: bool, epilogue: Epilogue) -> Kernel:
    """d / sqrt(mean(d^2) + epsilon), where d is x, less its mean if `centered`. Scale and bias are in the epilogue."""
    k = Kernel("normalization", machine)
    pointer, shape = k.input(x)
    width = shape[-1]
    output, item = Output(k, shape, epilogue), k.distribute(product(shape[:-1]), work=width)
    row, whole, rest = pointer + item * width, width - width % k.lanes, width % k.lanes
    count = k.number(width)

    def mean(term: Callable[[Value], Value]) -> Value:
        total = [k.select(k.first_lanes(rest), term((row + whole).load(rest)), k.lift(0)) if rest else k.lift(0)]
        for column in k.range(0, whole, k.lanes, carry=total):
            total[0] = total[0] + term((row + column).load())
        return k.fold(total) / count

    center = mean(lambda values: values) if centered else k.lift(0)
    factor = 1 / k.apply("math.sqrt", mean(lambda values: (values - center) * (values - center)) + epsilon)
    for column in k.range(0, width, k.lanes):
        left = width - column if rest else None
        output.store(item, column, ((row + column).load(left) - center) * factor, left)
    return k

"""Layer and root-mean-square normalisation of the last axis."""

from collections.abc import Callable

from shortrt.compiler.kernels.code import Value, product
from shortrt.compiler.kernels.epilogue import Epilogue, Output
from shortrt.compiler.kernels.kernel import Kernel, Tensor
from shortrt.compiler.recipes import Machine


def normalization(machine: Machine, x: Tensor, epsilon: float, centered: bool, epilogue: Epilogue) -> Kernel:
    """d / sqrt(mean(d^2) + epsilon), where d is x, less its mean if `centered`. Scale and bias are in the epilogue."""
    k = Kernel("normalization", machine)
    pointer, shape = k.input(x)
    width = shape[-1]
    output = Output(k, shape, epilogue, product(shape[:-1]), work=width)
    row, whole, rest = pointer + output.item * width, width - width % k.lanes, width % k.lanes
    count = k.number(width)

    def mean(term: Callable[[Value], Value]) -> Value:
        total = [k.select(k.first_lanes(rest), term(k.load(row + whole, rest)), k.lift(0)) if rest else k.lift(0)]
        for column in k.range(0, whole, k.lanes, carry=total):
            total[0] = total[0] + term(k.load(row + column))
        return k.sum_of_lanes(total[0]) / count

    center = mean(lambda values: values) if centered else k.lift(0)
    factor = 1 / k.math("math.sqrt", mean(lambda values: (values - center) * (values - center)) + epsilon)
    for column in k.range(0, width, k.lanes):
        left = width - column if rest else None
        output.store(output.item, column, (k.load(row + column, left) - center) * factor, left)
    return k

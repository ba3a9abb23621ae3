"""Kernels that walk along one axis: running sums and products, and the place of an extreme."""

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import product, unravel
from shortrt.kernels.targets.machine import Machine


def running(machine: Machine, x: Tensor, axis: int, adds: bool) -> Kernel:
    """Each element combined with all before it along an axis."""
    k = Kernel("running", machine)
    source, shape = k.input(x)
    outer, length, inner = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
    result = k.output(shape, x.element)
    row, column = unravel(k.distribute(outer * inner, length * 4), [outer, inner])
    for step in k.range(0, length, carry=(total := [k.lift(int(not adds), x.element, 1)])):
        term = (source + (at := (row * length + step) * inner + column)).read()
        total[0] = total[0] + term if adds else total[0] * term
        (result + at).store(total[0])
    return k


def extreme(machine: Machine, x: Tensor, axis: int, largest: bool, last: bool) -> Kernel:
    """The place of the largest or smallest element along an axis, which the result lacks. It is the first or `last`.

    A NaN is both, as in NumPy, PyTorch and JAX.
    """
    k = Kernel("extreme", machine)
    source, shape = k.input(x)
    outer, length, inner = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
    k.require(k.compare("sgt", length, 0), "an extreme is taken of no elements")
    result = k.output(shape[:axis] + shape[axis + 1 :], "i64")
    row, column = unravel(item := k.distribute(outer * inner, length * 4), [outer, inner])
    start = source + (row * length * inner + column)
    predicate = ("u" if x.element == "f32" else "s") + ("g" if largest else "l") + ("e" if last else "t")
    for step in k.range(1, length, carry=(best := [start.read(), k.lift(0, "index")])):
        wins = k.compare(predicate, value := (start + step * inner).read(), best[0])
        if x.element == "f32":  # the comparison also holds if the best so far is NaN
            is_number = k.compare("oeq", best[0], best[0])
            wins = k.select(is_number, wins, k.compare("une", value, value) if last else is_number)
        best[:] = k.select(wins, value, best[0]), k.select(wins, step, best[1])
    (result + item).store(best[1].cast("index_cast", "i64"))
    return k

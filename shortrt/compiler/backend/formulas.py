"""Computing on the host the formulas of a graph, and those by which a kernel sizes its results and its grid."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from shortrt.compiler.backend.vm import Function, Number
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.language.values import Index

_OPERATIONS = {
    "Add": "addi",
    "Mul": "muli",
    "Quotient": "divsi",
    "Remainder": "remsi",
    "Least": "minsi",
    "Greatest": "maxsi",
    "Less": "slt",
    "Equal": "eq",
}


class Formulas:
    def __init__(self, function: Function, find: Callable[[Size], Number]) -> None:
        """`find` gives the value of a symbol that is not `known`."""
        self._function, self._find = function, find
        self.known: dict[Size, Number] = {}

    @contextmanager
    def block(self) -> Iterator[None]:
        """For code that may not run."""
        known = dict(self.known)
        with self._function.block():
            yield
        self.known = known

    def __call__(self, size: Size) -> Number:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size not in self.known:
            self.known[size] = self._compute(size)
        return self.known[size]

    def _compute(self, size: Size) -> Number:
        f = self._function
        if size.is_Symbol:
            return self._find(size)
        if size.is_Pow:
            return functools.reduce(functools.partial(f.apply, "muli"), [self(size.base)] * int(size.exp))
        given = list(map(self, size.args))
        if isinstance(size, sizes.Select):
            return f.select(*given)
        if isinstance(size, sizes.Broadcast):
            return functools.reduce(lambda a, b: f.select(f.apply("eq", a, 1), b, a), given)
        return functools.reduce(functools.partial(f.apply, _OPERATIONS[type(size).__name__]), given)


def in_kernel(f: Function, given: Mapping[str, Number]) -> Callable[[Index], Number]:
    """What a kernel's first part computes, given its numbers by their names."""
    known = dict(given)

    def compute(x: Index) -> Number:
        if isinstance(x, int):
            return x
        if x.name not in known:
            operation, *parts = x.formula
            values = list(map(compute, parts))
            if operation == "constant":
                known[x.name] = values[0]
            else:
                known[x.name] = f.select(*values) if operation == "select" else f.apply(operation, *values)
        return known[x.name]

    return compute

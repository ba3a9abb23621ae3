"""Element-wise operators that a kernel applies to its results before storing them: bias, activation, residual."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shortrt.dtypes import Array
from shortrt.kernels.arithmetic import compute, cost
from shortrt.kernels.arithmetic.conversions import FLOAT32
from shortrt.kernels.language.kernel import Buffer, Kernel, Tensor
from shortrt.kernels.language.pointers import WIDTHS
from shortrt.kernels.language.values import Code, Index, Value, unravel
from shortrt.kernels.layers import levels

_LINE = 64  # bytes in a cache line
_BRIEF = 6  # instructions
_ARITHMETIC = (
    "Abs", "Add", "Celu", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish",
    "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul", "Neg", "PRelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid",
    "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Tanh",
)  # fmt: skip


def _on_floats(name: str) -> Callable[..., Value]:
    return lambda k, *inputs, **options: compute(k, name, inputs, [FLOAT32] * len(inputs), **options)


# Each takes its inputs, then its options by keyword. The names are the usual ones of a graph's operators.
OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: _on_floats(name) for name in _ARITHMETIC},
    "Entry": levels.entry,
    "Level": levels.level,
    "MulAdd": Code.fma,
    "Narrow": lambda k, x: x,  # a whole number, which the result's element type holds
    "Widen": levels.widen,
    "Where": lambda k, condition, a, b: k.select(k.compare("une", condition, 0), a, b),
}


class Step(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: Mapping[str, Any] = {}


@dataclass
class Epilogue:
    """Steps that start from the value called `source`. Their other inputs are in the four mappings, by name."""

    source: str
    steps: list[Step] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)
    channels: dict[str, Array] = field(default_factory=dict)  # along the last axis
    tensors: dict[str, Tensor] = field(default_factory=dict)
    element: str = "f32"  # of the result
    tables: dict[str, Array] = field(default_factory=dict)  # of bytes, whose addresses the steps get

    @property
    def result(self) -> str:
        return self.steps[-1].output if self.steps else self.source

    def is_brief(self, k: Code) -> bool:
        """Whether to write it out for each sum of a tile, which then never leaves its register."""
        costs = (cost(step.operator) if step.operator in _ARITHMETIC else 2 for step in self.steps)
        return k.machine.registers >= 32 and not k.machine.gpu and sum(costs) <= _BRIEF

    def evaluate(self, k: Code, x: Value, loaded: dict[str, Value]) -> Value:
        """The result for the vector `x`, given the matching vectors of `channels` and `tensors`."""
        values = {self.source: x, **loaded, **{name: k.lift(value) for name, value in self.scalars.items()}}
        for step in self.steps:
            values[step.output] = OPERATORS[step.operator](k, *(values[i] for i in step.inputs), **step.attributes)
        return values[self.result]


class Output:
    """A result of a kernel, as rows of channels that are stored through an epilogue, whose tensors have as many axes.

    Those of one element are broadcast.
    """

    def __init__(self, k: Kernel, shape: Sequence[Index], epilogue: Epilogue) -> None:
        self._k, self._epilogue, self._width = k, epilogue, shape[-1]
        self._channels = {name: k.constant(row) for name, row in epilogue.channels.items()}
        self._tensors = {name: k.input(tensor) for name, tensor in epilogue.tensors.items()}
        self._tables = {name: k.constant(table, "u8").base for name, table in epilogue.tables.items()}
        for buffer in self._tensors.values():
            k.require_equal(buffer.shape, [1 if n == 1 else m for n, m in zip(buffer.shape, shape, strict=True)])
        self._shape, self._pointer = shape, k.output(shape, epilogue.element)
        elements = [epilogue.element, *(tensor.element for tensor in epilogue.tensors.values())]
        self.line = _LINE // max(WIDTHS.get(element, 4) for element in elements)  # the columns that one prefetch covers

    def _load(self, buffer: Buffer, row: Value, column: Value, count: "Index | None") -> Value:
        *outer, width = buffer.shape
        if any(n == 1 != m for n, m in zip(outer, self._shape, strict=False)):
            places, row = unravel(row, self._shape[:-1]), self._k.lift(0, "index")
            for place, size in zip(places, outer, strict=True):
                row = row if size == 1 else row * size + place
        if width == 1:
            return self._k.lift((buffer.pointer + row).floats(lanes=1))
        return (buffer.pointer + (row * width + column)).floats(count)

    def prefetch(self, row: Value, column: Value) -> None:
        """Ask for the lines that `store` will touch there, so that they arrive while the sums are formed."""
        whole = [
            buffer.pointer
            for buffer in self._tensors.values()
            if not any(n == 1 != m for n, m in zip(buffer.shape, self._shape, strict=True))
        ]
        for pointer in (self._pointer, *whole):
            (pointer + (row * self._width + column)).prefetch()

    def store(
        self, row: Value, column: Value, x: Value, count: "Index | None" = None, others: Mapping[str, Value] = {}
    ) -> None:
        """Finish and store one vector, or no more than `count` lanes of it. `others` are more inputs of the steps."""
        offset = row * self._width + column
        if not x.is_float and x.element != self._epilogue.element:  # whole sums, unless they are the result as they are
            x, others = x.cast("sitofp", "f32"), {name: y.cast("sitofp", "f32") for name, y in others.items()}
        loaded = {name: (pointer + column).load(count) for name, pointer in self._channels.items()}
        loaded |= {name: self._load(buffer, row, column, count) for name, buffer in self._tensors.items()}
        (self._pointer + offset).store(self._epilogue.evaluate(self._k, x, {**loaded, **self._tables, **others}), count)

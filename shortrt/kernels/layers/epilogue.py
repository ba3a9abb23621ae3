"""Element-wise operators that a kernel applies to its results before storing them: bias, activation, residual."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Buffer, Kernel, Tensor
from shortrt.kernels.language.values import Code, Index, Value, unravel
from shortrt.kernels.weights.types import Weight

# The normal distribution function is 1/2 + x above(x²) / below(x²) up to the tails, by a minimax fit. In float32 that
# is right to 2e-7, and cheaper than math.erf.
_NORMAL_ABOVE = (0.398942232, 0.0343761668, 0.00470726332, 0.000173851397, 6.35654169e-06, 2.21452989e-08)
_NORMAL_BELOW = (1.0, 0.252833992, 0.0289401226, 0.00191298185, 7.51021653e-05, 1.18021228e-06)
_TAIL = 5.6


def exp_of_negative(k: Code, x: Value) -> Value:
    """e^x for x <= 0, to two units in the last place, and 0 below the normal floats. Half the work of math.exp."""
    if k.machine.gpu:  # whose driver would simplify the rounding below away
        return k.apply("math.exp", x)
    x = k.at_least(x, -88.0)
    # Adding 1.5 * 2^23 rounds to a whole number n and leaves it in the low bits, here with the exponent's bias.
    shift = 1.5 * 2**23 + 127
    shifted = k.fma(x, 1 / math.log(2), shift)
    n = shifted - shift
    short_log2 = 355 / 512  # few enough bits for an exact product with n
    rest = k.fma(n, short_log2 - math.log(2), k.fma(n, -short_log2, x))
    power = (shifted.cast("bitcast", "i32") << 23).cast("bitcast", "f32")
    return k.polynomial(rest, [1 / math.factorial(i) for i in range(7)]) * power


def _sigmoid(k: Code, x: Value) -> Value:
    small = exp_of_negative(k, 0 - k.apply("math.absf", x))
    return k.select(k.compare("olt", x, 0), small, k.lift(1)) / (small + 1)


def _hard_sigmoid(k: Code, x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return k.at_most(k.at_least(k.fma(x, alpha, beta), 0), 1)


def _gelu(k: Code, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * _sigmoid(k, x * k.fma(x * x, 0.044715, 1) * math.sqrt(8 / math.pi))
    near = k.at_most(x, _TAIL)
    ratio = k.polynomial(square := near * near, _NORMAL_ABOVE) / k.polynomial(square, _NORMAL_BELOW)
    return x * k.select(k.compare("olt", x, -_TAIL), 0, k.fma(near, ratio, 0.5))


def _round(k: Code, x: Value) -> Value:
    """To the nearest even number. Not every CPU has an instruction for it, and from 2^23 on all floats are whole."""
    if "avx" in k.machine.features:
        return k.op(f"llvm.intr.roundeven({x}) : ({x.type}) -> {x.type}", "f32", x.lanes)
    size = k.apply("math.absf", x)
    return k.select(k.compare("olt", size, 2**23), k.apply("math.copysign", size + 2**23 - 2**23, x), x)


def _leaky_relu(k: Code, x: Value, alpha: Value | float = 0.01) -> Value:
    return k.select(k.compare("olt", x, 0), x * alpha, x)


# Each takes its inputs, then its options by keyword. The names are the usual ones of a graph's operators.
OPERATORS: dict[str, Callable[..., Value]] = {
    "Add": lambda k, a, b: a + b,
    "Sub": lambda k, a, b: a - b,
    "Mul": lambda k, a, b: a * b,
    "Div": lambda k, a, b: a / b,
    "Neg": lambda k, x: k.apply("arith.negf", x),
    "Relu": lambda k, x: k.at_least(x, 0),
    "LeakyRelu": _leaky_relu,
    "PRelu": _leaky_relu,
    "Clip": lambda k, x, low=-math.inf, high=math.inf: k.at_most(k.at_least(x, low), high),
    "Sigmoid": _sigmoid,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda k, x: x * _hard_sigmoid(k, x, 1 / 6),
    "Tanh": lambda k, x: k.apply("math.tanh", x),
    "Erf": lambda k, x: k.apply("math.erf", x),
    "Gelu": _gelu,
    "Abs": lambda k, x: k.apply("math.absf", x),
    "Sqrt": lambda k, x: k.apply("math.sqrt", x),
    "Reciprocal": lambda k, x: 1 / x,
    "Round": _round,
    "Narrow": lambda k, x: x,  # a whole number, which the result's element type holds
    "Widen": lambda k, x, scale, offset: (x - offset) * scale,
    "Where": lambda k, condition, a, b: k.select(k.compare("une", condition, 0), a, b),
}


class Step(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: Mapping[str, Any] = {}


@dataclass
class Epilogue:
    """Steps that start from the value called `source`. Their other inputs are in the three tables, by name."""

    source: str
    steps: list[Step] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)
    channels: dict[str, Array | Weight] = field(default_factory=dict)  # along the last axis
    tensors: dict[str, Tensor] = field(default_factory=dict)
    element: str = "f32"  # of the result

    @property
    def result(self) -> str:
        return self.steps[-1].output if self.steps else self.source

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
        weights = {name: each if isinstance(each, Weight) else Weight(each) for name, each in epilogue.channels.items()}
        self._channels = {name: (weight, weight.bind(k)) for name, weight in weights.items()}
        self._tensors = {name: k.input(tensor) for name, tensor in epilogue.tensors.items()}
        for buffer in self._tensors.values():
            k.require_equal(buffer.shape, [1 if n == 1 else m for n, m in zip(buffer.shape, shape, strict=True)])
        self._shape, self._pointer = shape, k.output(shape, epilogue.element)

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
        loaded = {name: weight.vector(pointer, column, count) for name, (weight, pointer) in self._channels.items()}
        loaded |= {name: self._load(buffer, row, column, count) for name, buffer in self._tensors.items()}
        (self._pointer + offset).store(self._epilogue.evaluate(self._k, x, {**loaded, **others}), count)

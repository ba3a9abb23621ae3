"""Steps of element-wise operators and reductions."""

import numpy as np

from graph_generator.builder import Builder, Step
from graph_generator.values import ANY, BOOL, F32, FLOATS, I32, I64, NUMBERS, Value, element_type, require


def activate(b: Builder, x: Value) -> Value:
    kind = b.one_of(
        "Relu", "Relu", "Sigmoid", "Tanh", "Erf", "LeakyRelu", "Elu", "HardSigmoid", "Clip", "SiLU", "other"
    )
    if kind == "SiLU":
        return b.either_way("Mul", x, b.op("Sigmoid", x))
    if kind == "Clip":
        return b.op("Clip", x, b.one_of(None, 0, -0.5), b.one_of(None, 6, 0.7))
    if kind in ("LeakyRelu", "Elu", "HardSigmoid"):
        return b.op(kind, x, alpha=b.one_of(None, 0.3, 1.5))
    if kind == "other":
        kind = b.one_of("Softplus", "Softsign", "Selu", "HardSwish", "Mish", "Gelu", "Gelu")
    return b.op(kind, x, approximate=b.one_of(None, "tanh") if kind == "Gelu" else None)


def activation(b: Builder) -> None:
    activate(b, b.pick(FLOATS, range(5)))


def unary(b: Builder) -> None:
    x = b.pick(ANY, range(5))
    if x.dtype == BOOL:
        b.op("Not", x)
    elif x.dtype not in FLOATS:
        b.op(b.one_of("Abs", "Neg", "Sign"), x)
    elif b.chance(0.3):
        b.op(b.one_of("Sqrt", "Log", "Reciprocal"), b.op("Add", b.op("Abs", x), 0.5))
    elif b.chance(0.25):
        b.op("Pow", x, b.constant(np.full([1] * b.one_of(0, 0, 1, x.rank + 1), b.one_of(2, 3, 1, 4)), x.dtype))
    else:
        kind = b.one_of("Abs", "Neg", "Exp", "Sin", "Cos", "Floor", "Ceil", "Round", "Sign")
        require(kind not in ("Sin", "Cos") or all(np.abs(a).max() < 10 for a in x.examples))  # a documented limit
        b.op(kind, x)


def binary(b: Builder) -> None:
    x = b.pick(ANY, range(5))
    if x.dtype == BOOL:
        b.either_way(b.one_of("And", "Or", "Xor"), x, b.partner(x))
    elif b.chance(0.1):
        b.op(b.one_of("Sum", "Mean", "Max", "Min"), x, b.partner(x), b.partner(x))
    else:
        b.either_way(b.one_of("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"), x, b.partner(x))


def division(b: Builder) -> None:
    x = b.pick(NUMBERS)
    if b.chance(0.5):
        divisor = b.weights(x.dims[b.between(0, x.rank) :], x.dtype, b.one_of(1, -1), positive=True)
    else:
        divisor = b.op("Add", b.op("Abs", b.partner(x)), 1)
    if x.dtype in FLOATS or b.chance(0.5):
        b.op("Div", x, divisor)
    else:
        b.op("Mod", x, divisor, fmod=b.one_of(0, 1))


def condition(b: Builder, x: Value) -> Value:
    kind = b.one_of("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal")
    return b.either_way(kind, x, b.partner(x) if b.chance(0.6) else 0)


def comparison(b: Builder) -> None:
    condition(b, b.pick(NUMBERS))


def where(b: Builder) -> None:
    x = b.pick(NUMBERS)
    chosen = condition(b, x) if b.chance(0.5) else b.partner(x, BOOL)
    b.op("Where", chosen, *b.random.sample([x, b.partner(x)], 2))


def cast(b: Builder) -> None:
    x = b.pick(ANY, range(5))
    for _ in range(b.one_of(1, 1, 2, 3)):
        x = b.op("Cast", x, to=element_type(b.one_of(F32, F32, *ANY)))


def reduction(b: Builder) -> None:
    x = b.pick(NUMBERS)
    kinds = ["Sum", "Max", "Min"]
    if x.dtype in FLOATS:
        kinds += ["Sum", "Mean", "Mean", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
    axes = None if b.chance(0.1) else b.some_axes(x.rank)
    y = b.with_axes(f"Reduce{b.one_of(*kinds)}", x, axes, keepdims=b.one_of(None, 0, 1))
    if y.rank == x.rank and b.chance(0.5):
        b.either_way(b.one_of("Sub", "Mul"), x, y)


def softmax(b: Builder) -> None:
    x = b.pick(FLOATS)
    b.op(b.one_of("Softmax", "Softmax", "LogSoftmax"), x, axis=None if b.chance(0.2) else b.axis(x))


def arg_extreme(b: Builder) -> None:
    x = b.pick(NUMBERS)
    last = b.one_of(None, 1) if b.opset >= 12 else None
    b.op(b.one_of("ArgMax", "ArgMin"), x, axis=b.axis(x), keepdims=b.one_of(0, 1), select_last_index=last)


def running_sum(b: Builder) -> None:
    x = b.pick((F32, I64, I32))
    axis = b.constant(b.axis(x), b.one_of(I64, I32))
    b.op("CumSum", x, axis, exclusive=b.one_of(None, None, 1), reverse=b.one_of(None, None, 1))


STEPS: dict[Step, float] = {
    activation: 4,
    unary: 3,
    binary: 8,
    division: 2,
    comparison: 1,
    where: 3,
    cast: 2.5,
    reduction: 5,
    softmax: 3,
    arg_extreme: 1,
    running_sum: 1,
}

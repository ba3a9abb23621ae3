"""The activation functions of neural networks, with ONNX's options and defaults."""

import math

from shortrt.kernels.arithmetic.exponentials import erf, exp, exp_of_negative, expm1
from shortrt.kernels.arithmetic.logarithms import log1p_of_fraction
from shortrt.kernels.language.values import Operand, Value

# The normal distribution function is 1/2 + x above(x²) / below(x²) up to the tails, by a minimax fit. In float32 that
# is right to 2e-7, and cheaper than erf.
_NORMAL_ABOVE = (0.398942232, 0.0343761668, 0.00470726332, 0.000173851397, 6.35654169e-06, 2.21452989e-08)
_NORMAL_BELOW = (1.0, 0.252833992, 0.0289401226, 0.00191298185, 7.51021653e-05, 1.18021228e-06)
_TAIL = 5.6


def relu(x: Value) -> Value:
    return x.code.at_least(x, 0)


def leaky_relu(x: Value, alpha: Operand = 0.01) -> Value:
    return x.code.select(x.code.compare("olt", x, 0), x * alpha, x)


def prelu(x: Value, slope: Value) -> Value:
    """A zero is multiplied too, as in PyTorch and ONNX Runtime."""
    return x.code.select(x.code.compare("ogt", x, 0), x, x * slope)


def thresholded_relu(x: Value, alpha: float = 1.0) -> Value:
    return x.code.select(x.code.compare("ogt", x, alpha), x, 0)


def shrink(x: Value, bias: float = 0.0, lambd: float = 0.5) -> Value:
    k = x.code
    return k.select(k.compare("olt", x, -lambd), x + bias, k.select(k.compare("ogt", x, lambd), x - bias, 0))


def sigmoid(x: Value) -> Value:
    k, small = x.code, exp_of_negative(-abs(x))
    return k.select(k.compare("olt", x, 0), small, 1) / (small + 1)


def hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    k = x.code
    return k.at_most(k.at_least(k.fma(x, alpha, beta), 0), 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6)


def gelu(x: Value, approximate: str = "none") -> Value:
    k = x.code
    if approximate == "tanh":  # Far below zero, 1 + tanh(u) would cancel. It is twice the sigmoid of 2u.
        return x * sigmoid(x * k.fma(x * x, 0.044715, 1) * math.sqrt(8 / math.pi))
    if x.element == "f64":
        return x * k.fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    near = k.at_most(x, _TAIL)
    ratio = k.polynomial(square := near * near, _NORMAL_ABOVE) / k.polynomial(square, _NORMAL_BELOW)
    return x * k.select(k.compare("olt", x, -_TAIL), 0, k.fma(near, ratio, 0.5))


def elu(x: Value, alpha: float = 1.0) -> Value:
    return x.code.select(x.code.compare("olt", x, 0), expm1(x) * alpha, x)


def selu(x: Value, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Value:
    return elu(x, alpha) * gamma


def celu(x: Value, alpha: float = 1.0) -> Value:
    return x.code.select(x.code.compare("olt", x, 0), expm1(x / alpha) * alpha, x)


def softplus(x: Value) -> Value:
    return relu(x) + log1p_of_fraction(exp_of_negative(-abs(x)))


def log_add_exp(a: Value, b: Value) -> Value:
    """Two infinities of one sign are no distance apart."""
    k = a.code
    distance = k.select(k.compare("oeq", a, b), 0, abs(a - b))
    return k.at_least(a, b) + log1p_of_fraction(exp_of_negative(-distance))


def softsign(x: Value) -> Value:
    return x / (abs(x) + 1)


def mish(x: Value) -> Value:
    """x tanh(log(1 + e^x)), in which the logarithm and the tangent's exponentials cancel."""
    power = exp(x.code.at_most(x, 20))
    grown = power * (power + 2)
    return x * (grown / (grown + 2))

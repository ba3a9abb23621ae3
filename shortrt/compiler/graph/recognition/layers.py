"""The kinds of layer. Each computes `result` from `source`, in place of the node at which it was found and `nodes`."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx_ir import Node, Value

from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import Array
from shortrt.kernels.layers.attention import Zeros
from shortrt.kernels.layers.image import Window


class Unsuited(Exception):
    """Why a layer becomes primitives."""


class Dense(NamedTuple):
    source: Value
    result: Value
    weights: Array  # [columns, depth]
    bias: Array | None
    scale: float  # of the product, before the bias


class PackedDense(NamedTuple):
    """A product with weights that are quantised in blocks."""

    source: Value
    result: Value
    weights: Node  # the `Blocks`


class Matrices(NamedTuple):
    """A product whose second factor is no constant matrix."""

    factors: Sequence[Value]
    result: Value


class Conv(NamedTuple):
    source: Value
    result: Value
    window: Window
    weights: Array  # [*window, channels of a group, columns]
    bias: Array | None


class Filter(NamedTuple):
    """A convolution whose weights are known only at run time."""

    source: Value
    result: Value
    window: Window
    weights: Value  # [columns, channels, *window]
    bias: Value | None


class Pool(NamedTuple):
    source: Value
    result: Value
    window: Window
    average: bool  # or else the maximum
    counts_padding: bool


class Norm(NamedTuple):
    """Of the last axis."""

    source: Value
    result: Value
    epsilon: float
    centered: bool
    affine: Sequence[Array] = ()  # a gain, and then a bias
    nodes: Sequence[Node] = ()


class GroupNorm(NamedTuple):
    """Of groups of channels, which are the second axis, over all the later axes."""

    source: Value
    result: Value
    groups: Size
    epsilon: float


class Attention(NamedTuple):
    # Q, the transpose of K, and V, each with the order of its axes and how often each of its heads is repeated
    operands: Sequence[tuple[Value, Sequence[int], int]]
    result: Value
    axes: Sequence[int]  # by which the result is transposed
    scale: float
    scores: Value
    adjustments: Sequence[Node]  # of the scores, before the softmax
    zeros: Zeros
    nodes: Sequence[Node]


class Mixture(NamedTuple):
    """The softmax of any scores times some values, which is the part of attention that fusion cannot find by itself."""

    scores: Value
    values: Value
    result: Value
    zeros: Zeros
    nodes: Sequence[Node]  # of which the product is the last


Layer = Filter | Dense | PackedDense | Matrices | Conv | Pool | Norm | GroupNorm | Attention

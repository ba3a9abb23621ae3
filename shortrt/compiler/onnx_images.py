"""Convolutions and pools as kernels, with images kept channels-last from one kernel to the next."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from shortrt.compiler.kernels import winograd
from shortrt.compiler.kernels.epilogue import OPERATORS, Epilogue
from shortrt.compiler.kernels.kernel import Kernel, Tensor
from shortrt.compiler.kernels.product import convolution, dense
from shortrt.compiler.kernels.window import Window, per_channel
from shortrt.compiler.onnx_fusion import Fuser, with_bias
from shortrt.compiler.onnx_graph import attributes, kind
from shortrt.compiler.onnx_padding import read_window
from shortrt.compiler.recipes import Machine

_MOST_TAPS = 81  # of a pool or a depthwise convolution, whose loop over them is unrolled
_FEW_CHANNELS = 8


class Images:
    """Each image has a channels-last twin. One of the two is computed, and the other is its transpose.

    Transposes that nothing reads drop out, so only those at the edges of a network remain.
    """

    def __init__(self, fuser: Fuser, machine: Machine) -> None:
        self._fuser, self._graph, self._machine = fuser, fuser.graph, machine
        self._twins: dict[str, str] = {}
        self._computed_last: set[str] = set()

    def lower(self, node: NodeProto) -> None:
        """Move a node to the channels-last side, if it has a kernel or its input is there already."""
        if kind(node) == "Conv":
            self._convolution(node)
        elif kind(node) in ("MaxPool", "AveragePool") and len(node.output) == 1:
            self._pool(node)
        elif not self._computed_last.isdisjoint(node.input):
            self._follow(node)

    def _twin(self, name: str) -> str:
        if name not in self._twins:
            dims = self._graph.dims(name) or ()
            order = [0, *range(2, len(dims)), 1]
            moved = tuple(dims[axis] for axis in order)
            self._twins[name] = self._graph.add("Transpose", [name], TensorProto.FLOAT, moved, perm=order)
        return self._twins[name]

    def _swap(self, name: str) -> str:
        """Make `name` the transpose of its twin, and give the twin for the caller to define."""
        twin, rank = self._twin(name), len(self._graph.dims(name) or ())
        self._graph.define(name, "Transpose", twin, perm=[0, rank - 1, *range(1, rank - 1)])
        self._computed_last.add(name)
        return twin

    def _operand(self, node: NodeProto, sizes: tuple[int, ...]) -> tuple[Tensor, Window] | None:
        """The channels-last input of a node and its window, if a kernel can take them."""
        x, y = self._graph.tensor(node.input[0]), self._graph.tensor(node.output[0])
        if (
            x is None
            or y is None
            or not len(x.shape) == len(y.shape) == len(sizes) + 2
            or None in (x.shape[1], y.shape[1])
        ):
            return None
        window = read_window(attributes(node), sizes, x.shape[2:])
        if window is None:
            return None
        for axis, (size, stated) in enumerate(zip(x.shape[2:], y.shape[2:], strict=True)):
            if size is not None and window.positions(axis, size) != stated:
                return None
        twin = self._graph.tensor(self._twin(x.name))
        return twin and (twin, window)

    def _finish(self, node: NodeProto, bias: NDArray[Any] | None = None) -> Epilogue:
        return self._fuser.grow(with_bias(node.output[0], bias), channel_axis=1, stored=self._twin)

    def _define(self, epilogue: Epilogue, kernel: Kernel) -> None:
        self._graph.define_by_kernel(self._swap(epilogue.result), kernel)

    def _convolution(self, node: NodeProto) -> None:
        graph, machine = self._graph, self._machine
        weights, *bias = (graph.constant(name) for name in node.input[1:] if name)
        if weights is None or any(b is None or b.shape != weights.shape[:1] for b in bias):
            return
        if (operand := self._operand(node, weights.shape[2:])) is None:
            return
        x, window = operand
        groups, channels = attributes(node).get("group", 1), x.shape[-1]
        weights = np.moveaxis(weights, (0, 1), (-1, -2))
        depth, columns = weights.shape[-2:]
        if groups * depth != channels or columns % groups:
            return
        epilogue = self._finish(node, *bias)
        if groups == channels == columns and math.prod(window.sizes) <= _MOST_TAPS:
            self._define(epilogue, per_channel(machine, x, window, weights, epilogue))
        elif groups > 1 or not self._winograd(x, window, weights, epilogue):
            if groups == 1 and depth < _FEW_CHANNELS and any(window.before + window.after):
                x, window = self._padded(x, window)
            self._define(epilogue, convolution(machine, x, window, weights, epilogue))

    def _winograd(self, x: Tensor, window: Window, weights: NDArray[Any], epilogue: Epilogue) -> bool:
        """Use Winograd's algorithm if it applies and is faster, which depends on the size of the image."""
        machine, (batch, _, *image) = self._machine, self._graph.dims(epilogue.result) or ()
        sizes = [size for size in image if isinstance(size, int)]
        if len(image) != 2 or sizes != image or None in x.shape[1:]:
            return False
        result = [batch if isinstance(batch, int) else 1, *sizes, weights.shape[-1]]
        if not (m := winograd.choose_size(machine, window, result, weights.shape[-2])):
            return False
        tiles = self._graph.add_kernel(winograd.to_tiles(machine, x, window, m))
        products = self._graph.add_kernel(dense(machine, tiles, winograd.tile_weights(weights, m), Epilogue("")))
        self._define(epilogue, winograd.from_tiles(machine, products, result, m, epilogue))
        return True

    def _padded(self, x: Tensor, window: Window) -> tuple[Tensor, Window]:
        """With few channels, a test for padding at each tap would cost more than the tap. Pad the image instead."""
        before, after = (0, *window.before, 0), (0, *window.after, 0)
        shape = tuple(size and size + a + b for size, a, b in zip(x.shape, before, after, strict=True))
        name = self._graph.add("Pad", [x.name, self._graph.integers(before + after)], TensorProto.FLOAT, shape)
        none = (0,) * len(window.sizes)
        return Tensor(name, shape), Window(window.sizes, window.strides, window.dilations, none, none)

    def _pool(self, node: NodeProto) -> None:
        options = attributes(node)
        sizes = tuple(options["kernel_shape"])
        if math.prod(sizes) > _MOST_TAPS or (operand := self._operand(node, sizes)) is None:
            return
        x, window = operand
        weights = None
        if node.op_type == "AveragePool":
            if any(window.before + window.after) and not options.get("count_include_pad"):
                return  # the divisor varies along the border
            weights = np.full((*sizes, x.shape[-1] or 0), 1 / math.prod(sizes))
        epilogue = self._finish(node)
        self._define(epilogue, per_channel(self._machine, x, window, weights, epilogue))

    def _follow(self, node: NodeProto) -> None:
        """Operators that do not care where the channels are follow their inputs."""
        graph, options = self._graph, attributes(node)
        result = graph.tensor(node.output[0])
        if result is None or (rank := len(result.shape)) < 3:
            return
        if kind(node) == "GlobalAveragePool":
            x = self._twin(node.input[0])
            axes = list(range(1, rank - 1))
            inputs, options = ([x, graph.integers(axes)], {}) if graph.opset >= 18 else ([x], {"axes": axes})
            graph.define(self._swap(result.name), "ReduceMean", *inputs, **options)
        elif kind(node) in OPERATORS or kind(node) == "Concat":
            inputs = []
            for name in node.input:
                constant, tensor = graph.constant(name), graph.tensor(name)
                if not name or (tensor and tensor.shape == ()):
                    inputs.append(name)
                elif tensor and constant is not None:
                    inputs.append(graph.add_constant(np.moveaxis(np.array(constant, ndmin=rank), 1, -1)))
                elif tensor and len(tensor.shape) == rank:
                    inputs.append(self._twin(name))
                else:
                    return
            if "axis" in options:
                options["axis"] = [0, rank - 1, *range(1, rank - 1)][options["axis"]]
            graph.define(self._swap(result.name), node.op_type, *inputs, **options)

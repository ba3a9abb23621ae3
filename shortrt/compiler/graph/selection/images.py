"""Convolutions and pools as kernels, with images kept channels-last from one kernel to the next."""

import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, dims, kind, only_user, operands
from shortrt.compiler.graph.operators.bodies import END
from shortrt.compiler.graph.operators.resizing import resize_taps
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.tensors import arange, indexed, pick
from shortrt.compiler.graph.recognition import products
from shortrt.compiler.graph.recognition.layers import Conv, Filter, GroupNorm, Pool, Unsuited
from shortrt.compiler.graph.selection.byte_images import pool_of_levels, thin_convolution
from shortrt.compiler.graph.selection.factors import Operands, choose_operands, repacked, rounded
from shortrt.compiler.graph.selection.fusion import Fuser, with_bias
from shortrt.compiler.graph.selection.joining import joined
from shortrt.compiler.graph.selection.layouts import channels_last, is_computed_last, replace_by_last
from shortrt.compiler.graph.selection.reuse import Call
from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.layers import normalization, winograd
from shortrt.kernels.layers.convolution import convolution
from shortrt.kernels.layers.elements import elementwise
from shortrt.kernels.layers.epilogue import Epilogue, Step
from shortrt.kernels.layers.expansion import Stage, expansion
from shortrt.kernels.layers.image import WORTH_SKIPPING, Window
from shortrt.kernels.layers.moving import Taps, resample
from shortrt.kernels.layers.product import dense
from shortrt.kernels.layers.window import per_channel
from shortrt.kernels.layers.winograd.choosing import WHOLE, choose_tiling, suits_blocks, suits_integers
from shortrt.kernels.layers.winograd.transforms import tile_weights
from shortrt.kernels.targets.machine import Machine

_MOST_TAPS = 81  # of a pool or a depthwise convolution, whose loop over them is unrolled
_FEW_CHANNELS = 8
_SHORTEST_LINE = 12  # pixels. An image with fewer stays in the cache anyway, and fills tiles better as a whole.
_MOST_LINES = 9  # that a window spans, all of which have to stay in the cache
_LIKELY_SIDE = 256  # of an input image whose size is dynamic


def _likely(image: Sequence[sizes.Size]) -> list[int]:
    guesses = dict.fromkeys(sizes.symbols_in(image), _LIKELY_SIDE)
    return [max(sizes.substitute(size, guesses), 1) for size in image]


class Images:
    """A kernel stands between two transposes. Those of neighbours cancel, so only a network's edges keep theirs."""

    def __init__(self, fuser: Fuser, machine: Machine) -> None:
        self._fuser, self._graph, self._machine = fuser, fuser.graph, machine

    def _channels_last(self, value: Value) -> Value:
        return channels_last(self._graph, value)

    def _operand(self, layer: Conv | Filter | Pool) -> Tensor:
        self._fuser.operand(layer.source)
        if not sizes.is_fixed([dims(layer.source)[1], dims(layer.result)[1]]):
            raise Unsuited("its number of channels is dynamic")
        return self._fuser.operand(self._channels_last(layer.source))

    def _finish(self, result: Value, bias: Array | None = None) -> Epilogue:
        return self._fuser.grow(with_bias(self._fuser.name(result), bias), channel_axis=1, stored=self._channels_last)

    def _define(self, epilogue: Epilogue, call: Call) -> None:
        batch, channels, *image = dims(result := self._fuser.values[epilogue.result])
        replace_by_last(self._graph, result, self._fuser.add(call, (batch, *image, channels)))

    def convolution(self, layer: Conv) -> str:
        machine, fuser, window, channels = self._machine, self._fuser, layer.window, self._operand(layer).shape[-1]
        (depth, columns), epilogue = layer.weights.shape[-2:], self._finish(layer.result, layer.bias)
        if call := thin_convolution(fuser, machine, layer, self._channels_last(layer.source), epilogue):
            self._define(epilogue, call)
            return "its channels are few, and both factors are integers"
        alone = depth == 1 and channels == columns and math.prod(window.sizes) <= _MOST_TAPS
        x, weights, fill = chosen = choose_operands(
            fuser, self._channels_last(layer.source), layer.weights, epilogue, alone
        )
        if alone:
            self._define(epilogue, self._fuser.write(per_channel, machine, x, window, weights, epilogue, fill))
            return "each channel is convolved alone"
        if self._winograd(chosen, window, epilogue):
            return (
                "Winograd's algorithm is faster at this size" + ", and both factors are integers" * chosen.are_integers
            )
        if channels == depth < _FEW_CHANNELS and not chosen.are_integers and any(window.before + window.after):
            x, window = self._padded(x, window)
        x, weights, fill = rounded(fuser, machine, Operands(x, weights, fill))
        given = joined(fuser, x) if channels == depth and x.element == "f32" else x
        is_plain = channels == depth and not chosen.are_integers
        if is_plain and (second := self._depthwise_after(epilogue)):
            self._define(
                second.epilogue, fuser.write(expansion, machine, given, Stage(window, weights, epilogue), second)
            )
            return "a depthwise convolution follows it"
        is_mostly_padding = window.share_inside(_likely(dims(layer.result)[2:])) < WORTH_SKIPPING
        skips = is_mostly_padding and not chosen.are_integers and bool(np.isfinite(weights).all())
        self._define(epilogue, self._fuser.write(convolution, machine, given, window, weights, epilogue, fill, skips))
        return "its weights are constants" + ", and both factors are integers" * chosen.are_integers

    def _depthwise_after(self, epilogue: Epilogue) -> Stage | None:
        """Take the depthwise convolution that alone reads an epilogue's result, if there is one."""
        image = self._fuser.values[epilogue.result]
        node = only_user(image)
        if node is None or kind(node) != "Conv" or len(dims(image)) != 4 or self._graph.options.by_node:
            return None
        if epilogue.tensors or epilogue.tables or epilogue.element != "f32":
            return None
        if _likely(dims(image)[2:])[-1] < _SHORTEST_LINE:
            return None
        try:
            layer = products.convolution(node)
        except Unsuited:
            return None
        if not isinstance(layer, Conv) or layer.weights.shape[-2:] != (1, dims(image)[1]):
            return None
        if math.prod(layer.window.sizes) > _MOST_TAPS or layer.window.reach(0) > _MOST_LINES:
            return None
        self._fuser.take(node)
        return Stage(layer.window, layer.weights, self._finish(layer.result, layer.bias))

    def filter(self, layer: Filter) -> str:
        graph, fuser, window, x = self._graph, self._fuser, layer.window, self._operand(layer)
        (columns, depth, *_), axes = dims(layer.weights), len(window.sizes) + 2
        last = graph.add("Transpose", layer.weights, perm=[*range(2, axes), 1, 0])
        weights = repacked(fuser, self._machine, last, sizes.product(dims(layer.result)) // columns)
        epilogue = Epilogue(fuser.name(layer.result))
        if layer.bias is not None:
            row = fuser.operand(reshape(graph, layer.bias, [*[1] * (axes - 1), columns]))
            epilogue = Epilogue("\0sums", [Step("Add", ("\0sums", "\0bias"), epilogue.source)], tensors={"\0bias": row})
        fuser.grow(epilogue, channel_axis=1, stored=self._channels_last)
        if depth < _FEW_CHANNELS and any(window.before + window.after):
            x, window = self._padded(x, window)
        self._define(epilogue, self._fuser.write(convolution, self._machine, x, window, weights, epilogue))
        return "it has one group, and its weights are packed on each call"

    def _winograd(self, given: Operands, window: Window, epilogue: Epilogue) -> bool:
        """Use Winograd's algorithm if it applies and is faster, which depends on the size of the image."""
        fuser, machine, (x, weights, fill) = self._fuser, self._machine, given
        batch, _, *image = dims(fuser.values[epilogue.result])
        if not np.isfinite(weights).all():
            return False
        result = [batch if isinstance(batch, int) else 1, *_likely(image), weights.shape[-1]]
        groups = (x.shape[-1] or 0) // (depth := weights.shape[-2])
        if given.are_integers:  # with VNNI, a direct convolution of bytes is faster still
            if suits := x.element == "i16" and groups == 1 and suits_integers(machine, window, result, depth):
                self._define(
                    epilogue, fuser.write(winograd.in_blocks, machine, x, window, weights, WHOLE, epilogue, fill)
                )
            return suits
        if (tiling := choose_tiling(machine, window, result, depth, groups)) is None:
            return False
        source = joined(fuser, x) if groups == 1 else x
        if groups > 1 or suits_blocks(window, tiling, result, depth):
            self._define(epilogue, fuser.write(winograd.in_blocks, machine, source, window, weights, tiling, epilogue))
            return True

        def run(call: Call) -> Tensor:
            counts = [
                sizes.times(sizes.steps(size, axis.results * step), step) if axis.results > 1 else size
                for axis, size, step in zip(tiling, image, window.dilations, strict=True)
            ]
            return fuser.operand(fuser.add(call, (batch, *counts, call.kernel.results[0].shape[-1])))

        tiles = run(fuser.write(winograd.to_tiles, machine, source, window, tiling))
        products = run(fuser.write(dense, machine, tiles, tile_weights(weights, tiling), Epilogue("")))
        self._define(
            epilogue, fuser.write(winograd.from_tiles, machine, products, source, window, weights, tiling, epilogue)
        )
        return True

    def group_norm(self, layer: GroupNorm) -> str:
        fuser, machine, graph = self._fuser, self._machine, self._graph
        x, (batch, channels, *image) = fuser.operand(self._channels_last(layer.source)), dims(layer.source)
        runs = sizes.steps(sizes.product(image), normalization.RUN)
        parts = fuser.operand(
            fuser.add(self._fuser.write(normalization.moments, machine, x), (batch, runs, 2, channels))
        )
        both = fuser.add(
            self._fuser.write(normalization.group_statistics, machine, parts, x, layer.groups, layer.epsilon),
            (2, batch, channels),
        )
        epilogue = Epilogue("\0x", [Step("Widen", ("\0x", "\0factor", "\0mean"), fuser.name(layer.result))])
        for at, name in enumerate(("\0mean", "\0factor")):
            epilogue.tensors[name] = fuser.operand(
                reshape(graph, pick(graph, both, 0, at), [batch, *[1] * len(image), channels])
            )
        fuser.grow(epilogue, channel_axis=1, stored=self._channels_last)
        self._define(epilogue, self._fuser.write(elementwise, machine, x, epilogue))
        return "its channels are last"

    def _padded(self, x: Tensor, window: Window) -> tuple[Tensor, Window]:
        """With few channels, a test for padding at each tap would cost more than the tap. Pad the image instead."""
        widths = [0, *window.before, 0, 0, *window.after, 0]
        padded = self._fuser.tensor(self._graph.add("Pad", self._fuser.values[x.name], widths))
        assert padded is not None
        none = (0,) * len(window.sizes)
        return padded, Window(window.sizes, window.strides, window.dilations, none, none)

    def pool(self, layer: Pool) -> str:
        window, taps = layer.window, math.prod(layer.window.sizes)
        if not is_computed_last(layer.source):
            raise Unsuited("its channels are not last, and to move them would cost more than the pool")
        if taps > _MOST_TAPS:
            raise Unsuited(f"its window has more than {_MOST_TAPS} elements")
        if layer.average and any(window.before + window.after) and not layer.counts_padding:
            raise Unsuited("its divisor varies along the border")
        x, epilogue = self._operand(layer), self._finish(layer.result)
        if call := pool_of_levels(self._fuser, self._machine, layer, self._channels_last(layer.source), epilogue):
            self._define(epilogue, call)
            return "its window is small, and it compares levels"
        weights = np.full((*window.sizes, x.shape[-1] or 0), 1 / taps) if layer.average else None
        self._define(epilogue, self._fuser.write(per_channel, self._machine, x, window, weights, epilogue))
        return "its window is small"

    def resample(self, node: Node) -> bool:
        """Give a kernel to a Resize, or to a move of pixels such as a reflection, if it leaves the channels alone."""
        graph, fuser, x, result = self._graph, self._fuser, operands(node)[0], node.outputs[0]
        if fuser.tensor(x) is None or not sizes.is_fixed(dims(x)[1:2]):
            return False
        is_handed_out = all(kind(user) == END for user in result.consumers())
        if is_handed_out and sizes.likely(sizes.product(dims(result))) > sizes.likely(sizes.product(dims(x))):
            return False  # The channels have to come first again, which is cheaper while the image is small.
        found = resize_taps(graph, node) if kind(node) == f"{OWN}.Resize" else self._remapped(node)
        counts = [dims(places)[0] for places, _ in (found or {}).values()]
        if not found or min(found) < 2 or not sizes.is_fixed(counts) or math.prod(counts) > _MOST_TAPS:
            return False
        axes = []
        for axis, size in list(enumerate(dims(x)))[2:]:
            places, weights = found.get(axis) or (reshape(graph, arange(graph, size, np.int32), [1, size]), None)
            axes.append(Taps(fuser.any_tensor(places), fuser.tensor(weights)))
        epilogue = self._finish(result)
        self._define(
            epilogue, self._fuser.write(resample, self._machine, fuser.operand(channels_last(graph, x)), axes, epilogue)
        )
        return True

    def _remapped(self, node: Node) -> dict[int, tuple[Value, Value | None]] | None:
        graph, x, indices, shape = (
            self._graph,
            operands(node)[0],
            node.meta["details"]["indices"],
            dims(node.outputs[0]),
        )
        places, found = node.meta["formulas"][len(indices) :], dict[int, tuple[Value, Value | None]]()
        if len(places) != len(indices):
            return None
        for axis, (index, place) in enumerate(zip(indices, places, strict=True)):
            if set(sizes.symbols_in([place])) & set(indices) - {index}:
                return None
            if place != index or shape[axis] != dims(x)[axis]:
                numbers = arange(graph, dims(x)[axis], np.int32)
                table = indexed(graph, numbers, [1, shape[axis]], lambda _, i: [sizes.substitute(place, {index: i})])  # noqa: B023
                found[axis] = table, None
        return found

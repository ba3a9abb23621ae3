"""A quantised model's layers that take each channel alone, or too few of them to fill the words of a dot product."""

import math
from dataclasses import replace

import numpy as np
from onnx_ir import Value

from shortrt.compiler.graph.core import dims, dtype, scalar
from shortrt.compiler.graph.operators.levels import activation_levels
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.tensors import pick
from shortrt.compiler.graph.recognition.layers import Conv, Pool
from shortrt.compiler.graph.selection.factors import byte_operands
from shortrt.compiler.graph.selection.fusion import Fuser
from shortrt.compiler.graph.selection.reuse import Call
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.layers import byte_windows
from shortrt.kernels.layers.convolution import convolution
from shortrt.kernels.layers.epilogue import Epilogue, Step
from shortrt.kernels.targets.machine import Machine

_TERMS = 4  # of a word


def thin_convolution(fuser: Fuser, machine: Machine, layer: Conv, image: Value, epilogue: Epilogue) -> Call | None:
    """A depthwise convolution, or one of a few channels such as a picture's. `image` has its channels last."""
    window, channels, (depth, columns) = layer.window, dims(image)[-1], layer.weights.shape[-2:]
    is_depthwise = depth == 1 and channels == columns and byte_windows.suits(machine, window, columns)
    is_ragged = depth == channels and depth % _TERMS and window.dilations[-1] == 1 and window.sizes[-1] > 1
    if not (is_depthwise or is_ragged) or (found := byte_operands(fuser, image, layer.weights, epilogue)) is None:
        return None
    x, weights, fill = found
    assert isinstance(fill, Tensor)
    if is_depthwise:
        return fuser.write(byte_windows.depthwise, machine, x, window, weights, epilogue, fill)

    # Without padding, the taps along the last axis are one run of memory. More taps, of zeros, make it whole words.
    extra, none = -window.sizes[-1] % (_TERMS // math.gcd(depth, _TERMS)), (0,) * len(window.sizes)
    weights = np.pad(weights, [*[(0, 0)] * (weights.ndim - 3), (0, extra), (0, 0), (0, 0)])
    before, after = [0, *window.before, 0], [0, *window.after[:-1], window.after[-1] + extra, 0]
    padded = pad(fuser.graph, fuser.values[x.name], before, after, pick(fuser.graph, fuser.values[fill.name], 0, 0))
    window = replace(window, sizes=weights.shape[:-2], before=none, after=none)
    return fuser.write(convolution, machine, fuser.any_tensor(padded), window, weights, epilogue)


def pool_of_levels(fuser: Fuser, machine: Machine, layer: Pool, image: Value, epilogue: Epilogue) -> Call | None:
    """A maximum pool that reads the integers behind its image."""
    window, channels = layer.window, dims(image)[-1]
    if layer.average or channels < machine.lanes or (levels := activation_levels(fuser.graph, image)) is None:
        return None
    scale, offset = scalar(levels.scale), scalar(levels.offset)
    pads = zip(window.before + window.after, window.sizes * 2, strict=True)
    may_be_empty = max(window.dilations) > 1 or any(width >= size for width, size in pads)
    if scale is None or offset is None or not 0 < scale < math.inf or may_be_empty:
        return None
    epilogue.steps.insert(0, Step("Widen", ("\0top", "\0scale", "\0offset"), epilogue.source))
    epilogue.source = "\0top"
    epilogue.scalars |= {"\0scale": scale, "\0offset": offset}
    lowest = fuser.graph.constant(np.full(channels, np.iinfo(dtype(levels.stored)).min), dtype(levels.stored))
    x, fill = fuser.any_tensor(levels.stored), fuser.any_tensor(lowest)
    return fuser.write(byte_windows.maximum, machine, x, window, epilogue, fill)

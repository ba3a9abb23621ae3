"""The padding of pools and convolutions, in forms that IREE gets right."""

from typing import Any

import numpy as np
from onnx_ir import Node

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, kind, operands
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.kernels.layers.window import Window


def padding(options: dict[str, Any], window: Dims, image: Dims) -> tuple[list[Size], list[Size]]:
    """What a Conv or a pool adds before and after each spatial axis."""
    count, mode = len(window), options.get("auto_pad", "NOTSET")
    pads = options.get("pads", [0] * 2 * count)
    before, after = list(pads[:count]), list(pads[count:])
    for axis, size in enumerate(image if mode.startswith("SAME") else ()):
        stride, dilation = (options.get(name, [1] * count)[axis] for name in ("strides", "dilations"))
        total = sizes.greatest((sizes.steps(size, stride) - 1) * stride + (window[axis] - 1) * dilation + 1 - size, 0)
        before[axis] = sizes.quotient(total + int(mode == "SAME_LOWER"), 2)
        after[axis] = sizes.normal(total - before[axis])
    return before, after


def read_window(options: dict[str, Any], window: Dims, image: Dims) -> Window | None:
    """The window of a Conv or a pool with its padding spelled out, unless that depends on a size not yet known."""
    strides, dilations = (tuple(options.get(name, [1] * len(window))) for name in ("strides", "dilations"))
    before, after = padding(options, window, image)
    if not sizes.is_fixed(before + after) or min(strides + dilations) < 1 or min(before + after) < 0:
        return None
    return Window(window, strides, dilations, tuple(before), tuple(after))


def round_pools_down(graph: Graph, node: Node) -> Result:
    """Spell `ceil_mode` as padding.

    Before opset 22, ONNX's shapes count a last window that starts in the padding, which PyTorch and ONNX Runtime drop.
    And IREE's average counts the overhang of a window as padding.
    """
    (x,), options = operands(node), attributes(node)
    if not options.get("ceil_mode"):
        return None
    if options.get("auto_pad", "").startswith("SAME"):
        return graph.again(node, x, ceil_mode=None)
    window = np.array(options["kernel_shape"])
    before, after = np.reshape(options.get("pads", [0] * 2 * len(window)), (2, -1))
    end = np.minimum(after + options.get("strides", 1) - 1, (window - 1) * options.get("dilations", 1))
    after = np.minimum(after, end)
    if options.get("count_include_pad") and (before.any() or after.any()):
        x = graph.add("Pad", x, [0, 0, *before, 0, 0, *after])
        before, end = 0 * before, end - after
    pads = [*before.tolist(), *end.tolist()]
    return graph.again(node, x, pads=pads, ceil_mode=None, auto_pad=None, count_include_pad=None)


def pad_before_windows(graph: Graph, node: Node) -> Result:
    """IREE pads a pool of integers with zeros, and fails to compile many a padded pool of floats.

    It also works out `auto_pad` as if dynamic sizes were -1.
    """
    (x, *others), options = operands(node), attributes(node)
    before, after = padding(options, options.get("kernel_shape") or dims(others[0])[2:], dims(x)[2:])
    if sizes.is_fixed(before + after) and (not any(before + after) or kind(node) != "MaxPool"):
        return graph.again(node, x, *others, pads=before + after, auto_pad=None) if "auto_pad" in options else None
    lowest = np.iinfo(dtype(x)).min if dtype(x).kind == "i" else -np.inf
    padded = pad(
        graph, x, [0, 0, *before], [0, 0, *after], graph.constant(lowest if kind(node) == "MaxPool" else 0, dtype(x))
    )
    return graph.again(node, padded, *others, pads=None, auto_pad=None)

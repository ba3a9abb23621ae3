"""The padding of pools and of Pad itself, in forms that IREE gets right."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shortrt.compiler.kernels.window import Window
from shortrt.compiler.onnx_graph import Graph, attributes, kind


def read_window(options: dict[str, Any], sizes: tuple[int, ...], image: tuple[int | None, ...]) -> Window | None:
    """The window of a Conv or a pool with its padding spelled out, unless that depends on a size not yet known."""
    rank = len(sizes)
    strides, dilations = (tuple(options.get(name, [1] * rank)) for name in ("strides", "dilations"))
    pads, mode = options.get("pads", [0] * 2 * rank), options.get("auto_pad", b"NOTSET")
    before, after = pads[:rank], pads[rank:]
    if not len(strides) == len(dilations) == len(after) == rank or min(strides + dilations) < 1 or min(pads) < 0:
        return None
    for axis, (size, stride) in enumerate(zip(image, strides, strict=True)):
        reach = (sizes[axis] - 1) * dilations[axis] + 1
        if stride == 1:
            size = size or reach  # the padding is the same for every size
        if mode.startswith(b"SAME"):
            if size is None:
                return None
            total = max(0, (size - 1) // stride * stride + reach - size)
            before[axis] = (total + (mode == b"SAME_LOWER")) // 2
            after[axis] = total - before[axis]
    return Window(sizes, strides, dilations, tuple(before), tuple(after))


def round_pools_down(graph: Graph) -> bool:
    """Spell `ceil_mode` as padding. Gives whether a pool had it.

    Before opset 22, ONNX's shapes count a last window that starts in the padding, which PyTorch and ONNX Runtime drop.
    And IREE's average counts the overhang of a window as padding.
    """
    pools = [node for node in graph.nodes if kind(node) in ("MaxPool", "AveragePool") and len(node.output) == 1]
    pools = [node for node in pools if attributes(node).get("ceil_mode")]
    for node in pools:
        x, options = node.input[0], attributes(node)
        del options["ceil_mode"]
        if not options.get("auto_pad", b"").startswith(b"SAME"):
            options.pop("auto_pad", None)
            sizes = np.array(options["kernel_shape"])
            before, after = np.reshape(options.get("pads", [0] * 2 * len(sizes)), (2, -1))
            end = np.minimum(after + options.get("strides", 1) - 1, (sizes - 1) * options.get("dilations", 1))
            after = np.minimum(after, end)
            if options.pop("count_include_pad", 0) and (before.any() or after.any()):
                x = graph.define(f"{node.output[0]}.padded", "Pad", x, graph.integers([0, 0, *before, 0, 0, *after]))
                before, end = 0 * before, end - after
            options["pads"] = [*before.tolist(), *end.tolist()]
        graph.define(node.output[0], node.op_type, x, **options)
    return bool(pools)


def pad_before_max_pools(graph: Graph) -> None:
    """Where the two sides differ, IREE pads integers with zeros, and fails to compile floats."""
    for node in graph.nodes:
        if kind(node) != "MaxPool" or len(node.output) > 1 or not (dims := graph.dims(x := node.input[0])):
            continue
        options, shape = attributes(node), [size if isinstance(size, int) else None for size in dims]
        window = read_window(options, tuple(options["kernel_shape"]), tuple(shape[2:]))
        if window is None or window.before == window.after:
            continue
        dtype = helper.tensor_dtype_to_np_dtype(element := graph.element_type(x))
        lowest = graph.add_constant(np.array(np.iinfo(dtype).min if dtype.kind == "i" else -np.inf, dtype))
        before, after = (0, 0, *window.before), (0, 0, *window.after)
        padded = tuple(size and size + a + b for size, a, b in zip(shape, before, after, strict=True))
        x = graph.add("Pad", [x, graph.integers(before + after), lowest], element, padded)
        graph.define(node.output[0], "MaxPool", x, **{k: v for k, v in options.items() if "pad" not in k})


def crop_by_slices(graph: Graph) -> None:
    """A negative width takes elements away. IREE refuses a constant one, and crashes on any other."""
    for node in graph.nodes:
        if kind(node) == "Pad" and not any(node.input[3:]) and attributes(node).get("mode", b"constant") == b"constant":
            widths = graph.constant(node.input[1])
            if graph.follows_input_values(node.input[1]) if widths is None else (widths < 0).any():
                _crop(graph, node)


def _crop(graph: Graph, node: NodeProto) -> None:
    x, widths, *value = node.input
    if not (rank := len(graph.dims(x) or ())):
        return
    integer, zero = TensorProto.INT64, graph.integers(0)
    added, taken = (graph.add(operator, [widths, zero], integer, (2 * rank,)) for operator in ("Max", "Min"))
    padded = graph.add("Pad", [x, added, *value], graph.element_type(x), (None,) * rank)
    front, back = (
        graph.add("Slice", [taken, graph.integers([at]), graph.integers([at + rank])], integer, (rank,))
        for at in (0, rank)
    )
    starts = graph.add("Sub", [zero, front], integer, (rank,))
    ends = graph.add("Add", [graph.add("Shape", [padded], integer, (rank,)), back], integer, (rank,))
    graph.define(node.output[0], "Slice", padded, starts, ends, graph.integers(range(rank)))

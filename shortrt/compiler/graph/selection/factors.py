"""The types in which a product or a convolution multiplies: a quantised model's integers, bf16, or float32."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx_ir import Value

from shortrt.compiler.graph.core import dims, dtype, rank, scalar
from shortrt.compiler.graph.operators.levels import Levels, activation_levels
from shortrt.compiler.graph.operators.quantization import narrowed
from shortrt.compiler.graph.operators.shaping import expand, reshape
from shortrt.compiler.graph.recognition.levels import weight_levels
from shortrt.compiler.graph.selection.fusion import Fuser
from shortrt.compiler.graph.selection.requantizing import fold_scales
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.layers.dots import MOST_TERMS
from shortrt.kernels.layers.elements import elementwise
from shortrt.kernels.layers.epilogue import Epilogue, Step
from shortrt.kernels.layers.panels import Repacked, choose_tile, repack
from shortrt.kernels.targets.machine import Machine


class Operands(NamedTuple):
    """What a kernel multiplies. `fill` is the pixel that stands for zeros."""

    x: Tensor
    weights: Array
    fill: Tensor | float = 0.0

    @property
    def are_integers(self) -> bool:
        return self.x.element in ("u8", "i8", "i16")


def choose_operands(fuser: Fuser, x: Value, weights: Array, epilogue: Epilogue, alone: bool = False) -> Operands:
    """For x[..., channels] and weights[..., depth, columns]. With integers, the epilogue begins by scaling their sums.

    A kernel that takes each channel `alone` reads integers too, but multiplies floats.
    """
    graph, floats = fuser.graph, Operands(fuser.operand(x), weights)
    if (levels := activation_levels(graph, x)) is None or not np.isfinite(weights).all():
        return floats
    scales = np.ones(1, np.float32)
    if not alone:
        depth, fits = weights.shape[-2], math.prod(weights.shape[:-1]) <= MOST_TERMS
        if depth % 2 or not fits or (found := weight_levels(weights)) is None:
            return floats
        weights, scales = found
        if dtype(levels.stored) != np.int16 and (depth % 4 or weights.dtype != np.int8):
            centered = narrowed(graph, graph.cast(levels.stored, np.float32) - levels.offset, np.int16)
            levels = Levels(centered, levels.scale, graph.constant(0, np.float32))
    return _integers(fuser, levels, weights, scales, epilogue)


def byte_operands(fuser: Fuser, x: Value, weights: Array, epilogue: Epilogue) -> Operands | None:
    """The same if both factors are bytes, whatever their depth."""
    levels = activation_levels(fuser.graph, x)
    if levels is None or dtype(levels.stored) == np.int16 or not np.isfinite(weights).all():
        return None
    found = weight_levels(weights) if math.prod(weights.shape[:-1]) <= MOST_TERMS else None
    return _integers(fuser, levels, *found, epilogue) if found and found[0].dtype == np.int8 else None


def _integers(fuser: Fuser, levels: Levels, weights: Array, scales: Array, epilogue: Epilogue) -> Operands:
    graph = fuser.graph
    _scale_sums(fuser, epilogue, levels, weights.sum(tuple(range(weights.ndim - 1)), np.float64), scales)
    fill = narrowed(graph, expand(graph, levels.offset, [dims(levels.stored)[-1]]), dtype(levels.stored))
    return Operands(fuser.any_tensor(levels.stored), weights, fuser.any_tensor(fill))


def rounded(fuser: Fuser, machine: Machine, given: Operands) -> Operands:
    """Operands of float32 as bf16, if the user allows that and the machine gains by it."""
    if given.are_integers or not machine.rounds or not machine.instructions.dot_bf16 or given.weights.shape[-2] % 2:
        return given
    x = fuser.add(
        fuser.write(elementwise, machine, given.x, Epilogue("", element="bf16")), dims(fuser.values[given.x.name])
    )
    return Operands(fuser.any_tensor(x), given.weights.astype(ml_dtypes.bfloat16))


def repacked(fuser: Fuser, machine: Machine, weights: Value, rows: Size) -> Repacked:
    """Weights [..., columns] of a fixed shape that are known only at run time, packed on each call."""
    *outer, columns = shape = dims(weights)
    tile = choose_tile(machine, rows if isinstance(rows, int) else 840, columns)
    width = tile.vectors * machine.lanes
    panels = fuser.add(
        fuser.write(repack, machine, fuser.operand(weights), tile), (-(-columns // width), math.prod(outer), width)
    )
    return Repacked(fuser.operand(panels), shape, tile)


def _scale_sums(fuser: Fuser, epilogue: Epilogue, levels: Levels, totals: Array, scales: Array) -> None:
    """(sum - offset * totals) * scales * scale"""
    steps, factors = [], {"\0totals": totals, "\0scales": scales}
    for name, value, row in (("\0offset", levels.offset, "\0totals"), ("\0step", levels.scale, "\0scales")):
        array = np.broadcast_to(factors[row], totals.shape)
        if (number := scalar(value)) is not None:
            epilogue.channels[name] = array * number
            continue
        epilogue.channels[row] = array
        epilogue.tensors[f"{name} alone"] = fuser.any_tensor(reshape(fuser.graph, value, [1] * rank(levels.stored)))
        steps.append(Step("Mul", (row, f"{name} alone"), name))
    if scalar(levels.offset) == 0:
        del epilogue.channels["\0offset"]
        steps.append(Step("Mul", ("\0sums", "\0step"), epilogue.source))
    else:
        steps.append(Step("Widen", ("\0sums", "\0step", "\0offset"), epilogue.source))
    epilogue.source, epilogue.steps[:0] = "\0sums", steps
    fold_scales(epilogue)

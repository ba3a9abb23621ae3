"""Products whose quantised weights stay packed, in the kernels that language models use."""

from collections.abc import Sequence

from onnx_ir import Node

from shortrt.compiler.graph.core import dims, rank
from shortrt.compiler.graph.operators.blocks import affine_of
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.recognition.layers import PackedDense
from shortrt.compiler.graph.selection.fusion import Fuser
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.projection import Form, Part, Rows, projection, rounding
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packed import Packed


class PackedProducts:
    """Products that share their weights or their rows also share the packing or the rounding."""

    def __init__(self, fuser: Fuser, machine: Machine) -> None:
        self._fuser, self._graph, self._machine = fuser, fuser.graph, machine
        self._weights: dict[Node, Packed] = {}
        self._rounded: dict[object, Tensor] = {}

    def dense(self, layer: PackedDense) -> str:
        fuser = self._fuser
        fuser.operand(layer.source)
        weights, length = self._packed(layer.weights), dims(layer.weights.outputs[0])[0]
        rows = reshape(self._graph, layer.source, [*dims(layer.source)[:-1], length])
        if lacking := weights.length - length:
            rows = self._graph.add("Pad", rows, [0] * (2 * rank(rows) - 1) + [lacking])
        form = Form.best(self._machine, weights) if layer.weights.meta["details"]["may_round"] else Form.FLOATS
        epilogue = fuser.grow(Epilogue(fuser.name(layer.result)), channel_axis=-1)
        self.define(Rows(fuser.operand(rows), form), [Part({epilogue.source: weights}, epilogue)])
        return "its weights stay packed" + ", and both factors are integers" * (form is Form.BYTES)

    def define(self, rows: Rows, parts: Sequence[Part]) -> None:
        """Have one kernel compute the results of the parts' epilogues."""
        fuser, wanted = self._fuser, [self._fuser.values[part.epilogue.result] for part in parts]
        call = fuser.write(projection, self._machine, rows, self._rounding(rows) if rows.need_rounding else None, parts)
        for old, new in zip(wanted, fuser.add_many(call, list(map(dims, wanted))), strict=True):
            self._graph.replace(old, new)

    def _packed(self, node: Node) -> Packed:
        if node not in self._weights:
            weights = affine_of(node)
            kind, words = weights.packed()
            home = self._fuser.any_tensor(self._graph.constant(words))
            self._weights[node] = Packed(home, kind, len(weights.data), weights.depth)
        return self._weights[node]

    def _rounding(self, rows: Rows) -> Tensor:
        fuser, key = self._fuser, (rows, self._graph.cursor.graph)
        if key not in self._rounded:
            shape = (*dims(fuser.values[rows.x.name])[:-1], rows.words)
            self._rounded[key] = fuser.operand(fuser.add(fuser.write(rounding, self._machine, rows), shape))
        return self._rounded[key]

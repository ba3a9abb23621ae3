"""Products whose quantised weights stay packed, in the kernels that language models use."""

from onnx_ir import Node, Value

from shortrt.compiler.graph.core import dims, rank
from shortrt.compiler.graph.operators.blocks import affine_of
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.recognition.layers import PackedDense
from shortrt.compiler.graph.selection.fusion import Fuser
from shortrt.kernels.language.kernel import Tensor
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.packed import integers
from shortrt.kernels.layers.product import Part
from shortrt.kernels.layers.projection import prepares_itself, projection, rounding
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packed import Packed


class PackedProducts:
    """Products that share their weights or their rows also share the packing or the rounding."""

    def __init__(self, fuser: Fuser, machine: Machine) -> None:
        self._fuser, self._graph, self._machine = fuser, fuser.graph, machine
        self._weights: dict[Node, Packed] = {}
        self._rounded: dict[object, Value] = {}

    def dense(self, layer: PackedDense) -> str:
        fuser, machine = self._fuser, self._machine
        fuser.operand(layer.source)
        weights, length = self._packed(layer.weights), dims(layer.weights.outputs[0])[0]
        rows = reshape(self._graph, layer.source, [*dims(layer.source)[:-1], length])
        if lacking := weights.length - length:
            rows = self._graph.add("Pad", rows, [0] * (2 * rank(rows) - 1) + [lacking])
        rounds = layer.weights.meta["details"]["may_round"] and integers.is_possible(machine)
        inline = rounds and prepares_itself(machine, fuser.operand(rows), rounds)
        x = self._in_bytes(rows) if rounds and not inline else fuser.operand(rows)
        epilogue = fuser.grow(Epilogue(fuser.name(layer.result)), channel_axis=-1)
        fuser.define(epilogue.result, fuser.write(projection, machine, x, [Part(weights, epilogue)], rounds, inline))
        return "its weights stay packed" + ", and both factors are integers" * rounds

    def _packed(self, node: Node) -> Packed:
        if node not in self._weights:
            weights = affine_of(node)
            kind, words = weights.packed(self._machine.lanes)
            home = self._fuser.any_tensor(self._graph.constant(words))
            self._weights[node] = Packed(home, kind, len(weights.data), weights.depth)
        return self._weights[node]

    def _in_bytes(self, rows: Value) -> Tensor:
        fuser, key = self._fuser, (rows, self._graph.cursor.graph)
        if key not in self._rounded:
            call = fuser.write(rounding, self._machine, fuser.operand(rows))
            self._rounded[key] = fuser.add(call, (*dims(rows)[:-1], call.kernel.results[0].shape[-1]))
        return fuser.operand(self._rounded[key])

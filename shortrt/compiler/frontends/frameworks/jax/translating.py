"""From a StableHLO module to an ONNX model, with its calls inlined."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from shortrt.compiler import contracts
from shortrt.compiler.frontends.frameworks.jax.algebra import ALGEBRA
from shortrt.compiler.frontends.frameworks.jax.indexing import INDEXING
from shortrt.compiler.frontends.frameworks.jax.operations import OPERATIONS, elementwise, name_of, type_of
from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Term, Untranslatable, Writer, described
from shortrt.dtypes import Array, DType

_TABLE = OPERATIONS | INDEXING | ALGEBRA
_OPSET = 20

Input = tuple[str, Sequence[int | str], DType]
Known = dict[Any, Tensor]


def translate(module: Any, inputs: Sequence[Input], kept: Sequence[int]) -> onnx.ModelProto:
    """`kept` are the inputs that `main` takes: JAX leaves out those that it does not use."""
    translator = _Translator(module)
    w = translator.writer
    given = [Tensor(Term(w, name), tuple(n if isinstance(n, int) else None for n in s), t) for name, s, t in inputs]
    results = [each.like(w.add("Identity", each)) for each in translator.call("main", [given[at] for at in kept])]
    declared = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t), s) for n, s, t in inputs]
    graph = helper.make_graph(w.nodes, "main", declared, [described(x.term.name, x) for x in results], w.weights)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(contracts.DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class _Translator:
    def __init__(self, module: Any) -> None:
        self.writer = Writer()
        tops = [each.operation for each in module.body.operations]
        self._functions = {op.attributes["sym_name"].value: op for op in tops if op.name == "func.func"}

    def call(self, name: str, given: Sequence[Tensor]) -> list[Tensor]:
        return self._run(self._functions[name].regions[0], given, {})

    def _run(self, region: Any, given: Sequence[Tensor], outer: Known) -> list[Tensor]:
        *ops, end = (each.operation for each in region.blocks[0].operations)
        known = outer | dict(zip(region.blocks[0].arguments, given, strict=True))
        for op in ops:
            self.writer.source = "".join(re.findall(r'^loc\("([^"]*)"\(', str(op.location))) or name_of(op)
            found = self._operation(op, [known[value] for value in op.operands], known)
            for value, result in zip(op.results, found if isinstance(found, list) else [found], strict=True):
                known[value] = result if isinstance(result, Tensor) else Tensor(result, *type_of(value))
        return [known[value] for value in end.operands]

    def _operation(self, op: Any, given: list[Tensor], known: Known) -> Any:
        name, w = name_of(op), self.writer
        if name == "constant":
            array = _array(op)
            number = float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None
            return replace(Tensor(w.lift(array), *type_of(op.results[0])), number=number)
        if name == "func.call":
            return self.call(op.attributes["callee"].value, given)
        if name == "while":
            return self._while(op, given, known)
        if name == "case":
            return self._case(op, w.cast(given[0]), known, 0)
        if name == "custom_call":
            if (target := op.attributes["call_target_name"].value) != "shape_assertion":
                raise Untranslatable(target)
            sentence = re.findall(r"(?:^Input shapes[^.]*\. )?(.*?)(?:\. |\.?$)", op.attributes["error_message"].value)[
                0
            ]
            message = f"the shapes are not those of the export: {re.sub(r'{[0-9]+}', '?', sentence)}"
            w.add("Assert", given[0], domain=contracts.DOMAIN, message=message)
            return []
        if name in _TABLE:
            return _TABLE[name](w, op, *given)
        if given and len(op.results) == 1 and (result := elementwise(w, op, *given)):
            return result
        if op.name == "stablehlo.composite":
            return self.call(op.attributes["decomposition"].value, given)
        raise Untranslatable(name)

    def _while(self, op: Any, given: list[Tensor], known: Known) -> list[Any]:
        """What the body hands on unchanged is not carried, so that weights stay constants."""
        w, (test, body) = self.writer, op.regions
        block = body.blocks[0]
        ends = list(block.operations)[-1].operands
        moving = [at for at, pair in enumerate(zip(block.arguments, ends, strict=True)) if pair[0] != pair[1]]

        def state(values: Sequence[Any]) -> list[Any]:
            return list((dict(enumerate(given)) | dict(zip(moving, values, strict=True))).values())

        def step(_number: Tensor, _holds: Tensor, *values: Tensor) -> list[Tensor]:
            after = self._run(body, state(values), known)
            return [*self._run(test, after, known), *(after[at] for at in moving)]

        if not moving:
            return list(given)
        first, start = self._run(test, given, known)[0], [given[at] for at in moving]
        graph = w.body([w.scalar(np.int64), w.scalar(bool), *start], step)
        return state(w.add_many(len(start), "Loop", None, first, *start, body=graph))

    def _case(self, op: Any, index: Term, known: Known, at: int) -> list[Tensor]:
        """Any index but those before it takes the last branch."""
        w = self.writer
        if at == len(op.regions) - 1 or not len(op.results):
            return self._run(op.regions[at], [], known)
        then = w.body([], lambda: self._run(op.regions[at], [], known))
        otherwise = w.body([], lambda: self._case(op, index, known, at + 1))
        results = w.add_many(len(op.results), "If", w.add("Equal", index, at), then_branch=then, else_branch=otherwise)
        return [Tensor(term, *type_of(value)) for term, value in zip(results, op.results, strict=True)]


def _array(op: Any) -> Array:
    attribute, dtype, shape = op.attributes["value"], type_of(op.results[0])[1], op.results[0].type.shape
    if dtype.name != "bfloat16":
        return np.array(attribute).astype(dtype).reshape(shape)
    values = [attribute.get_splat_value().value] if attribute.is_splat else list(attribute)
    return np.resize(np.array(values).astype(dtype), shape)

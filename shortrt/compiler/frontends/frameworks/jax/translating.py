"""From a StableHLO module to an ONNX model, with its calls inlined.

A value is a list of parts: one tensor, or the real and the imaginary one. Regions take and give all parts in one list.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from shortrt.compiler import contracts
from shortrt.compiler.frontends.frameworks.jax.algebra import ALGEBRA
from shortrt.compiler.frontends.frameworks.jax.complex_numbers import both_parts, complex_elementwise
from shortrt.compiler.frontends.frameworks.jax.constants import constant
from shortrt.compiler.frontends.frameworks.jax.fourier import SYMBOLIC_FOURIER, fourier, symbolic_fourier
from shortrt.compiler.frontends.frameworks.jax.indexing import INDEXING
from shortrt.compiler.frontends.frameworks.jax.operations import (
    ELEMENTWISE,
    OPERATIONS,
    elementwise,
    is_complex,
    name_of,
    only_step,
    rebundle_bits,
    type_of,
)
from shortrt.compiler.frontends.frameworks.jax.reductions import REDUCTIONS, top_k
from shortrt.compiler.frontends.frameworks.jax.windows import WINDOWS, dynamic_windows
from shortrt.compiler.frontends.frameworks.jax.writer import (
    ForeignCall,
    Function,
    NeedsFixedShapes,
    Tensor,
    Term,
    Untranslatable,
    Writer,
    described,
)
from shortrt.dtypes import BITS, DType, kind

_TABLE: dict[str, Callable[..., Any]] = OPERATIONS | INDEXING | ALGEBRA | REDUCTIONS | WINDOWS | {"fft": fourier}
_OPSET = 20
# What operations do with the parts of complex operands: multiply them out, take them all at once, or each by itself.
_BILINEAR = {"convolution", "dot_general", "dynamic_conv"}
_TOGETHER = {"fft", "optimization_barrier", "reduce", "reduce_window", "scatter", "sort"}
_APART = {*OPERATIONS, *INDEXING, "add", "negate", "select", "subtract"} - _BILINEAR - _TOGETHER

Input = tuple[str, Sequence[int | str], DType]
Parts = list[Tensor]
Known = dict[Any, Parts]


def translate(module: Any, inputs: Sequence[Input], kept: Sequence[int], platform: int | None) -> onnx.ModelProto:
    """`kept` are the inputs that `main` takes: JAX leaves out those that it does not use.

    An export for several platforms takes the number of one before them.
    """
    translator = _Translator(module)
    w, main = translator.writer, translator.functions["main"].regions[0]
    given = _flat(_taken_apart(w, *inputs[at]) for at in kept)
    if platform is not None:
        dtype = type_of(main.blocks[0].arguments[0])[1]
        given.insert(0, Tensor(w.lift(dtype.type(platform)), (), dtype, number=platform))
    results = [_put_together(w, parts) for parts in _parted(_returned(main), translator.run(main, given, {}))]
    declared = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t), s) for n, s, t in inputs]
    graph = helper.make_graph(w.nodes, "main", declared, [described(x.term.name, x) for x in results], w.weights)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(contracts.DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _taken_apart(w: Writer, name: str, sizes: Sequence[int | str], dtype: DType) -> Parts:
    term, shape = Term(w, name), tuple(size if isinstance(size, int) else None for size in sizes)
    if kind(dtype) != "c":
        return [Tensor(term, shape, dtype)]
    parts = w.add_many(2, "Parts", term, domain=contracts.DOMAIN)
    return [Tensor(part, shape, np.finfo(dtype).dtype) for part in parts]


def _put_together(w: Writer, parts: Parts) -> Tensor:
    x = parts[0]
    if len(parts) == 1:
        return x.like(w.add("Identity", x))
    return Tensor(w.add("Complex", *parts, domain=contracts.DOMAIN), x.shape, np.result_type(x.dtype, np.complex64))


def _flat(values: Iterable[Parts]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(values))


def _parted(values: Iterable[Any], parts: Iterable[Term | Tensor]) -> list[Parts]:
    """Deal parts out to the StableHLO values that they stand for."""
    owners = [(at, value) for at, value in enumerate(values) for _ in range(1 + is_complex(value))]
    found: dict[int, Parts] = {}
    for (at, value), part in zip(owners, parts, strict=True):
        found.setdefault(at, []).append(part if isinstance(part, Tensor) else Tensor(part, *type_of(value)))
    return list(found.values())


def _returned(region: Any) -> list[Any]:
    operations = region.blocks[0].operations
    return list(operations[len(operations) - 1].operands)


class _Translator:
    def __init__(self, module: Any) -> None:
        self.writer = Writer(self._function)
        tops = [each.operation for each in module.body.operations]
        self.functions = {op.attributes["sym_name"].value: op for op in tops if op.name == "func.func"}
        self._scope: Known = {}  # of the operation in hand
        self._on_elements = False  # whether its scalars stand for all the elements of tensors

    def run(self, region: Any, given: Sequence[Term | Tensor], outer: Known, wanted: Sequence[Any] = ()) -> Parts:
        *ops, _ = (each.operation for each in region.blocks[0].operations)
        arguments = list(region.blocks[0].arguments)
        known = outer | dict(zip(arguments, _parted(arguments, given), strict=True))
        for op in ops:
            self.writer.source = "".join(re.findall(r'^loc\("([^"]*)"\(', str(op.location))) or name_of(op)
            self._scope = known
            found = self._operation(op, [known[value] for value in op.operands], known)
            known.update(zip(op.results, _parted(op.results, found), strict=True))
        return _flat(known[value] for value in wanted or _returned(region))

    def _function(self, op: Any) -> Function:
        w, known = self.writer, self._scope

        def apply(*operands: Term, wanted: Sequence[Any] = ()) -> list[Term]:
            self._on_elements, source = True, w.source
            results = self.run(op.regions[0], operands, known, wanted)
            self._on_elements, self._scope, w.source = False, known, source
            return [w.add("Expand", each, w.add("Shape", operands[0])) for each in results]  # one may be a constant

        return apply

    def _operation(self, op: Any, operands: list[Parts], known: Known) -> Sequence[Term | Tensor]:
        name, w, given = name_of(op), self.writer, _flat(operands)
        has_complex = any(map(is_complex, (*op.operands, *op.results)))
        if self._on_elements and any(value.type.shape for value in op.results):
            raise Untranslatable(f"{name} in a function of single elements")
        if name == "constant":
            return constant(w, op)
        if name == "func.call":
            return self.run(self.functions[op.attributes["callee"].value].regions[0], given, {})
        if op.name == "stablehlo.composite" and (has_complex or name not in {*_TABLE, *ELEMENTWISE}):
            return self.run(self.functions[op.attributes["decomposition"].value].regions[0], given, {})
        if self._on_elements and name in ("broadcast_in_dim", "reshape"):
            return given
        if self._on_elements and (name in _TABLE or name in ("case", "while")):
            raise Untranslatable(f"{name} in a function of single elements")
        if name == "while":
            return self._while(op, operands, known)
        if name == "case":
            return self._case(op, given[0], known, 0)
        if name == "custom_call":
            return self._custom_call(op, operands)
        if has_complex or name in ("real", "imag"):
            return self._on_complex(op, operands)
        return self._on_real(op, given)

    def _on_real(self, op: Any, given: Sequence[Tensor]) -> list[Term | Tensor]:
        name, w = name_of(op), self.writer
        if name == "bitcast_convert" and BITS[given[0].dtype] != BITS[type_of(op.results[0])[1]]:
            return [rebundle_bits(w, op, *given)]
        if name in ELEMENTWISE:
            return [elementwise(w, op, *given)]
        if name not in _TABLE:
            raise Untranslatable(name)
        found = _TABLE[name](w, op, *given)
        return found if isinstance(found, list) else [found]

    def _on_complex(self, op: Any, operands: list[Parts]) -> Sequence[Term | Tensor]:
        name, w = name_of(op), self.writer
        if name == "convert":
            parts = both_parts(operands[0])[: 1 + is_complex(op.results[0])]
            return [elementwise(w, op, part) for part in parts]
        if name in ("iota", "dynamic_iota"):
            return both_parts([_TABLE[name](w, op, *_flat(operands))])
        if name == "get_dimension_size":
            return self._on_real(op, operands[0][:1])
        if name in _BILINEAR:
            pairs = itertools.product(both_parts(operands[0]), both_parts(operands[1]))
            ac, ad, bc, bd = (w.lift(self._on_real(op, [*pair, *_flat(operands[2:])])[0]) for pair in pairs)
            return [ac - bd, ad + bc]
        is_linear = name in _TOGETHER and len(op.regions) and only_step(op) in ("add", "second", "subtract")
        if name in _APART or is_linear:
            return [self._on_real(op, [parts[at] for parts in operands])[0] for at in (0, -1)]
        if name in _TOGETHER:
            return self._on_real(op, _flat(operands))
        return complex_elementwise(op, operands)

    def _custom_call(self, op: Any, operands: list[Parts]) -> Sequence[Term | Tensor]:
        """StableHLO has only such calls for some operations on symbolic sizes."""
        w, given, target = self.writer, _flat(operands), op.attributes["call_target_name"].value
        if target == "stablehlo.dynamic_reduce_window":
            return dynamic_windows(w, op, self.functions[op.attributes["called_computations"][0].value], *given)
        if target == "stablehlo.dynamic_top_k":
            return top_k(w, given[0], w.cast(given[1]))
        if target == SYMBOLIC_FOURIER:
            return symbolic_fourier(w, op, *operands)
        if target.startswith("stablehlo.dynamic_"):
            raise NeedsFixedShapes(target.removeprefix("stablehlo.dynamic_"))
        if target != "shape_assertion":
            raise ForeignCall(target)
        explanation = op.attributes["error_message"].value
        sentence = re.findall(r"(?:^Input shapes[^.]*\. )?(.*?)(?:\. |\.?$)", explanation)[0]
        message = f"the shapes are not those of the export: {re.sub(r'{[0-9]+}', '?', sentence)}"
        w.add("Assert", given[0], domain=contracts.DOMAIN, message=message)
        return []

    def _while(self, op: Any, operands: list[Parts], known: Known) -> Parts:
        """What the body hands on unchanged is not carried, so that weights stay constants."""
        w, (test, body), given = self.writer, op.regions, _flat(operands)
        changes = zip(body.blocks[0].arguments, _returned(body), operands, strict=True)
        moving = np.flatnonzero([before != after for before, after, parts in changes for _ in parts]).tolist()

        def state(values: Sequence[Tensor]) -> Parts:
            return list((dict(enumerate(given)) | dict(zip(moving, values, strict=True))).values())

        def step(_number: Tensor, _holds: Tensor, *values: Tensor) -> Parts:
            after = self.run(body, state(values), known)
            return [*self.run(test, after, known), *(after[at] for at in moving)]

        if not moving:
            return given
        first, start = self.run(test, given, known)[0], [given[at] for at in moving]
        graph = w.body([w.scalar(np.int64), w.scalar(bool), *start], step)
        ends = w.add_many(len(start), "Loop", None, first, *start, body=graph)
        return state([x.like(end) for x, end in zip(start, ends, strict=True)])

    def _case(self, op: Any, index: Tensor, known: Known, at: int) -> Parts:
        """Any index but those before it takes the last branch."""
        w = self.writer
        if at == len(op.regions) - 1 or not len(op.results) or index.number == at:
            return self.run(op.regions[at], [], known)
        if index.number is not None:  # another platform's branch may have no translation
            return self._case(op, index, known, at + 1)
        results = w.choose(
            w.add("Equal", w.cast(index), at),
            lambda: self.run(op.regions[at], [], known),
            lambda: self._case(op, index, known, at + 1),
        )
        return _flat(_parted(op.results, results))

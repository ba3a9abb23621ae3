"""MLIR for the operators of shortrt's own that hold formulas. The formulas are computed on the host, as indices."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from iree.compiler import ir
from onnx_ir import Node

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import label, wrapped
from shortrt.compiler.graph.sizes import Size


class TensorType(NamedTuple):
    shape: tuple[int | None, ...]
    element: str

    def __str__(self) -> str:
        return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in self.shape)}{self.element}>"


def write(node: Node, inputs: Sequence[TensorType], result: TensorType) -> tuple[str, str]:
    """Operations on `%in0`, `%in1` and so on, and the type of the `%result` that they define, if they do."""
    text = _Text(node, inputs, result)
    kind = _OPERATORS[node.op_type](text, *node.meta["formulas"], **node.meta["details"])
    return "\n".join(text.lines), str(kind or "")


class _Text:
    def __init__(self, node: Node, inputs: Sequence[TensorType], result: TensorType) -> None:
        self.node, self.inputs, self.result = node, inputs, result
        self.lines: list[str] = []
        self.known: dict[Size, str] = {}
        symbols = node.meta["symbols"]
        for at, (symbol, position, is_element) in enumerate(symbols, len(inputs) - len(symbols)):
            if is_element:
                place = ", ".join(map(self.number, map(int, np.unravel_index(position, inputs[at].shape))))  # type: ignore[arg-type]
                self.known[symbol] = self.op(f"tensor.extract %in{at}[{place}] : {inputs[at]}")
            else:
                self.known[symbol] = self.op(f"arith.index_cast {self.axis(at, position)} : index to i64")

    def op(self, text: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def finish(self, text: str, kind: TensorType | None = None) -> TensorType:
        self.lines.append(f"%result = {text}")
        return kind or self.result

    def number(self, value: int) -> str:
        return self.op(f"arith.constant {value} : index")

    def axis(self, operand: int, axis: int) -> str:
        return self.op(f"tensor.dim %in{operand}, {self.number(axis)} : {self.inputs[operand]}")

    def index(self, size: Size) -> str:
        return self.op(f"arith.index_cast {self.integer(size)} : i64 to index")

    def mixed(self, formulas: Sequence[Size]) -> str:
        return ", ".join(str(size) if isinstance(size, int) else self._on_host(size) for size in formulas)

    def _on_host(self, size: Size) -> str:
        """IREE would move arithmetic on a tensor's elements into a kernel, whose grid it could then not work out."""
        from_elements = any(is_element for _, _, is_element in self.node.meta["symbols"])
        return self.op(f"util.optimization_barrier {self.index(size)} : index") if from_elements else self.index(size)

    def dynamic(self, shape: Sequence[Size]) -> str:
        return self.mixed([size for size in shape if not isinstance(size, int)])

    def integer(self, size: Size) -> str:
        """A formula's value, as an i64."""
        if size not in self.known:
            self.known[size] = self._compute(size)
        return self.known[size]

    def _compute(self, size: Size) -> str:
        if isinstance(size, int) or size.is_Integer:
            return self.op(f"arith.constant {wrapped(int(size))} : i64")
        if size.is_Pow:
            return self._fold("muli", [self.integer(size.base)] * int(size.exp))
        values = list(map(self.integer, size.args))
        if size.is_Add or size.is_Mul:
            return self._fold("addi" if size.is_Add else "muli", values)
        if isinstance(size, sizes.Least | sizes.Greatest):
            return self._fold("minsi" if isinstance(size, sizes.Least) else "maxsi", values)
        if isinstance(size, sizes.Less | sizes.Equal):
            test = self.test("slt" if isinstance(size, sizes.Less) else "eq", *values)
            return self.op(f"arith.select {test}, {self.integer(1)}, {self.integer(0)} : i64")
        if isinstance(size, sizes.Select):
            return self.op(
                f"arith.select {self.test('ne', values[0], self.integer(0))}, {values[1]}, {values[2]} : i64"
            )
        divisor = self.integer(sizes.select(sizes.equal(size.args[1], 0), 1, size.args[1]))
        return self._fold("divsi" if isinstance(size, sizes.Quotient) else "remsi", [values[0], divisor])

    def _fold(self, name: str, values: Sequence[str]) -> str:
        return functools.reduce(lambda a, b: self.op(f"arith.{name} {a}, {b} : i64"), values)

    def test(self, predicate: str, a: str, b: str) -> str:
        return self.op(f"arith.cmpi {predicate}, {a}, {b} : i64")

    def generic(
        self, shape: Sequence[Size], body: Callable[[], str], read: str | None = None, operand: int = 0
    ) -> TensorType:
        """A tensor whose elements `body` computes. With `read`, the axes of an operand, it sees its `%element`."""
        empty = self.op(f"tensor.empty({self.dynamic(shape)}) : {self.result}")
        loops = ", ".join(f"d{axis}" for axis in range(len(shape)))
        maps = ", ".join(f"affine_map<({loops}) -> ({each})>" for each in (read, loops) if each is not None)
        kinds = ", ".join(['"parallel"'] * len(shape))
        element = self.result.element
        source = argument = ""
        if read is not None:
            source, argument = (
                f"ins(%in{operand} : {self.inputs[operand]})",
                f"%element: {self.inputs[operand].element}, ",
            )
        self.finish(
            f"""linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
            {source} outs({empty} : {self.result}) {{ ^bb0({argument}%old: {element}):"""
        )
        self.lines.append(f"linalg.yield {body()} : {element} }} -> {self.result}")
        return self.result

    def position(self, axis: int) -> str:
        return self.op(f"arith.index_cast {self.op(f'linalg.index {axis} : index')} : index to i64")


def _require(text: _Text, condition: Size, fault: str) -> None:
    if isinstance(condition, sizes.Equal):  # In this form, `axes` can tell that the two are one size.
        holds = text.test("eq", *map(text.integer, condition.args))
    else:
        holds = text.test("ne", text.integer(condition), text.integer(0))
    place = "" if label(text.node).startswith("Assert ") else f" in {label(text.node)}"
    message = ir.StringAttr.get(f"with these arguments, {fault}{place}")
    text.lines.append(f"cf.assert {holds}, {message}")


def _sizes(text: _Text, *formulas: Size) -> TensorType:
    """Each element picks its value. IREE would store them one by one, and with several axes at wrong places."""
    values, element = list(map(text.integer, formulas)), text.result.element
    shape: tuple[Size, ...] = text.result.shape
    if len(values) == 1:
        wide = text.result._replace(element="i64")  # IREE cannot make booleans in this way
        made = f"tensor.from_elements {values[0]} : {wide}"
        return text.finish(made if wide == text.result else f"arith.trunci {text.op(made)} : {wide} to {text.result}")

    def body() -> str:
        axes = [sizes.symbol() for _ in shape]
        text.known.update({symbol: text.position(axis) for axis, symbol in enumerate(axes)})
        place = text.integer(functools.reduce(lambda total, at: total * shape[at] + axes[at], range(len(shape)), 0))
        chosen = values[0]
        for at, value in enumerate(values[1:], 1):
            chosen = text.op(f"arith.select {text.test('eq', place, text.integer(at))}, {value}, {chosen} : i64")
        return chosen if element == "i64" else text.op(f"arith.trunci {chosen} : i64 to {element}")

    return text.generic(shape, body)


def _reshape(text: _Text, *shape: Size) -> TensorType:
    source = text.inputs[0]
    own = ", ".join(text.axis(0, axis) for axis, size in enumerate(source.shape) if size is None)
    before, after = (f"{{{each}}}" if each else "" for each in (own, text.dynamic(shape)))
    return text.finish(f"flow.tensor.reshape %in0 : {source}{before} -> {text.result}{after}")


def _slice(text: _Text, *formulas: Size) -> TensorType:
    strides = [1] * len(text.result.shape)
    shape, starts = formulas[: len(strides)], formulas[len(strides) :]
    window = "".join(f"[{text.mixed(each)}]" for each in (starts, shape, strides))
    return text.finish(f"tensor.extract_slice %in0{window} : {text.inputs[0]} to {text.result}")


def _insert(text: _Text, *starts: Size) -> TensorType:
    """Write the second operand into the first. It may lack leading axes, in which it is one element long."""
    whole, part = text.inputs[:2]
    shape = [text.axis(1, axis) if size is None else str(size) for axis, size in enumerate(part.shape)]
    lengths, strides = ["1"] * (len(starts) - len(shape)) + shape, ["1"] * len(starts)
    where = f"[{text.mixed(starts)}][{', '.join(lengths)}][{', '.join(strides)}]"
    return text.finish(f"tensor.insert_slice %in1 into %in0{where} : {part} into {whole}", whole)


def _convert(text: _Text, name: str) -> TensorType:
    return text.finish(f"arith.{name} %in0 : {text.inputs[0]} to {text.result}")


def _product(text: _Text, *shape: Size, axes: Sequence[int]) -> TensorType:
    element = text.result.element
    one, multiply = ("1", "muli") if element.startswith("i") else ("1.0", "mulf")
    start = text.op(f"arith.constant {one} : {element}")
    empty = text.op(f"tensor.empty({text.dynamic(shape)}) : {text.result}")
    ones = text.op(f"linalg.fill ins({start} : {element}) outs({empty} : {text.result}) -> {text.result}")
    operands = f"ins(%in0 : {text.inputs[0]}) outs({ones} : {text.result})"
    return text.finish(f"linalg.reduce {{ arith.{multiply} }} {operands} dimensions = {list(axes)}")


def _expand(text: _Text, *shape: Size) -> TensorType:
    own = text.inputs[0].shape
    read = ", ".join("0" if size == 1 else f"d{axis}" for axis, size in enumerate(own, len(shape) - len(own)))
    return text.generic(shape, lambda: "%element", read)


def _remap(text: _Text, *formulas: Size, indices: Sequence[Size]) -> TensorType:
    def body() -> str:
        text.known.update({index: text.position(axis) for axis, index in enumerate(indices)})
        place = ", ".join(map(text.index, formulas[len(indices) :]))
        return text.op(f"tensor.extract %in0[{place}] : {text.inputs[0]}")

    return text.generic(formulas[: len(indices)], body)


def _take(text: _Text, *shape: Size, axis: int) -> TensorType:
    indices, count = text.inputs[1], len(text.inputs[1].shape)

    def body() -> str:
        place = [text.op(f"linalg.index {at} : index") for at in range(len(shape))]
        place[axis : axis + count] = [text.op(f"arith.index_cast %element : {indices.element} to index")]
        return text.op(f"tensor.extract %in0[{', '.join(place)}] : {text.inputs[0]}")

    return text.generic(shape, body, ", ".join(f"d{axis + at}" for at in range(count)), operand=1)


def _every_axis(shape: Sequence[Size]) -> str:
    return ", ".join(f"d{axis}" for axis in range(len(shape)))


def _part(text: _Text, *shape: Size, name: str) -> TensorType:
    """The real or the imaginary one."""
    step = f"complex.{name} %element : {text.inputs[0].element}"
    return text.generic(shape, lambda: text.op(step), _every_axis(shape))


def _complex(text: _Text, *shape: Size) -> TensorType:
    def body() -> str:
        place = ", ".join(text.op(f"linalg.index {axis} : index") for axis in range(len(shape)))
        imag = text.op(f"tensor.extract %in1[{place}] : {text.inputs[1]}")
        return text.op(f"complex.create %element, {imag} : {text.result.element}")

    return text.generic(shape, body, _every_axis(shape))


def _cumulate(text: _Text, *shape: Size, axis: int, combine: str) -> TensorType:
    element, rest = text.result.element, shape[:axis] + shape[axis + 1 :]
    totals = text.result._replace(shape=text.result.shape[:axis] + text.result.shape[axis + 1 :])
    outs = [text.op(f"tensor.empty({text.dynamic(s)}) : {kind}") for s, kind in ((shape, text.result), (rest, totals))]
    text.lines.append(
        f"""%result, %totals = iree_linalg_ext.scan dimension({axis}) inclusive(true) ins(%in0 : {text.inputs[0]})
          outs({", ".join(outs)} : {text.result}, {totals}) {{ ^bb0(%a: {element}, %b: {element}):
          %both = arith.{combine}{"i" if element.startswith("i") else "f"} %a, %b : {element}
          iree_linalg_ext.yield %both : {element} }} -> {text.result}, {totals}"""
    )
    return text.result


def _barrier(text: _Text, *shape: Size) -> TensorType:
    """Nothing is fused across it."""
    kept = text.op(f"util.optimization_barrier %in0 : {text.result}")
    sizes = text.dynamic(shape)
    return text.finish(f"flow.tensor.tie_shape {kept} : {text.result}{sizes and f'{{{sizes}}}'}")


def _pad(text: _Text, *widths: Size) -> TensorType:
    count, source = len(widths) // 2, text.inputs[0]
    filler = text.op(f"tensor.extract %in1[] : {text.inputs[1]}")
    place = ", ".join(f"%i{axis}: index" for axis in range(count))
    sides: Iterable[Sequence[Size]] = zip(source.shape, widths[:count], widths[count:], strict=True)
    kind = source._replace(shape=tuple(sum(each) if sizes.is_fixed(each) else None for each in sides))
    return text.finish(
        f"""tensor.pad %in0 low[{text.mixed(widths[:count])}] high[{text.mixed(widths[count:])}] {{
          ^bb0({place}): tensor.yield {filler} : {source.element}
        }} : {source} to {kind}""",
        kind,
    )


_OPERATORS: dict[str, Callable[..., TensorType | None]] = {
    "Barrier": _barrier,
    "Complex": _complex,
    "Convert": _convert,
    "Cumulate": _cumulate,
    "Expand": _expand,
    "Insert": _insert,
    "Iota": lambda text, count: text.generic([count], lambda: text.position(0)),
    "Narrow": _convert,
    "Pad": _pad,
    "Part": _part,
    "Product": _product,
    "Remainder": lambda text: text.finish(f"arith.remf %in0, %in1 : {text.result}"),
    "Remap": _remap,
    "Require": _require,
    "Reshape": _reshape,
    "Sizes": _sizes,
    "Slice": _slice,
    "Take": _take,
    "Xor": lambda text: text.finish(f"arith.xori %in0, %in1 : {text.result}"),
}

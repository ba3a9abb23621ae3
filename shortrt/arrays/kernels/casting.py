"""Kernels that give an array another element type, with NumPy's values.

A device may flush the smallest floats to zero, so those are converted as bits.
"""

from functools import cache
from typing import Any

from shortrt.dtypes import TO_MLIR, DType, kind
from shortrt.errors import CompileError, LoadError
from shortrt.hal.backend import Backend
from shortrt.hal.spans import Span, buffer_view

_TYPES = {"i1", "f16", "bf16", "f32", "f64", *(f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_AT_ONCE = 1 << 23  # elements. Vulkan promises bindings of only 128 MiB.


def cast(device: Backend, target: Span, wanted: DType, source: Span, given: DType) -> bool:
    """Queue the conversion of aligned memory, if the device has a kernel for it."""
    if (context := _kernel(device, given, wanted)) is None:
        return False
    count = source.nbytes // given.itemsize
    for start in range(0, count, _AT_ONCE):
        length = min(count - start, _AT_ONCE)
        parts = [
            (span.subspan(start * t.itemsize, length * t.itemsize), t)
            for span, t in ((source, given), (target, wanted))
        ]
        views = [buffer_view(part, (length,), _bits(dtype)) for part, dtype in parts]
        context.call("cast", views, reads=[parts[0][0]], writes=[parts[1][0]])
    return True


def _bits(dtype: DType) -> DType:
    return next(each for each, name in TO_MLIR.items() if name == f"i{8 * dtype.itemsize}")


@cache
def _kernel(device: Backend, given: DType, wanted: DType) -> Any:
    from shortrt.compiler import build, resolve_target
    from shortrt.hal.modules import Context, Module

    names = TO_MLIR[given], TO_MLIR[wanted]
    if not _TYPES.issuperset(names) or names == ("f64", "f16"):  # which would round twice
        return None
    source, target = (f"tensor<?x{TO_MLIR[_bits(each)]}>" for each in (given, wanted))
    body = _Body(given, wanted)
    text = f"""func.func @cast(%in: {source}, %out: {target} {{iree.abi.output = 0 : index}}) -> {target} {{
      %result = linalg.map ins(%in : {source}) outs(%out : {target}) (%x: {body.source}, %old: {body.target}) {{
        {body.text()}
      }}
      return %result : {target}
    }}"""
    try:
        return Context(device, [Module.open(build(text, resolve_target(device.public)))])
    except (CompileError, LoadError):  # there is no compiler, or a GPU lacks one of the types
        return None


class _Body:
    """From the bits of one element to those of the other."""

    def __init__(self, given: DType, wanted: DType) -> None:
        self._given, self._wanted, self._lines = given, wanted, list[str]()
        self.source, self.target = f"i{8 * given.itemsize}", f"i{8 * wanted.itemsize}"

    def text(self) -> str:
        result = self._convert("%x")
        return "\n".join([*self._lines, f"linalg.yield {result} : {self.target}"])

    def _op(self, name: str, element: str, *operands: object) -> str:
        names = [
            x if isinstance(x, str) else self._op(f"constant {x:{'.17e' if isinstance(x, float) else ''}}", element)
            for x in operands
        ]
        self._lines.append(f"%v{len(self._lines)} = arith.{name} {', '.join(names)} : {element}")
        return f"%v{len(self._lines) - 1}"

    def _to(self, name: str, x: str, old: str, new: str) -> str:
        return x if old == new else self._op(name, f"{old} to {new}", x)

    def _resized(self, x: str, old: str, new: str, signed: bool = False) -> str:
        return self._to("trunci" if int(new[1:]) < int(old[1:]) else "extsi" if signed else "extui", x, old, new)

    def _convert(self, x: str) -> str:
        given, wanted, source, target = kind(self._given), kind(self._wanted), self.source, self.target
        if wanted == "b":
            size = self._op("shli", source, x, 1) if given == "f" else x
            return self._to("extui", self._op("cmpi ne,", source, size, 0), "i1", target)
        if given != "f" and wanted != "f":
            return self._resized(x, source, target, given == "i")
        if given != "f":
            wide, float_ = "i64" if source == "i64" else "i32", "f64" if target == "i64" else "f32"
            x = self._to(
                "sitofp" if given == "i" else "uitofp", self._resized(x, source, wide, given == "i"), wide, float_
            )
            x = self._to("bitcast", x, float_, f"i{float_[1:]}")
            return x if float_ == "f64" else self._from_single(x)
        if wanted == "f":
            return self._from_single(self._single(x))
        float_, wide = "f64" if source == "i64" else "f32", "i64" if target == "i64" else "i32"
        x = self._to("bitcast", x if float_ == "f64" else self._single(x), f"i{float_[1:]}", float_)
        whole = self._to("fptosi", x, float_, wide)
        if wanted == "u" and target == wide:
            whole = self._op(
                "select", wide, self._op("cmpf olt,", float_, x, 0.0), whole, self._to("fptoui", x, float_, wide)
            )
        return self._resized(whole, wide, target)

    def _single(self, x: str) -> str:
        """The bits of a float as those of a float32."""
        op, to, name = self._op, self._to, TO_MLIR[self._given]
        if name == "f32":
            return x
        if name == "f64":
            size = to("bitcast", op("andi", "i64", x, 2**63 - 1), "i64", "f64")
            steps = to("trunci", to("bitcast", op("addf", "f64", size, 2.0**-97), "f64", "i64"), "i64", "i32")
            usual = to("bitcast", to("truncf", size, "f64", "f32"), "f32", "i32")
            sign = op("andi", "i32", to("trunci", op("shrui", "i64", x, 32), "i64", "i32"), -(2**31))
            return op("ori", "i32", op("select", "i32", op("cmpf olt,", "f64", size, 2.0**-126), steps, usual), sign)
        top = op("shli", "i32", to("extui", x, "i16", "i32"), 16)
        if name == "bf16":
            return top
        size = op("shrui", "i32", op("andi", "i32", top, 0x7FFF0000), 3)
        bias = op("select", "i32", op("cmpi ult,", "i32", size, 31 << 23), 112 << 23, 224 << 23)
        small = to("bitcast", op("mulf", "f32", to("sitofp", size, "i32", "f32"), 2.0**-37), "f32", "i32")
        size = op("select", "i32", op("cmpi ult,", "i32", size, 1 << 23), small, op("addi", "i32", size, bias))
        return op("ori", "i32", size, op("andi", "i32", top, -(2**31)))

    def _from_single(self, x: str) -> str:
        """The bits of a float32 as those of the wanted float, rounded to the nearest even."""
        op, to, name = self._op, self._to, TO_MLIR[self._wanted]
        if name == "f32":
            return x
        size, sign = op("andi", "i32", x, 2**31 - 1), op("andi", "i32", x, -(2**31))
        if name == "f64":
            small, usual = (
                op("mulf", "f64", to("sitofp", size, "i32", "f64"), 2.0**-149),
                to("extf", to("bitcast", size, "i32", "f32"), "f32", "f64"),
            )
            wide = to("bitcast", op("select", "f64", op("cmpi ult,", "i32", size, 1 << 23), small, usual), "f64", "i64")
            return op("ori", "i64", wide, op("shli", "i64", to("extui", sign, "i32", "i64"), 32))
        cut, bias, infinity = (16, 0, 0x7F80) if name == "bf16" else (13, 112 << 23, 0x7C00)
        half = op("addi", "i32", op("andi", "i32", op("shrui", "i32", size, cut), 1), (1 << cut - 1) - 1 - bias)
        short = op("minui", "i32", op("shrui", "i32", op("addi", "i32", size, half), cut), infinity)
        if bias:  # adding a half leaves the steps of the smallest float16 in the low bits
            steps = op(
                "subi",
                "i32",
                to("bitcast", op("addf", "f32", to("bitcast", size, "i32", "f32"), 0.5), "f32", "i32"),
                126 << 23,
            )
            short = op("select", "i32", op("cmpi ult,", "i32", size, 113 << 23), steps, short)
        short = op("select", "i32", op("cmpi ugt,", "i32", size, 255 << 23), infinity | 1 << 22 - cut, short)
        return to("trunci", op("ori", "i32", short, op("shrui", "i32", sign, 16)), "i32", "i16")

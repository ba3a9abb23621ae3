"""Kernels as the functions of one executable, which a host program dispatches by itself."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shortrt.kernels.language.kernel import THREADS, Kernel
from shortrt.kernels.language.values import Value, listed

_NAME = "\0"  # stands for a function's name until that is known


class Function(NamedTuple):
    """A kernel's code. Its name ends in a digest of that, so two of one name are the same."""

    name: str
    export: str  # lacks only its ordinal
    definition: str
    words: tuple[
        tuple[int, int], ...
    ]  # for each constant of a dispatch: which of the `indices`, and from which bit


def as_function(k: Kernel) -> Function:
    def subspan(at: int, _: object) -> str:
        return f"hal.interface.binding.subspan layout({layout}) binding({at}) alignment(64) offset(%zero) :"

    code = "\n".join(k.lines)
    used = [(at, x) for at, x in enumerate(k.indices()) if re.search(rf"{x.name}\b", code)]
    words = [
        (at, shift) for at, x in used for shift in range(0, k.machine.index_bits if x.element == "index" else 64, 32)
    ]
    bindings = listed(["#hal.pipeline.binding<storage_buffer>"] * len(k.buffers()))
    layout = f"<constants = {len(words)}, bindings = [{bindings}]>"
    numbers = [_read(x, [n for n, word in enumerate(words) if word[0] == at], layout) for at, x in used]
    body = "\n".join([*numbers, k.body(subspan, "hal.interface.workgroup.id")])
    definition = f"func.func @{_NAME}() attributes {{{k.translation}}} {{\n{body}\n}}"
    name = f"{k.name}_{xxh3_64_hexdigest(definition.encode())}"
    size = f" attributes {{workgroup_size = [{THREADS if k.machine.gpu else 1} : index, 1 : index, 1 : index]}}"
    return Function(name, f"layout(#hal.pipeline.layout{layout}){size}", definition.replace(_NAME, name), tuple(words))


def _read(x: Value, ordinals: Sequence[int], layout: str) -> str:
    """A number from one or two constants of 32 bits."""
    lines = [f"{x}_{n} = hal.interface.constant.load layout({layout}) ordinal({n}) : i32" for n in ordinals]
    if len(ordinals) == 1:
        return f"{lines[0]}\n{x} = arith.index_cast {x}_{ordinals[0]} : i32 to index"
    lines.append(f"""{x}_low = arith.extui {x}_{ordinals[0]} : i32 to i64
        {x}_high = arith.extui {x}_{ordinals[1]} : i32 to i64
        {x}_shift = arith.constant 32 : i64
        {x}_shifted = arith.shli {x}_high, {x}_shift : i64
        {x}{"_whole" * (x.element == "index")} = arith.ori {x}_low, {x}_shifted : i64""")
    if x.element == "index":
        lines.append(f"{x} = arith.index_cast {x}_whole : i64 to index")
    return "\n".join(lines)


def as_executable(functions: Sequence[Function]) -> str:
    exports = (f"hal.executable.export public @{f.name} ordinal({at}) {f.export}" for at, f in enumerate(functions))
    definitions = (function.definition for function in functions)
    return "\n".join(["hal.executable.source public @kernels {", *exports, "builtin.module {", *definitions, "}", "}"])

"""Kernels as the functions of one executable, which a host program dispatches by itself."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.values import Value, listed

_NAME = "\0"  # stands for a function's name until that is known
_MOST_ON_CPU, _MOST_ON_GPU = 64, 24  # constants of a dispatch. Vulkan promises 32, of which IREE takes some.
_CPU_TABLE, _GPU_TABLE = "memref<?xi32>", "memref<?xi32, #hal.descriptor_type<storage_buffer>>"
# The host program chooses the grid. Without this, IREE would take it for one workgroup, and each one's place for 0.
_ANY_GRID = """ count(%device: !hal.device, %x: index, %y: index, %z: index) -> (index, index, index) {
    hal.return %x, %y, %z : index, index, index }"""


class Function(NamedTuple):
    """A kernel's code. Its name ends in a digest of that, so two of one name are the same."""

    name: str
    export: str  # lacks only its ordinal
    definition: str
    words: tuple[tuple[int, int], ...]  # for each 32 bits that it is passed: which of the `indices`, and from which bit
    reads_table: bool  # They are too many to be constants of the dispatch, and lie in one more buffer.


def as_function(k: Kernel) -> Function:
    def subspan(at: int, _: object = None) -> str:
        return f"hal.interface.binding.subspan layout({layout}) binding({at}) alignment({alignment}) offset(%zero) :"

    code, alignment = "\n".join(k.lines), 4 if k.machine.gpu else 1
    used = {at: x for at, x in enumerate(k.indices()) if re.search(rf"{x.name}\b", code)}
    bits = {at: k.machine.index_bits if x.element == "index" else 64 for at, x in used.items()}
    words = [(at, shift) for at in used for shift in range(0, bits[at], 32)]
    reads_table = len(words) > (_MOST_ON_GPU if k.machine.gpu else _MOST_ON_CPU)
    bindings = listed(["#hal.pipeline.binding<storage_buffer>"] * (len(k.buffers()) + reads_table))
    layout = f"<constants = {0 if reads_table else len(words)}, bindings = [{bindings}]>"

    lines, table_type = [], _GPU_TABLE if k.machine.gpu else _CPU_TABLE
    if reads_table:
        table = subspan(len(k.buffers())).replace("%zero", "%start")
        lines.append(f"%start = arith.constant 0 : index\n%words = arith.constant {len(words)} : index")
        lines.append(f"%table = {table} {table_type}{{%words}}")
    for n, (at, shift) in enumerate(words):
        if reads_table:
            lines.append(
                f"%at{n} = arith.constant {n} : index\n{used[at]}_{shift} = memref.load %table[%at{n}] : {table_type}"
            )
        else:
            lines.append(f"{used[at]}_{shift} = hal.interface.constant.load layout({layout}) ordinal({n}) : i32")
    lines += [_from_words(x, bits[at]) for at, x in used.items()]
    lines.append(k.body(subspan, "hal.interface.workgroup.id"))
    definition = "\n".join([f"func.func @{_NAME}() attributes {{{k.translation}}} {{", *lines, "}"])
    name = f"{k.name}_{xxh3_64_hexdigest(definition.encode())}"
    export = f"layout(#hal.pipeline.layout{layout})" + _ANY_GRID * k.machine.gpu
    return Function(name, export, definition.replace(_NAME, name), tuple(words), reads_table)


def _from_words(x: Value, bits: int) -> str:
    if bits == 32:
        return f"{x} = arith.index_cast {x}_0 : i32 to index"
    whole = f"{x}_whole" if x.element == "index" else x
    text = f"""{x}_low = arith.extui {x}_0 : i32 to i64
        {x}_high = arith.extui {x}_32 : i32 to i64
        {x}_shift = arith.constant 32 : i64
        {x}_top = arith.shli {x}_high, {x}_shift : i64
        {whole} = arith.ori {x}_low, {x}_top : i64"""
    return f"{text}\n{x} = arith.index_cast {whole} : i64 to index" if x.element == "index" else text


def as_executable(name: str, functions: Sequence[Function]) -> str:
    exports = (f"hal.executable.export public @{f.name} ordinal({at}) {f.export}" for at, f in enumerate(functions))
    definitions = (function.definition for function in functions)
    return "\n".join([f"hal.executable.source public @{name} {{", *exports, "builtin.module {", *definitions, "}", "}"])

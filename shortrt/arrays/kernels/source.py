"""The MLIR of the copy kernels: one fixed module for each backend, filled in from the templates in this folder."""

from functools import cache
from pathlib import Path
from string import Template

# The bytes that a kernel moves at a time, and on a GPU the type that holds them. None needs 64-bit integers.
WIDTHS = {1: "i8", 2: "i16", 4: "i32", 8: "vector<2xi32>", 16: "vector<4xi32>"}
# The most threads in a workgroup that Vulkan guarantees.
THREADS = 128
# On a CPU, long runs move a cache line at a time, and transposes go through square blocks of registers.
LINE = 64
TRANSPOSE_BLOCKS = {1: 16, 2: 16, 4: 16, 8: 8}
# Kernels by (width, step), for elements so close together that shuffling a few lines of the source fills one line.
PICKS = {(width, step): f"pick{width}_{step}".replace("-", "back") for width in (1, 2, 4) for step in (-1, 2, 3, 4)}
CPU_FIELDS = (
    *("end", "tiles", "rows", "columns", "tile_rows", "tile_columns"),
    *("source_row", "source_column", "target_row", "target_column"),
)


@cache
def module_text(backend: str) -> str:
    if backend == "cpu":
        bodies = {"lines": _cpu_body(1, LINE, _move(LINE))}
        bodies |= {f"copy{width}": _cpu_body(1, 1, _move(width)) for width in WIDTHS}
        bodies |= {f"transpose{w}": _cpu_body(n, n, _transpose(w, n)) for w, n in TRANSPOSE_BLOCKS.items()}
        bodies |= {name: _cpu_body(1, LINE // w, _pick(w, step)) for (w, step), name in PICKS.items()}
        integer, translation = "i64", "pipeline = #iree_cpu.pipeline<Default>"
    else:
        gpu = _template("gpu")
        bodies = {f"copy{w}": gpu.substitute(element=t, threads=THREADS, limit=1 << 30) for w, t in WIDTHS.items()}
        pipeline = "spirv_pipeline" if backend == "vulkan" else "pipeline"
        integer = "i32"
        translation = f"pipeline = #iree_gpu.{pipeline}<BaseLowering> workgroup_size = [{THREADS}, 1, 1]"
    entry = _template("entry")
    return "\n".join(
        entry.substitute(name=name, body=body, int=integer, translation=translation) for name, body in bodies.items()
    )


def _template(name: str) -> Template:
    return Template(Path(__file__).with_name(f"{name}.mlir").read_text(encoding="utf-8"))


def _cpu_body(block_rows: int, block_columns: int, move: list[str]) -> str:
    fields = [f"%axes = arith.constant {len(CPU_FIELDS)} : index"]
    for position, name in enumerate(CPU_FIELDS):
        fields += [
            f"%{name}_position = arith.constant {position} : index",
            f"%{name}_word = memref.load %table[%{name}_position] : memref<?xi64>",
            f"%{name} = arith.index_cast %{name}_word : i64 to index",
        ]
    return _template("cpu").substitute(
        fields="\n".join(fields),
        move="\n".join(move),
        limit=1 << 52,
        block_rows=block_rows,
        block_columns=block_columns,
        # A block of one never crosses an edge, and min(r, r) folds away.
        row_bound="last_row" if block_rows > 1 else "r",
        column_bound="last_column" if block_columns > 1 else "c",
    )


def _move(width: int) -> list[str]:
    return [
        f"%value = vector.load %source[%read0] : memref<?xi8>, vector<{width}xi8>",
        f"vector.store %value, %target[%write0] : memref<?xi8>, vector<{width}xi8>",
    ]


def _pick(width: int, step: int) -> list[str]:
    """Fill a line with every `step`th element. Each whole line that is loaded gives the lanes that lie in it."""
    n = LINE // width
    raw, typed = f"vector<{LINE}xi8>", f"vector<{n}xi{8 * width}>"
    wanted = [lane * step for lane in range(n)]
    # The last load is moved back to end at the highest element, since the allocation may end there too.
    starts = [min(min(wanted) + i * n, max(wanted) + 1 - n) for i in range(abs(step))]
    lines = [f"%v0 = arith.constant dense<0> : {typed}"]
    for i, start in enumerate(starts):
        lanes = [n + at - start if start <= at < start + n else lane for lane, at in enumerate(wanted)]
        lines += [
            f"%skip{i} = arith.constant {start * width} : index",
            f"%at{i} = arith.addi %read0, %skip{i} : index",
            f"%in{i} = vector.load %source[%at{i}] : memref<?xi8>, {raw}",
            f"%line{i} = vector.bitcast %in{i} : {raw} to {typed}",
            f"%v{i + 1} = vector.shuffle %v{i}, %line{i} {lanes} : {typed}, {typed}",
        ]
    return [
        *lines,
        f"%out = vector.bitcast %v{len(starts)} : {typed} to {raw}",
        f"vector.store %out, %target[%write0] : memref<?xi8>, {raw}",
    ]


def _transpose(width: int, n: int) -> list[str]:
    """Load n columns, and store n rows. Zipping the first half with the second, log2(n) times, transposes them."""
    raw, typed = f"vector<{n * width}xi8>", f"vector<{n}xi{8 * width}>"
    stages = n.bit_length() - 1
    lines = []
    for i in range(n):
        lines += [
            f"%in{i} = vector.load %source[%read{i}] : memref<?xi8>, {raw}",
            f"%v0_{i} = vector.bitcast %in{i} : {raw} to {typed}",
            f"%read{i + 1} = arith.addi %read{i}, %source_column : index",
        ]
    for stage in range(stages):
        for i in range(n):
            lanes = [i % 2 * (n // 2) + lane // 2 + lane % 2 * n for lane in range(n)]
            pair = f"%v{stage}_{i // 2}, %v{stage}_{i // 2 + n // 2}"
            lines.append(f"%v{stage + 1}_{i} = vector.shuffle {pair} {lanes} : {typed}, {typed}")
    for i in range(n):
        lines += [
            f"%out{i} = vector.bitcast %v{stages}_{i} : {typed} to {raw}",
            f"vector.store %out{i}, %target[%write{i}] : memref<?xi8>, {raw}",
            f"%write{i + 1} = arith.addi %write{i}, %target_row : index",
        ]
    return lines

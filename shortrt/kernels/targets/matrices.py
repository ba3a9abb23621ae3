"""The instructions with which a GPU's subgroup multiplies small matrices of 16-bit floats, adding to float32 sums.

Each lane holds a few words of either factor, of two neighbouring terms each, and a few of the sums. The places are
those of NVIDIA's PTX manual and of AMD's matrix instruction calculator.
"""

from typing import NamedTuple


class Places(NamedTuple):
    """One coordinate of what each register holds: `lane // divisor % modulus * step`, plus the register's offset."""

    divisor: int
    modulus: int
    step: int
    offsets: tuple[int, ...]


class Factor(NamedTuple):
    sides: Places  # the row of the first factor, or the column of the second
    words: Places  # along the depth


class Call(NamedTuple):
    """An instruction as LLVM has it."""

    name: str
    element: str  # as which it takes the factors' words: f16, i16 or i32
    in_vectors: bool  # A factor or the sums are one operand. Otherwise each register is one.
    modifiers: int = 0  # further operands, which are 0


class Matrix(NamedTuple):
    subgroup: int
    rows: int
    columns: int
    depth: int
    first: Factor
    second: Factor
    sum_rows: Places  # A lane has the sum for each of these with each of the columns, in row-major order.
    sum_columns: Places
    float16: Call
    bfloat16: Call | None = None


def _nvidia(depth: int, float16: Call, bfloat16: Call | None) -> Matrix:
    words = range(0, depth // 2, 4)
    first = Factor(Places(4, 8, 1, (0, 8) * len(words)), Places(1, 4, 1, tuple(sorted([*words, *words]))))
    second = Factor(Places(4, 8, 1, (0,) * len(words)), Places(1, 4, 1, tuple(words)))
    return Matrix(32, 16, 8, depth, first, second, Places(4, 8, 1, (0, 8)), Places(1, 4, 2, (0, 1)), float16, bfloat16)


def _amd(subgroup: int, words: Places, sum_rows: Places, float16: Call, bfloat16: Call | None) -> Matrix:
    factor = Factor(Places(1, 16, 1, (0,) * len(words.offsets)), words)
    return Matrix(subgroup, 16, 16, 16, factor, factor, sum_rows, Places(1, 16, 1, (0,)), float16, bfloat16)


def _mma(shape: str, types: str, element: str) -> Call:
    return Call(f"llvm.nvvm.mma.{shape}.row.col.{types}", element, in_vectors=False)


def _mfma(types: str, element: str) -> Call:
    return Call(f"llvm.amdgcn.mfma.f32.16x16x16{types}", element, in_vectors=True, modifiers=3)


_WMMA = [Call(f"llvm.amdgcn.wmma.f32.16x16x16.{name}", x, True) for name, x in (("f16", "f16"), ("bf16", "i16"))]

TURING = _nvidia(8, _mma("m16n8k8", "f32.f32", "f16"), None)
AMPERE = _nvidia(16, _mma("m16n8k16", "f32.f32", "f16"), _mma("m16n8k16", "bf16", "i32"))
CDNA2 = _amd(64, Places(16, 4, 2, (0, 1)), Places(16, 4, 4, (0, 1, 2, 3)), _mfma("f16", "f16"), _mfma("bf16.1k", "i16"))
CDNA1 = CDNA2._replace(bfloat16=None)
RDNA3 = _amd(32, Places(1, 1, 0, tuple(range(8))), Places(16, 2, 1, tuple(range(0, 16, 2))), *_WMMA)
RDNA4 = _amd(32, Places(16, 2, 2, (0, 1, 4, 5)), Places(16, 2, 8, tuple(range(8))), *_WMMA)

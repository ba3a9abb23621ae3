"""AMD's matrix instructions, spelled out with shared memory so that any GPU can run a schedule that uses them.

The formulas say where an element lies, as AMD's matrix instruction calculator prints them. shortrt's table says the
reverse, which element a register holds, so neither is made from the other.
"""

import hashlib
from pathlib import Path

import ml_dtypes
import numpy as np

from shortrt.kernels import arithmetic
from shortrt.kernels.language.subgroups import multiply_matrices, recast
from shortrt.kernels.targets import matrices
from shortrt.kernels.targets.matrices import Call

# The lanes of a subgroup, then the lane and the register of a factor's element (i, k), and those of a sum (i, j).
LAYOUTS = {
    "CDNA2": (64, lambda i, k: (16 * (k // 4) + i, k // 2 % 2), lambda i, j: (16 * (i // 4) + j, i % 4)),
    # Both halves of a subgroup must hold the factors. Taking the terms from each in turn shows that they do.
    "RDNA3": (32, lambda i, k: (i + 16 * (k % 2), k // 2), lambda i, j: (16 * i % 32 + j, i // 2)),
    "RDNA4": (
        32,
        lambda i, k: (16 * (k // 4 % 2) + i, 2 * (k // 8) + k // 2 % 2),
        lambda i, j: (16 * (i // 8) + j, i % 8),
    ),
}
_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()  # for the key of a build


class Spelled(Call):
    """Its name is a layout's, and its element the type of the factors."""


def spelled_out(name):
    calls = (Spelled(f"{name} {_VERSION}", each, True) for each in ("float16", "bfloat16"))
    return getattr(matrices, name)._replace(float16=next(calls), bfloat16=next(calls))


@multiply_matrices.register
def _(call: Spelled, first, second, sums):
    k, (size, of_factor, of_sum) = sums[0].code, LAYOUTS[call.name.split()[0]]
    dtype = np.dtype(ml_dtypes.bfloat16 if call.element == "bfloat16" else np.float16)
    if not hasattr(k, "registers"):
        k.registers = k.shared(2 * len(first) * k.threads), k.shared(len(sums) * k.threads)
    (factors, results), lane = k.registers, k.thread % size
    start = k.thread - lane

    def element(side, term, offset):
        owner, register = of_factor(side, term)
        word = (factors + (offset + register) * k.threads + start + owner).get()
        return arithmetic.convert(k, (word >> k.integer(term % 2 * 16)).cast("trunci", "i16"), dtype, np.dtype("f4"))

    for at, word in enumerate(first + second):
        (factors + at * k.threads + k.thread).put(word)
    k.barrier()
    for place in k.range(lane, 256, size):
        i, j = place // 16, place % 16
        for term in k.range(0, 16, carry=(total := [k.lift(0, "f32", 1)])):
            total[0] += element(i, term, 0) * element(j, term, len(first))
        owner, register = of_sum(i, j)
        (results + register * k.threads + start + owner).put(recast(total[0], "i32"))
    k.barrier()
    return [x + recast((results + at * k.threads + k.thread).get(), "f32") for at, x in enumerate(sums)]

"""Loops that carry both 32- and 64-bit numbers, of which IREE's VM would overwrite one with another."""

import random

import numpy as np
import pytest

import shortrt as srt

pytestmark = pytest.mark.needs_compiler


def shuffling_loop(name, draw):
    """MLIR for a loop that swaps its values about and weighs them in the end, and the same in Python."""
    kinds = [draw.choice(["i32", "i64"]) for _ in range(8)]

    def shuffled():
        places = {kind: [at for at, each in enumerate(kinds) if each == kind] for kind in kinds}
        return [places[kind].pop(draw.randrange(len(places[kind]))) for kind in kinds]

    first, then, types = shuffled(), shuffled(), ", ".join(kinds)
    arguments = ", ".join(f"%a{at}: {kind}" for at, kind in enumerate(kinds))
    text = f"""func.func @{name}({arguments}, %n: i32) -> ({types}) {{
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      {" ".join(f"%s{at} = arith.addi %a{at}, %a{at} : {kind}" for at, kind in enumerate(kinds))}
      cf.br ^head(%zero, {", ".join(f"%s{at}" for at in first)} : i32, {types})
    ^head(%i: i32, {", ".join(f"%v{at}: {kind}" for at, kind in enumerate(kinds))}):
      %more = arith.cmpi slt, %i, %n : i32
      cf.cond_br %more, ^body, ^end
    ^body:
      %next = arith.addi %i, %one : i32
      {" ".join(f"%w{at} = arith.addi %v{at}, %v{at} : {kind}" for at, kind in enumerate(kinds))}
      cf.br ^head(%next, {", ".join(f"%w{at}" for at in then)} : i32, {types})
    ^end:
      return {", ".join(f"%v{at}" for at in range(8))} : {types}
    }}"""

    def in_python(values, rounds):
        for order in [first] + [then] * rounds:
            values = [2 * values[at] for at in order]
        return tuple(values)

    return text, in_python


def test_loops_that_swap_numbers_of_both_widths():
    draw = random.Random(0)
    loops = {f"f{number}": shuffling_loop(f"f{number}", draw) for number in range(30)}
    program, values = srt.loads("\n".join(text for text, _ in loops.values())), [3, 5, 7, 11, 13, 17, 19, 23]
    for name, (_, in_python) in loops.items():
        assert tuple(program[name](*values, 3)) == in_python(values, 3), name


def test_sampling_from_jax():
    jax = pytest.importorskip("jax")
    sample, key = jax.jit(jax.random.categorical), np.uint32([0, 42])
    scores = np.random.default_rng(0).standard_normal((16, 50), np.float32)
    np.testing.assert_array_equal(srt.loads(sample.lower(key, scores).as_text())(key, scores), sample(key, scores))

"""NumPy arrays that a recorded function holds: when a replay reads them, and when it must not."""

import numpy as np
import pytest

import shortrt as srt


@pytest.mark.parametrize("part", [lambda buffer: buffer, lambda buffer: buffer[:]], ids=["itself", "a view"])
def test_each_call_gets_what_a_refilled_array_held_at_the_time(device, programs, part):
    add, buffer, x = srt.load(programs / "add.mlir", device), np.zeros(8, np.float32), np.ones(8, np.float32)

    def steps(x):
        results = []
        for value in (2, 0, 1, 2):
            buffer[:] = value
            results.append(add(x, part(buffer)))
        return results

    command = srt.record(steps, x)
    buffer[:] = 100
    assert [y.numpy()[0] for y in command(x)] == [3, 1, 2, 3]


def test_an_array_that_the_function_clears_after_its_call(device, programs):
    add, x = srt.load(programs / "add.mlir", device), np.ones(8, np.float32)

    def step(x):
        offset = np.full(8, 5, np.float32)
        y = add(x, offset)
        offset[:] = 0
        return y

    assert srt.record(step, x)(x).numpy()[0] == 6


def test_an_array_that_the_function_leaves_alone_is_read_by_each_replay(device, programs):
    add, offset, x = srt.load(programs / "add.mlir", device), np.zeros(8, np.float32), np.ones(8, np.float32)
    command = srt.record(lambda x: add(add(x, offset), offset), x)
    offset[:] = 4
    assert command(x).numpy()[0] == 9

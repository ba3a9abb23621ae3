"""An index out of range or a division by zero raises when a result is read, in the same way on every path."""

import asyncio
from contextlib import nullcontext

import numpy as np
import pytest
from call_models import DIVISION, FEW, MANY, divider, load_model, model_of, operands

import shortrt as srt
from shortrt.execution.command import command as commands

from support import pending, queues_calls

pytestmark = pytest.mark.needs_compiler


def raises():
    return pytest.raises(srt.ArgumentError, match=r"main\(\): with these arguments, .* zero in Div ratio\.\nCorrect")


@pytest.fixture
def divide(device):
    yield divider(device)
    device.synchronize()  # every fault was seen


@pytest.mark.parametrize("count", [FEW, MANY])
@pytest.mark.parametrize("place", ["host", "device", "strided"])
def test_a_fault_raises_whenever_its_result_is_read(divide, device, count, place):
    a, good, bad = operands(count)
    if place != "host":
        good, bad = (srt.asarray(x, device=device) for x in (good, bad))
    if place == "strided":
        bad = srt.asarray(np.repeat(bad.numpy(), 2), device=device)[::2]

    async def awaited(x):
        await x

    for _ in range(3):  # later calls may take a shorter path
        y, fine = divide(a, bad), divide(a, good)
        for read in (
            y.numpy,
            y.wait,
            y[3:].numpy,
            y[::2].numpy,
            y.map().__enter__,
            lambda y=y: asyncio.run(awaited(y)),
        ):
            with raises():
                read()
        with raises():
            divide(a, bad).numpy()
        np.testing.assert_array_equal(fine.numpy(), a)


@pytest.mark.parametrize("is_queued", [False, True])
def test_what_is_computed_from_a_fault_inherits_it_and_nothing_else_does(divide, device, kit, is_queued):
    a, good, bad = (srt.asarray(x, device=device) for x in operands(FEW))
    target, floats = srt.zeros(2 * FEW, np.int32, device=device), srt.zeros(FEW, np.float32, device=device)
    with pending(bad) if is_queued and queues_calls(device) else nullcontext():
        y = divide(a, bad)
        target[::2] = y
        kit.accumulate(floats, y.bitcast(np.float32))
        heirs = [divide(divide(y, good), good), y.copy(), y[::-1].copy(), target, floats, kit.add(floats, floats)]
        bad.fill(1)  # it has to wait for the call, but needs nothing from it
        unrelated = divide(a, bad)
    target[1] = 5
    for heir in heirs:
        with raises():
            heir.numpy()
    assert unrelated.tolist() == list(range(FEW))
    target.fill(7)
    assert target.tolist() == [7] * 2 * FEW


def test_a_long_chain_passes_a_fault_on(divide, device):
    a, good, bad = (srt.asarray(x, device=device) for x in operands(FEW))
    y = divide(a, bad)
    for _ in range(300):
        y = divide(y, good)
    assert len(y._allocation.writer.statuses) <= 130
    with raises():
        y.numpy()


@pytest.mark.parametrize("count", [FEW, MANY])
def test_synchronize_reports_a_fault_that_nobody_saw_once(divide, device, count):
    a, _, bad = operands(count)
    for _ in range(2):
        divide(a, bad)
        with raises():
            device.synchronize()
        device.synchronize()


def test_a_fault_that_reaches_shared_memory_raises_at_once(divide, device):
    if not device.uri.startswith("local"):
        pytest.skip("only a CPU shares memory")
    a, _, bad = operands(FEW)
    y = divide(a, srt.asarray(bad, device=device, copy=False))
    with raises():
        srt.asarray(a, device=device, copy=False).copy_from(y)


@pytest.mark.parametrize("count", [FEW, MANY])
@pytest.mark.parametrize("is_assembled", [True, False])
def test_a_command_has_the_faults_of_its_calls(divide, device, count, is_assembled):
    a, good, bad = operands(count)
    command = srt.record(lambda a, first, second: divide(divide(a, first), second).copy(), a, bad, good)
    assert [type(step) for step, _ in command._fused] == [commands.Segment]
    if not is_assembled:
        command._fused = command._stepwise
    device.synchronize()  # the examples are no call
    for divisors in [(bad, good), (good, bad)]:
        y = command(a, *divisors)
        np.testing.assert_array_equal(command(a, good, good).numpy(), a)
        with raises():
            y.numpy()


def test_the_error_names_the_node_and_reaches_every_result(device):
    graph = """(float[5, 3] table, int64[2] at, int32[2] a, int32[2] b) => (float[2, 3] embed, int32[2] ratio) {
        embed = Gather(table, at)
        ratio = Div(a, b)
    }"""
    program, table = load_model(graph, device), np.ones((5, 3), np.float32)
    for at, divisors, node in [([0, 5], [1, 1], "index .* Gather embed"), ([-5, 4], [1, 0], "zero in Div ratio")]:
        for result in program(table, at, [4, 6], divisors):
            with pytest.raises(srt.ArgumentError, match=node):
                result.numpy()
    assert program(table, [-5, 4], [4, 6], [2, 2])[1].tolist() == [2, 3]
    assert list(program.functions) == ["main"]


def test_a_batch_names_the_rows_of_a_fault(device, tmp_path):
    (tmp_path / "m.onnx").write_bytes(model_of(DIVISION))
    a, divisors, _ = operands(FEW)
    divisors[9] = 0
    np.savez(tmp_path / "rows.npz", a=a, b=divisors)
    with pytest.raises(srt.ArgumentError, match=r"Rows 8 to 11 failed .* zero"):
        srt.batch(tmp_path / "m.onnx", tmp_path / "rows.npz", tmp_path / "out", batch_size=4, device=device)


def test_a_command_of_small_calls_on_a_large_table(device):
    """The table keeps the command in its program's own context, of which local-task has a twin to run it inline."""
    table = np.arange(5 << 18, dtype=np.float32).reshape(-1, 8)
    embed = load_model("(int64[2] at) => (float[2, 8] embed) { embed = Gather(table, at) }", device, table=table)
    first, second, beyond = np.array([[3, -1], [0, 7], [0, len(table)]])
    embed(first)
    command = srt.record(lambda a, b: (embed(a), embed(b)), first, second)
    for _ in range(2):
        np.testing.assert_array_equal([y.numpy() for y in command(first, second)], table[[first, second]])
        with pytest.raises(srt.ArgumentError, match="Gather embed"):
            command(first, beyond)[1].numpy()

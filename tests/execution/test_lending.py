"""Arguments that a call reads in place, and results that are read without a copy."""

import asyncio

import numpy as np
import pytest
from call_models import FEW, MANY, divider, load_model, operands

import shortrt as srt
from shortrt.arrays.temporaries import OF_A_TEMPORARY
from shortrt.execution import lending
from shortrt.hal import lent_arrays
from shortrt.hal.runtime import BufferView

from support import floats, pending

pytestmark = pytest.mark.needs_compiler


@pytest.fixture
def divide(device, monkeypatch):
    if not device.uri.startswith("local"):
        pytest.skip("only a CPU works on host memory")
    monkeypatch.setattr(lending, "_SECONDS_PER_BYTE", 1.0)  # every call counts as short
    return divider(device).instance()


@pytest.fixture
def lent(monkeypatch):
    """The sizes of the arrays that calls have read in place."""
    sizes = []
    monkeypatch.setattr(lent_arrays, "BufferView", lambda *view: sizes.append(view[1][0]) or BufferView(*view))
    return sizes


def at_offset(values, offset):
    """A copy that starts this many bytes after a multiple of 64."""
    block = np.empty(values.nbytes + 128, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, block, -block.ctypes.data % 64 + offset)
    copy[...] = values
    return copy


@pytest.mark.parametrize("count", [20_003, MANY + 3])
def test_an_argument_is_read_in_place_and_may_change_once_the_call_returns(divide, lent, count):
    expected, ones, _ = operands(count)
    ones.flags.writeable = False
    for offset in (0, 4, 16, 60):
        a = at_offset(expected, offset)
        y = divide(a, ones)
        np.testing.assert_array_equal(a, expected)
        a[:] = -1
        np.testing.assert_array_equal(y.numpy(), expected)
    assert lent == [count] * 8


def test_a_small_call_reads_a_large_argument_in_place(divide, device, lent):
    embed = load_model("(float[9000, 4] table, int64[2] at) => (float[2, 4] rows) { rows = Gather(table, at) }", device)
    table, at = floats(36_000).reshape(-1, 4), np.array([8999, 1])
    for given in (at_offset(table, 4), at_offset(table, 16), np.asfortranarray(table)):
        rows = embed(given, at)
        given[:] = 0
        np.testing.assert_array_equal(rows.numpy(), table[at])
    assert lent == [9000, 9000]


def test_what_kernels_cannot_read_is_copied(divide, lent):
    a, ones, _ = operands(MANY)
    for odd in (at_offset(a, 1), np.repeat(a, 2)[::2], a.astype(">i4")):
        np.testing.assert_array_equal(divide(odd, srt.asarray(ones, device=divide.device)).numpy(), a)
    assert not lent


def test_calls_that_must_not_wait_copy(divide, device, lent, monkeypatch):
    if device.uri == "local-sync":
        pytest.skip("every call on this driver waits")
    a, ones, _ = operands(MANY)

    async def in_a_task():
        return divide(a, ones)

    results = [asyncio.run(in_a_task()).wait()]
    with pending(divisors := srt.asarray(ones, device=device)):
        results.append(divide(changed := a.copy(), divisors))
        changed[:] = 0
    results[-1].wait()
    assert not lent
    monkeypatch.setattr(lending, "_SECONDS_PER_BYTE", 0.0)  # every call counts as long
    results += [divide(a, ones).wait(), divide(a, ones).wait()]
    assert len(lent) == 2  # by the first, which showed that
    for y in results:
        np.testing.assert_array_equal(y.numpy(), a)


def test_an_interrupted_call_keeps_its_arguments_until_it_ends(divide, run_on):
    run_on("""
        import random, signal, time
        from call_models import divider, operands
        from shortrt.execution import lending
        lending._SECONDS_PER_BYTE = 1.0
        divide, count = divider(device), 10 << 20  # so large that freeing an array unmaps it
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        ones = np.ones(count, np.int32)
        for _ in range(12):
            held = [ones.copy()]
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 4e-4))
                divide(held.pop(), ones)
                time.sleep(20)
            except KeyboardInterrupt:
                pass
        device.synchronize()
        assert divide(ones, ones).numpy().all()
    """)


@pytest.mark.parametrize("count", [FEW, MANY])
def test_a_model_takes_a_view_at_any_offset_as_it_is(divide, device, kit, count):
    a, ones, _ = (srt.asarray(x, device=device) for x in operands(count))
    view, staged = a[3:], device.memory().staged_bytes
    for given in (view, view, srt.read_barrier(view)):
        np.testing.assert_array_equal(divide(given, ones[:-3]).numpy(), np.arange(3, count))
    assert device.memory().staged_bytes == staged
    as_floats = view.bitcast(np.float32)
    kit.add(as_floats, as_floats).wait()  # which needs more alignment
    assert device.memory().staged_bytes > staged


@pytest.mark.parametrize("count", [1000, 3 << 20])
def test_what_is_read_is_independent_of_every_array_that_remains(kit, count):
    x = floats(count)
    y, views = kit.add(x, x), [kit.add(x, x)]
    views.insert(0, views[0][...])
    read = [y.numpy(), views.pop().numpy(), y[...].numpy(), kit.add(x, x).numpy(), kit.add(x, x).numpy()]
    for values in read:
        np.testing.assert_array_equal(values, 2 * x)
        values[:] = -1
    for remaining in (y, views[0]):
        np.testing.assert_array_equal(remaining.numpy(), 2 * x)


def test_a_result_that_nothing_else_can_reach_is_not_copied():
    divide, x = divider(srt.device()), np.ones(MANY, np.int32)
    results = [divide(x, x).wait()]
    address = results[0]._allocation.address()
    assert results[0].numpy().ctypes.data != address
    values = results.pop().numpy()
    assert values.ctypes.data == address or OF_A_TEMPORARY < 0


def test_a_small_call_gives_results_whose_shapes_follow_its_values(device):
    for graph in [
        "(float[n] x) => (int64[1, m] at) { at = NonZero(x) }",
        "(float[6] x) => (int64[1, m] at, float[6] negated) { at = NonZero(x)\n negated = Neg(x) }",
    ]:
        program = load_model(graph, device)
        for count in (2, 2, 5, 0, 2):
            x = (np.arange(6) < count).astype(np.float32)
            results = program(x=x)
            at, *others = results if isinstance(results, tuple) else [results]
            assert at.tolist() == [list(range(count))]
            assert all(other.tolist() == (-x).tolist() for other in others)

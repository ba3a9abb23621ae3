from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shortrt as srt
from shortrt import compiler
from shortrt.execution.command.segments import Segment

from support import floats, pending


def random_function(kit, counter, shared, seed):
    """A function of (array, host array, scalar) that does the same random things on every call."""
    keys = [np.s_[:8], np.s_[16:24], np.s_[32:40]] * (3 if seed % 2 else 1) + [np.s_[1:9], np.s_[::-6]] * (seed % 2)

    def function(x, host, scale):
        rng = np.random.default_rng(seed)
        wide, narrow = [x, shared, srt.zeros(48, np.float32, device=kit.device)], []

        def pick():
            if narrow and rng.random() < 0.5:
                return narrow[rng.integers(len(narrow))]
            return wide[rng.integers(3)][keys[rng.integers(len(keys))]]

        counts = []
        for action in rng.integers(10, size=24):
            a, b = pick(), pick()
            if action < 5:
                calls = [kit.add8, kit.add, lambda a, _: kit.scale(a, scale), lambda a, _: kit.add(a, host)]
                narrow += kit.sum_and_difference(a, b) if action == 4 else [calls[action](a, b)]
            elif action == 5:
                narrow.append(kit.accumulate(a, kit.slow(b, 1.0, 2000)))
            elif action == 6:
                a[...] = b
            elif action == 7:
                a.fill(scale if seed % 2 else 3)
            elif action == 8:
                a[...] = host
            else:
                counts.append(counter.step(2))
        return narrow[-3:], {"counts": counts, "new": wide[2]}

    return function


def values(result):
    narrow, rest = result
    return [array.numpy().tolist() for array in (*narrow, *rest["counts"], rest["new"])]


def check_replay(kit, programs, seed):
    counter = srt.load(programs / "counter.mlir", kit.device)
    direct_state, state = ([srt.asarray(floats(48, at), device=kit.device) for at in (0, 50)] for _ in range(2))
    direct = random_function(kit, counter.instance(), direct_state[1], seed)
    command = srt.record(random_function(kit, counter, state[1], seed), state[0], floats(8), 1.0)
    for scale in (2.0, -1.0):
        expected = direct(direct_state[0], floats(8, scale), scale)
        assert values(command(state[0], floats(8, scale), scale)) == values(expected)
        assert_array_equal([x.numpy() for x in state], [x.numpy() for x in direct_state])
    return command


@pytest.mark.parametrize("seed", range(2))
def test_a_replay_equals_running_the_function(any_kit, programs, seed):
    check_replay(any_kit, programs, seed)


@pytest.mark.parametrize("seed", range(2, 8))
def test_and_without_the_compiler(kit, programs, monkeypatch, seed):
    def missing(text):
        raise compiler.CompilerMissing

    monkeypatch.setattr(compiler, "build_vm", missing)
    assert not any(isinstance(step, Segment) for step, _ in check_replay(kit, programs, seed)._fused)


@pytest.fixture(scope="module")
def parts(device, programs):
    return [srt.load(programs / f"{name}.mlir", device) for name in ("add", "cache_update", "counter")]


def decode(parts, cache, x, bias, position):
    add, update, counter = parts
    y = add(add(x, bias), [1] * 8)
    row = srt.empty(4, np.float32, device=add.device)
    row[...] = y[4:]
    update(cache[1], row, position)
    cache[0, 0].fill(-1)
    return y, counter.step(position)


def test_three_programs_replay_in_one_entry_with_any_position(device, parts):
    parts[2].reset()
    cache, x = srt.zeros((2, 4, 4), np.float32, device=device), srt.asarray(floats(8), device=device)
    command = srt.record(partial(decode, parts, cache), x, floats(8), 0)
    assert not cache.numpy().any()
    assert [type(step) for step, _ in command._fused] == [Segment]
    results = [command(x, floats(8, 10 * position), position=position) for position in (3, 1)]
    assert [(y.numpy()[0], count.item()) for y, count in results] == [(31, 3), (11, 4)]
    assert cache.numpy()[:, :, 0].tolist() == [[-1, 0, 0, 0], [0, 19, 0, 39]]
    with pytest.raises(srt.Error, match=r"a command that calls add\(\), update\(\), step\(\)"):
        command(x, floats(8), 4)
    assert command(floats(8), x, 0)[0].numpy()[1] == 3


def test_what_a_command_shows(device, parts):
    cache, x = srt.zeros((2, 4, 4), np.float32, device=device), srt.asarray(floats(8), device=device)

    def step(cache, x, bias, position):
        return decode(parts, cache, x, bias, position)

    command = srt.record(step, cache, x, floats(8), 0)
    assert str(command).splitlines() == [
        f"step(cache, x, bias, position) on {device}",
        "  argument cache: float32[2, 4, 4], inout, device",
        "  argument x: float32[8], in, device",
        "  argument bias: float32[8], in, host, offset 0",
        "  argument position: int64[], in, host, offset 128",
        "  add.0 = call add(x, bias)",
        "  add.1 = call add(add.0, data.3)",
        "  copy.2 = copy new.0 <- add.1[float32 (4):(1)+4]",
        "  update.3 = call update(cache[float32 (4,4):(4,1)+16], new.0, position)",
        "  fill.4 = fill cache[float32 (4):(1)] <- -1",
        "  step.5 = call step(position)",
    ]
    assert [(o.kind, o.function) for o in command.operations[1:3]] == [("call", "add"), ("copy", None)]
    assert command.find("add.1") is command.operations[1]
    with pytest.raises(KeyError, match="no operation tagged"):
        command.find("add.9")
    again = srt.record(lambda *args: step(*args), cache.copy(), x.copy(), floats(8, 5), 2)
    assert (again, hash(again)) == (command, hash(command))


def test_commands_that_differ(kit):
    x, y = (srt.zeros(8, np.float32, device=kit.device) for _ in range(2))
    functions = [
        lambda a: kit.add8(a, a),
        lambda a: kit.add(a, a),
        lambda a: kit.add8(a, x),
        lambda a: kit.add8(a, y),
        lambda a: kit.add8(a, a[::-1]),
        lambda a: kit.add8(a, floats(8)),
        lambda a: kit.add8(a, floats(8, 1)),
        lambda a: kit.scale(a, 1),
        lambda a: kit.scale(a, 2),
        lambda a: (kit.add8(a, a),),
    ]
    assert len({srt.record(function, x) for function in functions * 2}) == len(functions)


def test_closed_over_arrays_are_used_by_reference(kit):
    resident, host = srt.zeros(8, np.float32, device=kit.device), floats(8)
    command = srt.record(lambda: kit.add8(kit.add8(resident, host), resident))
    host += 1
    kit.accumulate(resident, kit.slow(floats(8), 1.0, 30_000))
    first = command()
    resident.fill(0)
    assert_array_equal([first.numpy(), command().numpy()], [3 * floats(8) + 1, floats(8) + 1])


def test_a_replay_returns_once_queued(async_device, kit):
    x = srt.asarray(floats(8), device=async_device)
    command = srt.record(lambda x: kit.add8(kit.add8(x, x), x), x)
    with pending(x):
        y = command(x)
        x.fill(0)
    assert_array_equal(y.numpy(), 3 * floats(8))


def test_strided_overlapping_and_host_arguments(kit):
    def function(into, x):
        kit.accumulate(into, x)
        return kit.accumulate(into, x)

    data = floats(32)
    whole = srt.asarray(data, device=kit.device)
    command = srt.record(function, whole[:8], whole[16:24])
    for into, x in [(np.s_[::4], np.s_[1::4]), (np.s_[1:9], np.s_[16:24]), (np.s_[:8], np.s_[4:12])]:
        result = command(whole[into], whole[x])
        for _ in range(2):
            data[into] += data[x]
        assert_array_equal(whole.numpy(), data)
        assert np.shares_memory(result, whole)
    host = floats(8)
    assert_array_equal(srt.record(function, host, host)(host, host).numpy(), 2 * floats(8))
    assert_array_equal(host, floats(8))
    with pytest.raises(srt.ArgumentError, match=r"'into' was recorded as host data.*lost"):
        srt.record(function, host, host)(whole[:8], whole[16:24])
    with pytest.raises(srt.ArgumentError, match="share memory"):
        command(whole[:16:2], whole[:8])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: x.numpy(), "cannot be read"),
        (lambda x, n: 1 if x[0] else 0, "branched on"),
        (lambda x, n: x + 1, "cannot be read"),
        (lambda x, n: 1 if n > 0 else 0, "'n' has another value in every replay"),
        (lambda x, n: x[n], "'n' has another value in every replay"),
        (lambda x, n: n + 1, "'n' has another value in every replay"),
        (lambda x, n: {1: x}.get(n), "'n' has another value in every replay"),
        (lambda x, n: srt.record(lambda: None), "while recording"),
    ],
)
def test_what_cannot_be_recorded(device, function, message):
    x = srt.asarray(floats(8), device=device)
    with pytest.raises(srt.ArgumentError, match=message):
        srt.record(function, x, 1)
    assert x[1].item() == 1


def test_a_function_is_recorded_with_its_own_names(kit):
    x = srt.asarray(floats(8), device=kit.device)
    command = srt.record(kit.accumulate, x, x.copy())
    assert_array_equal(command(x=x, into=x.copy()).numpy(), 2 * floats(8))
    with pytest.raises(srt.ArgumentError, match="'pair' holds DeviceArrays"):
        srt.record(lambda pair: kit.add8(*pair), (x, x))


def test_what_cannot_be_replayed(kit):
    x, leaked = srt.asarray(floats(8), device=kit.device), []

    def function(x, size):
        leaked.append(x)
        return kit.repeat(kit.add8(x, x)[:1], size)

    command = srt.record(function, x, 3)
    assert command(floats(8, 1), 3).numpy().tolist() == [2, 2, 2]
    for args, message in [
        ((x[:4], 3), r"argument 'x' was recorded as float32\[8\], but got float32\[4\]"),
        ((np.zeros(8), 3), r"but got float64\[8\]"),
        ((x, 2.5), "2.5 does not fit"),
        ((x, 4), "recorded"),
        ((x,), "2 arguments"),
    ]:
        with pytest.raises(srt.ArgumentError, match=message):
            command(*args)
    for use in (leaked[0].numpy, lambda: kit.add8(leaked[0], x), lambda: x.copy_from(leaked[0])):
        with pytest.raises(srt.Error, match="stand-in"):
            use()


def test_peak_memory_is_that_of_the_values_alive_at_once(run_on):
    run_on("""
        import re
        peak = lambda: int(re.findall(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[0]) >> 10
        kit, x = load_kit(device), srt.full(1 << 18, 1, np.float32, device=device)

        def chain(x, length):
            y = x
            for _ in range(length):
                y = kit.add(y, x)
            return y

        chain(x, 2).wait()
        before = peak()
        assert srt.record(lambda x: chain(x, 96), x)(x)[0].item() == 97
        assert peak() - before < 32, peak() - before  # all of them: 96 MiB
    """)

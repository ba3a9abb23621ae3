"""Small calls of a model that come again, which replay the commands of an earlier one."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from call_models import FEW, MANY, divider, load_model, operands

import shortrt as srt
from shortrt.execution import racing
from shortrt.execution.direct import Direct
from shortrt.execution.function import caller_of
from shortrt.hal.modules import Context

from support import pending, queues_calls

pytestmark = pytest.mark.needs_compiler
START = racing.Start(0, 0)
WARM = 8  # calls, after which there is a short path

BRANCHES = """(float[n] x, int64 mode) => (float[n] y, int64[1, m] at) <int64 one = {1}> {
    is_one = Equal(mode, one)
    y = If(is_one) <then_branch = a () => (float[n] b) { b = Neg(x) },
                    else_branch = c () => (float[n] d) { d = Abs(x) }>
    at = NonZero(x)
}"""


@pytest.fixture(autouse=True)
def only_on_a_cpu(device):
    if not device.uri.startswith("local"):
        pytest.skip("only a CPU replays")


@pytest.fixture
def entered(monkeypatch):
    """The devices of the calls that took the general path."""
    found, invoke = [], Context.invoke
    monkeypatch.setattr(Context, "invoke", lambda self, *given: found.append(self.device.uri) or invoke(self, *given))
    return found


@pytest.fixture
def divide(device, monkeypatch):
    monkeypatch.setattr(racing, "_TOO_SHORT_FOR_WORKERS", 10.0)
    program = divider(device).instance()
    for _ in range(WARM):
        program(*operands(FEW)[:2])
    return program


def test_a_replay_takes_any_arguments_and_its_results_are_arrays_like_all_others(divide, device, kit, entered):
    a, ones, _ = operands(FEW)
    live = device.memory().live_bytes
    results = [divide(a * n, ones) for n in range(4)]
    assert device.memory().live_bytes == live + 4 * a.nbytes
    results += [divide(results[3], b=ones), divide(a.tolist(), ones), divide(np.repeat(a, 2)[::2], ones)]
    results.append(divide(srt.asarray(np.append(a, a), device=device)[FEW:], ones))
    assert not entered
    for y, n in zip(results, [0, 1, 2, 3, 3, 1, 1, 1], strict=True):
        y.numpy()[:] = -1
        np.testing.assert_array_equal(y, a * n)
    with pytest.raises(srt.ArgumentError, match=r"must be int32\[\?\], but got int64"):
        divide(a.astype(np.int64), ones)
    with pytest.raises(srt.ArgumentError, match="but got float32"):
        divide(results[1].bitcast(np.float32), ones)

    np.testing.assert_array_equal(divide(divide(a, ones)[::-1], ones), a[::-1])
    y = divide(a, ones)
    y[1::2] = 7
    assert y.tolist() == divide(y, ones).tolist() == np.where(a % 2, 7, a).tolist()
    tiny = divide(np.full(FEW, 1.5, np.float32).view(np.int32), ones).bitcast(np.float32)
    assert kit.add(tiny, tiny).tolist() == [3] * FEW
    if queues_calls(device):
        with pending(late := divide(a, ones)):
            late.fill(5)
            y = divide(late, ones)
        assert y.tolist() == [5] * FEW


def test_a_fault_in_a_replay_stays_with_its_call(divide, device):
    a, good, bad = operands(FEW)
    for _ in range(3):
        spoiled = divide(a, bad)
        for _ in range(2 * WARM):
            np.testing.assert_array_equal(divide(a, good), a)
        with pytest.raises(srt.ArgumentError, match="zero in Div ratio"):
            divide(spoiled, good).numpy()
    device.synchronize()


def test_a_replay_follows_branches_and_sizes_that_change(device, entered, monkeypatch):
    monkeypatch.setattr(racing, "_TOO_SHORT_FOR_WORKERS", 10.0)
    program, random = load_model(BRANCHES, device), np.random.default_rng(0)
    for mode, count in [(1, 3), (0, 3), (0, 5), (1, 0), (1, 2)]:
        for call in range(5 * WARM):
            entered.clear()
            x = random.permutation(random.standard_normal(6, np.float32) * (np.arange(6) < count))
            y, at = program(x, mode)
            np.testing.assert_array_equal(y, -x if mode else abs(x), f"call {call}")
            np.testing.assert_array_equal(at, np.nonzero(x))
        assert not entered


@pytest.fixture
def on_workers(async_device, monkeypatch):
    """Calls that come again replay on the workers, however long they take and whenever they are read."""
    monkeypatch.setattr(racing.Race, "runs_inline", lambda _: False)
    monkeypatch.setattr(racing.Race, "may_wait", lambda _: True)


def test_a_replay_on_the_workers(device, on_workers, entered):
    program, x = load_model(BRANCHES, device), np.float32([1, -2, 0, 3])
    for mode in (1, 0):
        for n in range(1, 2 * WARM):
            entered.clear()
            y, at = program(x * n, mode)
            assert (y.tolist(), at.tolist()) == ((-x * n if mode else abs(x * n)).tolist(), [[0, 1, 3]])
        assert not entered
    program(srt.asarray(x, device=device), srt.asarray(np.array(0), device=device))
    assert entered == ["local-task"]  # whoever puts all arguments on the device gets a queued call

    divide, (a, good, bad) = divider(device).instance(), operands(FEW)
    for _ in range(WARM):
        np.testing.assert_array_equal(divide(a, good), a)
    with pending(late := srt.asarray(good, device=device)):
        results = [divide(a, late), divide(2 * a, good)]
    assert [y.tolist() for y in results] == [a.tolist(), (2 * a).tolist()]
    with pytest.raises(srt.ArgumentError, match="zero in Div ratio"):
        divide(a, bad).numpy()


@pytest.mark.parametrize("is_inline", [True, False])
def test_ctrl_c_in_a_replay_spoils_no_later_call(async_device, run_on, is_inline):
    run_on(f"""
        import random, signal
        from call_models import divider, operands
        from shortrt.execution.racing import Race
        Race.runs_inline, Race.may_wait = lambda _: {is_inline}, lambda _: True
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        a, ones, _ = operands(1000)
        for n in range(200):
            if n % 4 == 0:
                divide = divider(device).instance()
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                for _ in range(10_000):
                    divide(a, ones).numpy()
                raise AssertionError("the interrupt was lost")
            except KeyboardInterrupt:
                assert np.array_equal(divide(a * n, ones), a * n)
    """)


def test_only_a_caller_who_waits_for_short_calls_is_made_to():
    def may_wait(awaited_from, ended_by):
        race = racing.Race(is_small=False)
        race.queued(START, SimpleNamespace(done=True, awaited_from=awaited_from, ended_by=ended_by))
        return not race.runs_inline() and race.may_wait()

    assert may_wait(1e-4, 2e-3)
    assert not any([may_wait(1.5e-3, 2e-3), may_wait(np.inf, 2e-3), may_wait(1e-4, 0.02)])


def test_a_closed_program_lets_go_of_its_replays_at_once(device):
    divide = divider(device).instance()
    results = [divide(*operands(FEW)[:2]) for _ in range(WARM)]
    context = weakref.ref(caller_of(divide.main).context)
    device.synchronize()
    gc.disable()
    try:
        divide.close()
        assert context() is None
    finally:
        gc.enable()
    assert results[-1].tolist() == list(range(FEW))
    with pytest.raises(srt.LoadError, match="closed"):
        divide(*operands(FEW)[:2])


def test_threads_share_a_replay(divide):
    a, ones, _ = operands(FEW)

    def is_right(n):
        return all(divide(divide(a * n, ones), ones)[1:].tolist() == (a * n)[1:].tolist() for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(8)))


def test_random_numbers_go_on_wherever_a_call_runs(async_device, entered, monkeypatch):
    program, x = load_model("(float[8] x) => (float[8] y) { y = RandomUniformLike(x) }", async_device), np.zeros(8, "f")
    turns = iter([False, True, True, False] * 10)
    monkeypatch.setattr(Direct, "_choose", lambda *_: (next(turns), None))
    draws = [program(x) for _ in range(12)]
    assert len({tuple(y.tolist()) for y in draws}) == 12
    assert {"local-task", "local-sync"} <= set(entered)


@pytest.mark.slow
def test_state_is_one_wherever_a_call_runs(device, entered):
    torch = pytest.importorskip("torch")

    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x, at):
            self.total += x[at]
            return self.total * 1

    x, at = np.ones(4, np.float32), np.arange(4)
    program = srt.load(Total().eval(), device, example=(torch.ones(4), torch.arange(4)), check=False)
    for turn in range(4):
        assert [program(x, at)[0].item() for _ in range(30)] == list(range(32 * turn + 1, 32 * turn + 31))
        with pytest.raises(srt.ArgumentError, match="with these arguments"):
            program(x, at + 1).numpy()
        late = srt.asarray(x, device=device)
        with pending(late) if queues_calls(device) else nullcontext():
            results = [program(late, at), program(x, at)]
        assert [y[0].item() for y in results] == [32 * turn + 31, 32 * turn + 32]
    assert "local-sync" in entered


@pytest.mark.parametrize(
    ("is_small", "inline", "queued", "expected"),
    [
        (False, 90e-6, 150e-6, True),
        (True, 700e-6, 400e-6, False),
        (False, 700e-6, 400e-6, False),
        (False, 2e-3, 3e-3, False),  # the caller would be held up for too long
        (True, 20e-6, 10e-6, True),  # the workers are never tried
    ],
)
def test_the_quicker_way_wins_even_after_a_bad_start(is_small, inline, queued, expected, monkeypatch):
    monkeypatch.setattr(racing, "time", SimpleNamespace(monotonic=lambda: inline, thread_time=lambda: inline))
    race, ways = racing.Race(is_small), []
    for call in range(300):
        ways.append(race.runs_inline())
        if ways[-1]:
            race.ran(START, is_inline=True)
        else:
            race.queued(START, SimpleNamespace(done=True, awaited_from=0, ended_by=queued * (2.2 if call < 10 else 1)))
    assert ways[30:].count(expected) >= 262


@pytest.mark.parametrize("was_busy", [True, False])
def test_a_model_that_turns_to_a_long_branch_goes_to_the_workers(was_busy, monkeypatch):
    race = racing.Race(is_small=True)
    for seconds in (2e-5, 2e-5, 0.05, 2e-5, 0.05, 2e-5):
        clocks = SimpleNamespace(monotonic=lambda s=seconds: s, thread_time=lambda s=seconds: s * was_busy)
        monkeypatch.setattr(racing, "time", clocks)
        race.ran(START, is_inline=True)
    assert race.runs_inline() == race.is_settled != was_busy


def test_a_long_call_stays_queued(async_device, entered):
    divide, (a, ones, _) = divider(async_device).instance(), operands(8 * MANY)
    a, ones = (srt.asarray(x, device=async_device) for x in (a, ones))
    entered.clear()
    for _ in range(WARM):
        divide(a, ones).wait()
    assert entered == ["local-task"] * WARM

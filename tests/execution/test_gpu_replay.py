"""Calls of a model on a GPU whose shapes come again, which queue a recorded command buffer."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from call_models import DIVISION, load_model, operands

import shortrt as srt
from shortrt.execution import gpu_replay
from shortrt.hal.gpu_tapes import GpuTape

from support import floats

# Its softmax is stored between two kernels, so it uses the arena.
LAYERS = """(float[n, 6] x, uint8[m] bytes) => (float[n, 6] y, uint8[m] twice) {
    scores = Softmax(x)
    y = MatMul(scores, w)
    twice = Add(bytes, bytes)
}"""
WEIGHTS = np.random.default_rng(0).standard_normal((6, 6), np.float32)


def arguments(rows, seed, count=5):
    random = np.random.default_rng(seed)
    return random.standard_normal((rows, 6), np.float32), random.integers(0, 100, count, np.uint8)


def check(results, x, small):
    scores = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(results[0].numpy(), scores @ WEIGHTS, atol=1e-5, strict=True)
    np.testing.assert_array_equal(results[1].numpy(), 2 * small, strict=True)


@pytest.fixture
def model(gpu):
    return load_model(LAYERS, gpu, w=WEIGHTS)


@pytest.fixture
def replays(monkeypatch):
    """A weak reference to the tape of each replay."""
    found, replay = [], GpuTape.replay

    def noted(tape, *arguments):
        found.append(weakref.ref(tape))
        return replay(tape, *arguments)

    monkeypatch.setattr(GpuTape, "replay", noted)
    return found


def live_tapes(replays, device):
    device.synchronize()
    return {tape for reference in replays if (tape := reference())}


def test_queued_replays_keep_their_own_arguments_and_results(gpu, model, replays):
    kinds = [
        lambda x: x,
        np.asfortranarray,
        lambda x: srt.asarray(x, device=gpu),
        lambda x: srt.asarray(np.concatenate([x[:1], x]), device=gpu)[1:],  # which is not aligned
    ]
    results = []
    for seed in range(40):
        given = [kinds[(seed >> shift) % 4](x) for shift, x in zip((0, 2), arguments(3, seed), strict=True)]
        results.append(model(*given))
        for x in given:
            x[...] = 0
    assert len(replays) == 38
    for seed, found in enumerate(results):
        check(found, *arguments(3, seed))


def test_shapes_take_turns_with_each_other_and_with_the_general_path(gpu, model, replays):
    calls = [arguments(rows, seed, rows) for seed in range(8) for rows in (1, 0, 40, 300 + seed, 7)]
    for found, given in zip([model(*given) for given in calls], calls, strict=True):
        check(found, *given)
    assert len(replays) >= 12
    x, small = calls[2]
    check(model(srt.asarray(x.T.copy(), device=gpu).T, bytes=small), x, small)


def test_a_chain_of_replays_that_nothing_waits_for(gpu, model, replays):
    y, small = expected, _ = arguments(4, 0)
    for _ in range(30):
        y = model(y, small)[0]
        expected = np.exp(expected) / np.exp(expected).sum(1, keepdims=True) @ WEIGHTS
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-4)
    assert len(replays) == 28


def test_each_replay_has_its_own_fault(gpu, replays):
    divide, (a, ones, with_zero) = load_model(DIVISION, gpu), operands(16)
    results = [divide(a, with_zero if at % 3 == 0 else ones) for at in range(12)]
    heir = divide(results[9], ones)
    assert len(replays) == 11
    for at, y in [*enumerate(results), (0, heir)]:
        if at % 3:
            assert y.tolist() == a.tolist()
        else:
            with pytest.raises(srt.ArgumentError, match="Div ratio"):
                y.numpy()
    gpu.synchronize()


def test_sizes_that_do_not_fit_raise_every_time(gpu):
    model = load_model("(float[n] x) => (float[m, 4] y) { y = Reshape(x, shape) }", gpu, shape=[-1, 4])
    for _ in range(5):
        with pytest.raises(srt.ArgumentError, match="Reshape y"):
            model(floats(6))
        assert model(floats(8)).tolist() == floats(8).reshape(2, 4).tolist()


def test_a_model_whose_sizes_depend_on_values_is_not_replayed(gpu, replays):
    model = load_model("(float[n] x) => (int64[1, m] at) { at = NonZero(x) }", gpu)
    for count in range(6):
        assert model((floats(6) < count).astype(np.float32)).tolist() == [list(range(count))]
    assert not replays


def test_threads_share_the_tapes(gpu, model, replays):
    def work(thread):
        calls = [arguments(2 + seed % 2, 100 * thread + seed) for seed in range(25)]
        for found, given in zip([model(*given) for given in calls], calls, strict=True):
            check(found, *given)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(replays) > 75


def test_tapes_hold_bounded_memory_and_go_with_their_program(gpu, model, replays, monkeypatch):
    monkeypatch.setattr(gpu_replay, "_MOST_BYTES", 20_000)
    monkeypatch.setattr(gpu_replay, "_MOST_PATIENCE", 2)
    for rows in (1000, *range(90, 110), *range(89, 80, -1)):
        for seed in range(3):
            results = model(*arguments(rows, seed))
        check(results, *arguments(rows, 2))
        assert sum(tape.nbytes for tape in live_tapes(replays, gpu)) <= 20_000
        assert len({tape.arena_bytes for tape in live_tapes(replays, gpu)}) <= 1
    assert len(replays) == 29  # all but the first, which is too large
    assert len(live_tapes(replays, gpu)) > 1
    model.close()
    assert not live_tapes(replays, gpu)


def test_state_changes_once_for_each_call(gpu, replays):
    torch = pytest.importorskip("torch")

    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.sum(0)
            return self.total.clone()

    model = srt.load(Total().eval(), gpu, example=(torch.ones(2, 4),), check=False)
    results = [model(np.full((2, 4), step, np.float32)) for step in range(10)]
    assert [y.tolist() for y in results] == [[step * (step + 1)] * 4 for step in range(10)]
    assert len(replays) == 8

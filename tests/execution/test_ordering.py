import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shortrt as srt
from shortrt.hal import queue

from support import floats, load_kit, pending


def random_program(kit, seed, steps=40):
    """Do the same random things to device arrays and to NumPy's. Gives whether every read agreed."""
    rng = np.random.default_rng(seed)
    models = [floats(64, 100 * at) for at in range(3)]
    arrays = [srt.asarray(model, device=kit.device) for model in models]
    agreed = True

    def pick():
        at, start, step = rng.integers(len(models)), rng.choice([0, 16, 32, 1]), rng.choice([1, 1, 1, 2, -1])
        key = np.s_[...] if len(models[at]) == 16 else np.s_[start : start + 16 * abs(step)]
        order = np.s_[:: step if len(models[at]) > 16 or step < 0 else 1]
        return arrays[at][key][order], models[at][key][order]

    for _ in range(steps):
        (x, a), (y, b), action = pick(), pick(), rng.integers(9)
        if action == 0:
            arrays.append(kit.slow(x, 1.0, 20_000))
            models.append(a.copy())
        elif action == 1:
            arrays += kit.sum_and_difference(x, y)
            models += [a + b, a - b]
        elif action in (2, 3):
            kit.accumulate(x, kit.slow(y, 1.0, 20_000) if action == 2 else y)
            a += b
        elif action == 4:
            a[:] = value = int(rng.integers(100))
            x.fill(value)
        elif action == 5:
            x[...], a[...] = y, b.copy()
        elif action == 6:
            x[...] = a[...] = rng.integers(0, 9, 16).astype(np.float32)
        elif action == 7:
            agreed &= np.array_equal(x.numpy(), a)
        else:
            with x.map("rw") as mapped:
                mapped += 1
            a += 1
        if len(arrays) > 6:
            at = rng.integers(3, len(arrays))
            del arrays[at], models[at]
    return agreed and all(np.array_equal(x.numpy(), a) for x, a in zip(arrays, models, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_gives_the_results_of_running_it_in_order(any_kit, seed):
    assert random_program(any_kit, seed)


def test_that_property_fails_without_barriers(run_python, programs):
    done = run_python(f"""
        import os, runpy, sys
        sys.path.append({str(programs.parent / "tests")!r})
        from shortrt.hal.queue import Queue
        from support import load_kit
        random_program, kit = runpy.run_path({__file__!r})["random_program"], load_kit("local-task")
        assert random_program(kit, 0)
        # Results still wait for their calls, but nothing else is ordered.
        Queue._record = lambda self, event: self._flying.append(event)
        print(all(random_program(kit, seed) for seed in range(50)), flush=True)
        os._exit(0)
    """)
    assert done.stdout == "False\n", done.stderr


def test_calls_and_writes_return_once_queued_and_only_reading_waits(async_device, kit):
    x, unrelated = (srt.asarray(floats(32), device=async_device) for _ in range(2))
    with pending(x):
        y = kit.add(x, x)
        z = kit.add8(x[:8], x[16:24])
        kit.accumulate(x[:16], floats(16))
        x[16:].fill(1)
        w = kit.add(y, x)
        with pytest.raises(TimeoutError, match=r"add\(\) is still running"):
            w.wait(timeout=0.01)
        with pytest.raises(TimeoutError):
            async_device.synchronize(timeout=0)
        if async_device.uri == "local-task":  # a GPU's queue may be strictly in order
            assert_array_equal(kit.add(unrelated, unrelated).numpy(), 2 * floats(32))
    assert_array_equal(z.numpy(), floats(8) + floats(8, 16))
    assert_array_equal(w.wait(timeout=60).numpy(), 2 * floats(32) + np.r_[2 * floats(16), np.ones(16)])


def test_parts_of_results_that_have_no_memory_yet(any_kit):
    x = srt.asarray(floats(64), device=any_kit.device)
    for _ in range(5):
        total, difference = any_kit.sum_and_difference(any_kit.slow(x, 1.0, 30_000), x)
        assert_array_equal(any_kit.add(difference, total).numpy(), 2 * floats(64))
        late = any_kit.add(any_kit.slow(x, 1.0, 30_000), x)
        assert_array_equal(any_kit.add(late[16:32], late[1::4]).numpy(), 2 * (floats(16, 16) + floats(64)[1::4]))


@pytest.mark.slow
def test_the_wrappers_override_what_is_inferred():
    ours, theirs = load_kit("local-task"), load_kit("local-task", "fenced")

    def waits(array):
        try:
            array.wait(timeout=0.02)
        except TimeoutError:
            return True
        return False

    for kit, wrap, expected in [
        (ours, lambda x: x, False),
        (ours, srt.write_barrier, True),
        (theirs, lambda x: x, True),
        (theirs, srt.read_barrier, False),
        (theirs, srt.no_barrier, False),
    ]:
        x, blocked = srt.asarray(floats(8)), srt.asarray(floats(8))
        with pending(blocked):
            y = kit.add(wrap(x), blocked)
            assert waits(x) == expected
        assert_array_equal(y.numpy(), 2 * floats(8))
    with pending(x):
        assert_array_equal(ours.add(srt.no_barrier(x), floats(8)).numpy(), 2 * floats(8))


def test_a_loop_that_never_reads_is_held_back(async_device, kit):
    x, calls = srt.asarray(floats(8), device=async_device), []
    loop = threading.Thread(target=lambda: [calls.append(kit.add(x, x)) for _ in range(2 * queue.MAX_OPERATIONS)])
    with pending(x):
        loop.start()
        loop.join(0.3)
        assert len(calls) <= queue.MAX_OPERATIONS
    loop.join()
    assert_array_equal(calls[-1].numpy(), 2 * floats(8))


def test_threads_lose_no_update(run_on):
    run_on("""
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        counter, kit = srt.load(PROGRAMS / "counter.mlir", device), load_kit(device)
        rounds = 60 if device.uri.startswith("local") else 8
        total, small = srt.zeros(4096, np.float32, device=device), srt.zeros(8, np.float32, device=device)

        def work(at):
            mine, counts = kit.instance() if at % 2 else kit, []
            for _ in range(rounds):
                counts.append(counter.step(1))
                mine.accumulate(total[::-1] if at % 3 else total, np.ones(4096, np.float32))
                mine.accumulate(small, np.ones(8, np.float32))
                for seen in (total.numpy(), small.numpy(), kit.add8(small, small).numpy()):
                    assert (seen == seen[0]).all()
                assert kit.add8(floats(8, at), floats(8)).numpy()[0] == at
            return [count.item() for count in counts]

        with ThreadPoolExecutor(6) as pool:
            assert sorted(sum(pool.map(work, range(6)), [])) == list(range(1, 6 * rounds + 1))
        assert total.numpy()[0] == small.numpy()[0] == 6 * rounds
    """)


def test_instances_do_not_wait_for_each_other():
    kit = load_kit("local-sync")
    other = kit.instance()
    with kit.add._caller.context.lock, ThreadPoolExecutor(1) as pool:  # as a long call would hold it
        assert pool.submit(other.add, [1], [2]).result(timeout=60).item() == 3


def test_awaiting_leaves_the_loop_free_and_survives_cancellation(async_device, kit):
    async def main():
        x = srt.asarray(floats(8), device=async_device)
        with pending(x) as gate:
            y = kit.add(x, x)
            for awaitable in (y, async_device):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(awaitable, 0.02)
            asyncio.get_running_loop().call_later(0.01, gate.open)
            assert await y is y
            await async_device
        return y.numpy()

    assert_array_equal(asyncio.run(main()), 2 * floats(8))


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_interrupts_a_wait(async_device, run_on):
    run_on("""
        import signal, threading
        kit, x = load_kit(device), srt.asarray(floats(8), device=device)
        with pending(x):
            y = kit.add(x, x)
            for wait in (y.numpy, y.wait, device.synchronize):
                try:
                    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                    wait()
                    sys.exit("it returned")
                except KeyboardInterrupt:
                    pass
        assert y.numpy()[1] == 2
    """)


def test_threads_that_allocate_and_free_together_keep_the_count(run_on):
    run_on("""
        from concurrent.futures import ThreadPoolExecutor
        from shortrt.hal.device import backend_of
        sys.setswitchinterval(1e-6)
        backend = backend_of(device)
        before = backend.live_bytes

        def work(_):
            for _ in range(20000):
                for release in [backend.account(8) for _ in range(3)]:
                    release()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert backend.live_bytes == before
    """)

"""The runtime under Ctrl-C, under many tasks of an event loop, and with many arrays in one call."""

import numpy as np

import shortrt as srt
from shortrt.execution import marshal
from shortrt.hal import queue


def test_every_interrupt_arrives_and_leaves_no_lock_behind(run_on, programs):
    run_on(
        f"""
        import random, signal, threading, time
        add, update = (srt.load("{programs}/" + name, device) for name in ("add.mlir", "cache_update.mlir"))
        counter = srt.load("{programs}/counter.mlir", device)
        x, cache = np.ones(8, np.float32), srt.zeros((4, 4), np.float32, device=device)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for attempt in range(450):
            call = [lambda: add(x, x), lambda: update(cache, x[:4], 1), lambda: counter.step(1)][attempt % 3]
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(2e-4, 1e-3))
                end = time.time() + 20
                while time.time() < end:
                    call()
                raise AssertionError(f"interrupt {{attempt}} was lost")
            except KeyboardInterrupt:
                pass
            (reader := threading.Thread(target=cache.numpy, daemon=True)).start()
            reader.join(20)
            assert not reader.is_alive(), attempt
        assert counter.step(0).item() + 5 == counter.step(5).item()
        """
    )


def test_the_calls_of_many_tasks_do_not_wait_for_room(run_python, programs):
    """Each call is stuck behind a fence that only a later task opens. One task alone still has to wait."""
    done = run_python(
        f"""
        import asyncio, threading
        import numpy as np, shortrt as srt
        from shortrt.hal.device import backend_of

        update, backend = srt.load("{programs}/cache_update.mlir"), backend_of("local-task")
        cache, row = srt.zeros((4, 4), np.float32), np.ones(4, np.float32)

        def hold():
            fences = []
            backend.queue.submit("gate", lambda wait, signal: (fences.append, signal), [], [cache])
            return fences[0].signal

        async def request():
            await update(cache, row, 1)

        async def main():
            release, tasks = hold(), [asyncio.create_task(request()) for _ in range(400)]
            await asyncio.sleep(0)
            assert len(backend.queue.pending()) == 401
            release()
            await asyncio.gather(*tasks)
            threading.Timer(0.3, hold()).start()
            print(max(update(cache, row, 1) is not None and len(backend.queue.pending()) for _ in range(400)))

        asyncio.run(main())
        """
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) <= queue.MAX_OPERATIONS + 2 * queue.MAX_FOR_A_TASK


def test_only_arrays_that_may_overlap_are_compared(monkeypatch):
    block, x, compared = srt.zeros((150, 16), np.float32), np.ones(16, np.float32), []
    arrays = [*block, *(srt.zeros(16, np.float32) for _ in range(150))]
    command = srt.record(lambda x: [array.copy_from(x) for array in arrays] and None, x)
    monkeypatch.setattr(marshal, "share_memory", lambda *pair: compared.append(pair))
    command(x)
    assert not compared and block.all() and arrays[-1].all()
    assert marshal.neighbours([block[2], arrays[-1], block[1:3], block[3], block[:, 0]]) == [
        [2, 4],
        [],
        [0, 4],
        [4],
        [0, 2, 3],
    ]

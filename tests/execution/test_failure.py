"""Each runs in a process of its own: a failure that is handled wrongly hangs, or loses the device."""

import pytest


def test_a_failure_reaches_its_dependents_and_nothing_else(async_device, run_on):
    run_on("""
        import asyncio, pytest
        kit = load_kit(device)
        broken, only_read, target = (srt.asarray(floats(8), device=device) for _ in range(3))
        gate = Gate(broken)
        y = kit.add(broken, only_read)
        z = kit.add(y, y)
        kit.accumulate(target, y)
        only_read.fill(5)  # it has to wait for a call that will fail, but needs nothing from it
        later = kit.add(only_read, only_read)
        gate.fail()

        async def awaited():
            await z

        uses = [z.numpy, y.wait, y[1:].copy, target.numpy, lambda: kit.add(z, z), lambda: asyncio.run(awaited())]
        for use in [*uses, lambda: kit.add8(target, target), lambda: target[:2].fill(0)]:
            with pytest.raises(srt.DeviceError, match=r"gate\\(\\) failed on the device: .*the gate broke"):
                use()
        assert "failed" in repr(z)
        if not device.uri.startswith("vulkan"):  # whose work is in single file, and fails only with the device
            assert later.numpy().tolist() == [10] * 8
        device.synchronize()
        target.fill(1)
        assert kit.add(target, target).numpy().tolist() == [2] * 8
    """)


def test_synchronize_reports_a_failure_that_nobody_saw_once(async_device, run_on):
    run_on("""
        import pytest
        Gate(srt.zeros(8, device=device)).fail()
        with pytest.raises(srt.DeviceError, match="the gate broke"):
            device.synchronize()
        device.synchronize()
    """)


@pytest.mark.slow
def test_a_result_too_large_to_allocate(run_on):
    run_on("""
        import contextlib, pytest
        for origin in ("shortrt", "plain", "fenced"):
            kit, x = load_kit(device, origin), srt.asarray(floats(1, 3), device=device)
            for queued in {False, origin != "plain" and queues_calls(device)}:
                with pytest.raises(srt.DeviceError, match=r"repeat\\(\\) failed") as refusal:
                    with pending(x) if queued else contextlib.nullcontext():
                        y = kit.repeat(x, 1 << 44)
                    y[:2].numpy()
                assert "sparse" not in str(refusal.value)
                x.fill(3)
                assert kit.repeat(x, 2).numpy().tolist() == [3, 3]
            device.synchronize()
    """)

"""IREE's own CUDA and HIP drivers, on the stand-ins for the vendors' libraries in `scripts/standins/`.

The one for HIP runs no kernels, so the values that are checked here have only been copied and filled. They print every
rule that is broken, and a test fails on any output. They have only the versioned names, as in a container.
"""

import os
import subprocess
import sys
import textwrap
from ctypes.util import find_library
from pathlib import Path

import pytest
from standins import building

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs_compiler,
    pytest.mark.skipif(sys.platform != "linux", reason="builds ELF libraries"),
]

TESTS = Path(__file__).parents[1]

# It hands back the argument of the call before, by copies alone. The kernel makes a call take time.
DELAY = """
util.global private mutable @kept = dense<0.0> : tensor<8xf32>
func.func @delay(%x: tensor<8xf32>) -> (tensor<16xf32>, tensor<8xf32>) {
  %kept = util.global.load @kept : tensor<8xf32>
  %empty = tensor.empty() : tensor<16xf32>
  %half = tensor.insert_slice %kept into %empty[0] [8] [1] : tensor<8xf32> into tensor<16xf32>
  %both = tensor.insert_slice %x into %half[8] [8] [1] : tensor<8xf32> into tensor<16xf32>
  %busy = arith.addf %x, %kept : tensor<8xf32>
  %copy = flow.tensor.clone %x : tensor<8xf32>
  util.global.store %copy, @kept : tensor<8xf32>
  return %both, %busy : tensor<16xf32>, tensor<8xf32>
}
"""


@pytest.fixture(scope="module", params=building.LIBRARIES)
def driver(request):
    if request.param == "hip" and find_library("amdhip64"):
        pytest.skip("the real library would be found first")
    return request.param


@pytest.fixture(scope="module")
def environment(driver):
    return building.environment(driver)


@pytest.fixture(scope="module")
def run(driver, environment, run_python):
    """Run code with `device`, the names of `support`, and `knob(name)` for a variable of the stand-in."""

    def run(code, **variables):
        start = f"""
            import ctypes, sys, threading, pytest
            sys.path += {[str(TESTS), str(TESTS.parent / "scripts")]}
            from standins import counting
            from support import *
            device = srt.device({driver!r})
            knob = lambda name: counting.knob(name, {driver!r})
            knob("capacity").value = 512 << 20
        """
        done = run_python(textwrap.dedent(start) + textwrap.dedent(code), env=environment | variables)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr

    return run


def shortrt(environment, *words):
    command = [sys.executable, "-m", "shortrt", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)


def test_listing_opens_the_versioned_library_and_exits_quietly(driver, environment):
    done = shortrt(environment, "devices")
    assert (done.returncode, done.stderr) == (0, "")
    listed = [line.split(maxsplit=1) for line in done.stdout.splitlines() if line.startswith(driver)]
    assert listed == [[driver, "stand-in 0"], [f"{driver}://1", "stand-in 1"]]


def test_the_device_tests_that_need_no_kernel(driver, environment):
    files = [TESTS / name for name in ("hal/test_storage.py", "hal/test_device.py", "hal/test_single_queue.py")]
    command = [sys.executable, "-m", "pytest", "-qs", "-m", "", f"--device={driver}", "--only-device", *files]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


def test_transfers_of_any_alignment_and_across_devices(run):
    run("""
        rng, expected = np.random.default_rng(0), np.zeros(4096, np.uint8)
        other = srt.device(device.uri + "://1")
        uncached = knob("write_combined_bytes").value  # IREE has some for its own uploads
        x = srt.zeros(4096, np.uint8, device=device)
        for _ in range(300):
            dtype = np.dtype(rng.choice(["u1", "u2", "u4", "u8"]))
            nbytes = int(rng.integers(1, 30)) * dtype.itemsize
            to, at = (int(start) for start in rng.integers(0, 400, 2) * dtype.itemsize)
            part = srt.DeviceArray(x.storage.subspan(to, nbytes), nbytes // dtype.itemsize, dtype)
            if rng.integers(2):
                expected[to : to + nbytes].view(dtype)[...] = value = rng.integers(0, np.iinfo(dtype).max, dtype=dtype)
                part.fill(value)
            else:
                target, source = np.s_[to + 1 : to + nbytes], np.s_[at + 1 : at + nbytes]
                x[target], expected[target] = x[source], expected[source].copy()
        assert (x.numpy() == expected).all() and (srt.asarray(x, device=other).copy().numpy() == expected).all()
        assert knob("write_combined_bytes").value == uncached
    """)


def test_a_call_returns_while_it_runs_and_a_write_waits_for_it(run):
    run("""
        kit, x = load_kit(device), srt.asarray(floats(8), device=device).wait()
        knob("paused").value = 1
        y = kit.add(x, x)
        with pytest.raises(TimeoutError):
            y.wait(timeout=0.05)
        launches = knob("launches").value
        threading.Timer(0.05, setattr, (knob("paused"), "value", 0)).start()
        x.fill(1)
        assert knob("launches").value == launches + 1
        assert x.numpy().tolist() == [1] * 8
    """)


def test_a_fault_reaches_what_is_computed_from_it(run):
    """No kernel runs on HIP, so the test writes the status."""
    run("""
        from call_models import divider, operands
        divide, (a, b, _) = divider(device), (srt.asarray(x, device=device).wait() for x in operands(16))
        divide(a, b).wait()
        knob("paused").value = 1
        y = divide(a, b)
        status = y._allocation.writer.statuses[0].buffers.get_as_ref(0)
        backend_of(device).call_hal("buffer.store", 1, status, 0, 4)
        knob("paused").value = 0
        for heir in (divide(y, b).copy(), y):
            with pytest.raises(srt.ArgumentError, match="Div ratio"):
                heir.numpy()
        divide(a, b).wait()
        device.synchronize()
    """)


def test_stateful_calls_behind_unfinished_ones_from_many_threads(run):
    run(f"""
        from concurrent.futures import ThreadPoolExecutor
        delay = srt.loads({DELAY!r}, device)
        inputs = [srt.full(8, value, np.float32, device=device).wait() for value in range(1, 301)]
        pairs = [delay(x)[0] for x in inputs]
        assert [pair.numpy()[::8].tolist() for pair in pairs] == [[value, value + 1] for value in range(300)]
        with ThreadPoolExecutor(4) as pool:
            earlier = list(pool.map(lambda x: delay(x)[0].numpy()[0], inputs))
        assert sorted([*earlier, delay(inputs[0])[0].numpy()[0]]) == [*range(1, 301), 300]
    """)


def test_any_thread_may_load_copy_wait_and_free(run):
    run("""
        def on_a_new_thread(work):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()

        held = []
        for work in (
            lambda: held.append(load_kit(device)),
            lambda: held.append(srt.asarray(floats(1 << 18), device=device)),
            lambda: held.append(held[0].add(held[1], held[1])),
            lambda: held[2].wait(),
            lambda: held.append(held[1].copy().numpy()),
            device.synchronize,
            lambda: held.pop(2),
            lambda: held.pop(1),
            lambda: held.pop(0).close(),
        ):
            on_a_new_thread(work)
        assert (held[0] == floats(1 << 18)).all()
        assert knob("device_bytes").value < 1 << 20
    """)


def test_memory_does_not_grow_under_calls_of_ever_new_sizes(run):
    run("""
        kit, x, most = load_kit(device), srt.zeros(1 << 21, np.float32, device=device), 0
        for size in range(len(x) - 100, len(x)):  # 1.6 GB in all, three times what the stand-in has
            kit.add(kit.add(x[:size], x[:size]), x[:size])
            most = max(most, knob("device_bytes").value)
        device.synchronize()
        assert most < 200 << 20, most
    """)


def test_running_out_of_memory_is_an_error_that_the_device_survives(run):
    run("""
        kit, x = load_kit(device), srt.asarray(floats(1, 3), device=device)
        for too_much in (lambda: srt.empty(1 << 30, np.uint8, device=device), lambda: kit.repeat(x, 1 << 28).wait()):
            with pytest.raises(srt.DeviceError, match="does not have that much memory free"):
                too_much()
            kit.repeat(x, 2).wait()
            assert x.copy().item() == 3
        device.synchronize()
    """)


def test_an_empty_axis_leaves_the_device_usable(run):
    run("""
        ours, theirs, x = load_kit(device), load_kit(device, "fenced"), srt.asarray(floats(8), device=device)
        assert ours.add(x[:0], floats(0)).numpy().shape == ours.repeat(x[:1], 0).numpy().shape == (0,)
        assert knob("launches").value == 0
        with pytest.raises(srt.DeviceError, match=r"add\\(\\) failed: .* empty array"):
            theirs.add(x[:0], x[:0])
        for kit in ours, theirs:
            kit.add(x, x).wait()
        assert knob("launches").value == 2
        assert (x.copy().numpy() == floats(8)).all()
    """)


def test_a_model_with_faults_and_branches_keeps_the_rules(run):
    run(f"""
        sys.path.append({str(TESTS / "compiler")!r})
        from test_gpu_models import EVERYTHING
        from onnx_support import parse

        # Only kernels would set the sizes and conditions that the host reads back, so that model is not called.
        srt.loads(EVERYTHING.SerializeToString(), device, check=False).close()
        model = parse('''(float[n, 5] x, int64[m, 1] at) => (float[n, 5] y) {{
            y = Loop(three, yes, x) <body = step (int64 i, bool on, float[n, 5] a) => (bool still, float[n, 5] b) {{
                still = Identity(on)
                rows = GatherND(a, at)
                b = ScatterND<reduction = "add">(a, at, rows)
            }}>
        }}''', three=3, yes=True)
        program = srt.loads(model.SerializeToString(), device, check=False)
        for n, m in [(3, 2), (0, 0), (5, 0), (900, 700)] * 3:
            results = [program(np.ones((n, 5), np.float32), np.zeros((m, 1), np.int64)) for _ in range(3)]
            assert [y.numpy().shape for y in results] == [(n, 5)] * 3
        assert knob("launches").value > 100
        program.close()
        del results
        device.synchronize()
        assert knob("device_bytes").value < 1 << 20
    """)


def test_a_warm_call_is_queued_and_on_cuda_is_one_graph_launch(run, driver):
    run(f"""
        from call_models import load_model
        graph = "(float[n, 4] x) => (float[n, 4] y) {{ a = Softmax(x) b = Softmax<axis = 0>(a) y = Softmax(b) }}"
        model, x = load_model(graph, device), srt.asarray(floats(8).reshape(2, 4), device=device)
        first = model(x).numpy()
        kernels = knob("launches").value
        for _ in range(3):
            model(x).wait()
        graphs = lambda: knob("graph_launches").value if {driver == "cuda"} else None
        before, knob("launches").value, knob("paused").value = graphs(), 0, 1
        results = [model(x) for _ in range(20)]
        with pytest.raises(TimeoutError):
            results[0].wait(timeout=0.05)
        knob("paused").value = 0
        device.synchronize()
        assert knob("launches").value == 20 * kernels > 20
        if {driver == "cuda"}:
            assert (before, graphs()) == (2, 22)
            assert all((y.numpy() == first).all() for y in results)

        # Results come from a pool, and all goes with the program, on whichever thread.
        del results
        held = knob("device_bytes").value
        for _ in range(300):
            model(x).wait()
        assert knob("device_bytes").value == held
        (thread := threading.Thread(target=model.close)).start()
        thread.join()
        import time
        time.sleep(0.2)  # HIP's driver lets go of finished work on a thread of its own
        assert knob("device_bytes").value < held
    """)


def test_a_kernel_that_faults_is_reported_and_nothing_hangs(run, driver):
    if driver == "hip":
        pytest.skip("IREE's driver frees the error twice and crashes, as docs/gpus.md says")
    run("""
        kit, x = load_kit(device), srt.asarray(floats(8), device=device).wait()
        knob("faulty").value = 1
        y = kit.add(x, x)
        for use in (y.numpy, lambda: kit.add(y, y), x.numpy):
            with pytest.raises(srt.DeviceError, match="failed"):
                use()
    """)


def test_dlpack_shares_memory_with_another_library(driver, environment):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "-m",
        "",
        f"--device={driver}",
        TESTS / "arrays/test_gpu_interop.py",
    ]
    command += ["-k", "not computes"] * (driver == "hip")
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "skipped" not in done.stdout


def test_exit_with_work_in_flight(run):
    run("""
        def busy(kit, x):
            while True:
                kit.add(x, x).numpy()

        kit, x = load_kit(device), srt.asarray(floats(64), device=device)
        threading.Thread(target=busy, args=(kit, x.copy()), daemon=True).start()
        for _ in range(10):
            y = kit.add(x, x)
    """)


def test_profiling_says_why_it_cannot(driver, environment, programs):
    done = shortrt(environment, "bench", programs / "add.mlir", f"--device={driver}", "--profile")
    assert done.returncode == 2
    assert f"IREE's {driver} driver has no profiling" in done.stderr


def test_a_chip_that_the_compiler_refuses_is_offered_vulkan(driver, environment, programs):
    if driver != "hip":
        pytest.skip("only the stand-in for HIP has such a chip")
    done = shortrt(environment, "bench", programs / "add.mlir", "--device=hip://1")
    assert "does not know the chip 'hip:gfx1030'" in done.stderr
    assert "the device 'vulkan'" in done.stderr


def test_the_self_test_notices_kernels_that_do_nothing(run, driver):
    if driver != "hip":
        pytest.skip("the stand-in for CUDA executes its kernels")
    run("""
        from shortrt.tools.selftest import try_device
        outcomes = {outcome.name: outcome for outcome in try_device(device.uri)}
        assert outcomes["transfers"].status == outcomes["exit"].status == "ok", outcomes
        for name in ("calls", "barriers", "threads", "state", "reduction", "product"):
            assert outcomes[name].status == "failed" and "values are wrong" in outcomes[name].detail, outcomes
    """)


def test_rays_gpu_is_found_among_vulkans_by_its_address(run, driver):
    run(
        """
        from shortrt.hal.placement import vulkan_uri
        from shortrt.hal.vulkan import PhysicalDevice
        card = lambda path, address, software=False: PhysicalDevice(path, software, address, frozenset(), ())
        cards = [card("soft", None, True), card("third", (0, 0xA2, 0))]
        cards += [card("built-in", (0, 0, 2)), card("first", (0, 0xA0, 0))]
        assert vulkan_uri("2", cards) == "vulkan://third"
        with pytest.raises(srt.DeviceError, match="0000:a2:00"):
            vulkan_uri("2", [cards[0], *cards[2:]])
        """,
        **{f"{driver.upper()}_VISIBLE_DEVICES": "2"},
    )

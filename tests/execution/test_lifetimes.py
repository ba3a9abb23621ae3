import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shortrt as srt

from support import KIT, floats, load_kit


@pytest.mark.slow
def test_dropping_things_in_any_order(run_on):
    run_on("""
        import gc, random
        for seed in range(12):
            kit = load_kit(device, ["shortrt", "fenced"][seed % 2])
            x = srt.asarray(floats(64), device=device)
            y = kit.slow(x, 1.0, 20_000)
            things = [kit, kit.add, kit.instance(), x, y[16:], y.storage, kit.add(y, y)]
            with x.map() as mapped:
                pass
            last, view = things[-1], x.buffer_view
            del kit, x, y
            random.Random(seed).shuffle(things)
            while things:
                things.pop()
            gc.collect(0)
            assert (last.numpy() == 2 * mapped).all() and view.shape == [64]
    """)


@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "del kit, x, y, device"])
def test_exit_with_work_in_flight_is_quiet(run_on, ending):
    code = f"""
        import threading
        def busy(kit, x, read):
            while True:
                read(kit.slow(x, 1.0, 1000))
        kit, x = load_kit(device), srt.asarray(floats(64), device=device)
        for read in (srt.DeviceArray.numpy, srt.DeviceArray.wait):
            threading.Thread(target=busy, args=(kit, x.copy(), read), daemon=True).start()
        for _ in range(10):
            y = kit.slow(x, 1.0, 60_000)
            x.fill(1)
        {ending}
    """
    assert run_on(code) == ""


LATE = """
util.global private @w = #flow.parameter.named<"w"> : tensor<64xf32>
func.func @f(%x: tensor<64xf32>) -> tensor<64xf32> {
  %w = util.global.load @w : tensor<64xf32>
  %c = arith.constant dense<RANGE> : tensor<64xf32>
  %product = arith.mulf %x, %w : tensor<64xf32>
  %y = arith.addf %product, %c : tensor<64xf32>
  return %y : tensor<64xf32>
}
""".replace("RANGE", str(list(map(float, range(64)))))


@pytest.mark.parametrize("held", ["parameters", "module", "module that lives until the shutdown"])
def test_a_worker_may_be_the_last_to_let_go_of_a_program(run_python, held):
    """A worker does so just after its signal. Here the call lets go while it is queued, which makes the moment long."""
    done = run_python(f"""
        import sys, time
        sys.path.append({str(KIT.parent)!r})
        from support import *

        class SlowShutdown:
            def __del__(self, sleep=time.sleep):
                self.program = None
                sleep(0.7)

        sys.slow = SlowShutdown()
        sys.slow.program = srt.loads({LATE!r}, parameters={{"w": floats(64)}})
        y = sys.slow.program(load_kit("local-task").slow(floats(64), 1.0, 3_000_000))
        for event in backend_of("local-task").queue.pending()[-1:]:
            event.keep = event.keep[1]
        if "shutdown" not in {held!r}:
            sys.slow.program = None
        if {held!r} == "parameters":
            assert (y.numpy() == floats(64) ** 2 + floats(64)).all()
            time.sleep(0.1)
            del sys.slow
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_closed_program_says_so_and_its_results_stay(device):
    with load_kit(device) as kit:
        functions, y = [kit.add, kit.add8], kit.slow(floats(8), 1.0, 20_000)
        command = srt.record(lambda x: kit.add8(kit.add8(x, x), x), y)
        other = kit.instance()
    kit.close()
    for use in (*(lambda f=f: f(y, y) for f in functions), kit.instance, lambda: command(y)):
        with pytest.raises(srt.LoadError, match="closed"):
            use()
    assert_array_equal(other.add(y, y).numpy(), 2 * floats(8))


WEIGHTS = """
util.global private @w = #flow.parameter.named<"w"> : tensor<16777216xf32>
util.global private mutable @calls = dense<0.0> : tensor<16xf32>
func.func @f() -> tensor<16xf32> {
  %w = util.global.load @w : tensor<16777216xf32>
  %calls = util.global.load @calls : tensor<16xf32>
  %some = tensor.extract_slice %w[0] [16] [1048576] : tensor<16777216xf32> to tensor<16xf32>
  %sum = arith.addf %calls, %some : tensor<16xf32>
  util.global.store %sum, @calls : tensor<16xf32>
  return %sum : tensor<16xf32>
}
"""


def test_instances_share_weights_and_closing_gives_them_back(run_on, tmp_path):
    header = b'{"w": {"dtype": "F32", "shape": [16777216], "data_offsets": [0, 67108864]}}'
    path = tmp_path / "unaligned.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + np.ones(1 << 24, np.float32).tobytes())
    run_on(f"""
        from benchmarks.harness import resident_mib
        load = lambda: srt.loads({WEIGHTS!r}, device, parameters={str(path)!r})
        with load() as warm:
            warm().wait()
        before = resident_mib()
        programs = [load()]
        assert programs[0]().numpy()[0] == 1
        one = resident_mib()
        programs += [programs[0].instance() for _ in range(4)]
        assert [program().numpy()[0] for program in programs] == [2, 1, 1, 1, 1]
        assert resident_mib() - one < 32, (one, resident_mib())
        for program in programs:
            program.close()
        assert resident_mib() - before < 32, (before, resident_mib())
    """)


def test_results_that_nobody_reads_do_not_pile_up(run_on):
    run_on("""
        kit, x = load_kit(device), srt.zeros(1 << 21, np.float32, device=device)
        for _ in range(60):
            kit.add(x, x)
        assert device.memory().peak_bytes < 200 << 20
    """)


def test_after_a_fork_the_old_device_raises_and_a_new_one_works(run_on):
    run_on("""
        import pytest, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        kit, x = load_kit(device), srt.asarray(floats(8), device=device)
        kit.add8(x, x), kit.add8(x, x)
        y = kit.slow(x, 1.0, 60_000)
        if (child := os.fork()) == 0:
            for use in (x.numpy, y.numpy, lambda: kit.add8(x, x), lambda: x.fill(0), device.synchronize, kit.instance):
                with pytest.raises(srt.DeviceError, match="before the process forked"):
                    use()
            del kit, x, y, use
            assert load_kit("local-task").add([1], [2]).item() == 3
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert (y.numpy() == floats(8)).all()
    """)


def test_multiprocessing(run_on):
    run_on("""
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        kit, x = load_kit(device), srt.asarray(floats(16), device=device)
        # CUDA and NVIDIA's Vulkan do not start in a forked child at all.
        for method in ["spawn"] + ["fork"] * device.uri.startswith("local"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                a, b = pool.starmap(kit.add, [(x, x), (x[::2], x[1::2])])
            assert a.device is device and a.numpy()[3] == 6 and b.numpy()[3] == 13
    """)


def test_a_pickled_program_has_its_weights_and_fresh_state(device, programs):
    counter = srt.load(programs / "counter.mlir", device)
    counter.step(5)
    assert pickle.loads(pickle.dumps(counter)).step(1).item() == 1
    shapes = {"w1": (16, 32), "b1": 32, "w2": (32, 4), "b2": 4}
    mlp = srt.load(programs / "mlp.mlir", device, parameters={k: np.ones(s, np.float32) for k, s in shapes.items()})
    assert pickle.loads(pickle.dumps(mlp))(np.ones((1, 16), np.float32)).numpy().tolist() == [[545] * 4]

"""What signatures say about arguments and results, held against what the programs do."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.execution.function import caller_of
from shortrt.hal.device import backend_of
from shortrt.hal.runtime import INSTANCE, rt

HERE = Path(__file__).parent
X = np.array([1, 2, 3, 4], np.float32)
Y = np.array([5, 6, 7, 8], np.float32)
LONG = np.arange(8, dtype=np.float32)
SQUARE = X.reshape(2, 2)


def replaced(start, values):
    return np.concatenate([LONG[:start], values, LONG[start + len(values) :]])


# A name, arguments, and the results that NumPy gives.
CALLS = [
    ("add", (X, Y), [X + Y]),
    ("dynamic", (X,), [X + X, X * X, X + X - X * X]),
    ("insert", (LONG, Y), [replaced(2, Y)]),
    ("insert_in_call", (LONG, Y), [replaced(2, Y)]),
    ("insert_in_loop", (LONG, Y, 2), [replaced(0, np.concatenate([Y[:1], Y]))]),
    ("insert_in_loop", (LONG, Y, 0), [LONG]),
    ("accumulate", (SQUARE, SQUARE + 1), [SQUARE + (SQUARE + 1) @ (SQUARE + 1)]),
    ("square_often", (X, 2), [X**4]),
    ("square_often", (X, 0), [X]),
    ("choose", (X, Y, True), [X]),
    ("choose", (X, Y, False), [Y + Y]),
    ("choose_and_add", (X, Y, True), [X + Y]),
    ("same", (X,), [X, X]),
    ("reshaped", (X,), [SQUARE, X + X, SQUARE + SQUARE]),
    ("constant", (), [X]),
    ("raw_read", (X,), [X + X]),
]


@pytest.fixture(scope="module")
def effects(device):
    return srt.load(HERE / "effects.mlir", device)


@pytest.mark.parametrize(("name", "arguments", "expected"), CALLS, ids=[call[0] for call in CALLS])
def test_results_are_the_callers_alone_and_arguments_stay_intact(effects, name, arguments, expected):
    # The arguments are results themselves: only those can be freed by a program.
    given = [effects.same(a.ravel())[0].reshape(a.shape) if isinstance(a, np.ndarray) else a for a in arguments]
    for _ in range(2):
        results = effects[name](*given)
        for result, right in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
            np.testing.assert_array_equal(result.numpy(), right)
            result.fill(-1)
        for array, original in zip(given, arguments, strict=True):
            np.testing.assert_array_equal(array, original)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("add", "read read"),
        ("dynamic", "read"),
        ("insert", "clobber read"),
        ("accumulate", "clobber read"),
        ("square_often", "read read"),
        ("choose", "read read read"),
        ("choose_and_add", "read read read"),
        ("same", "read"),
        ("reshaped", "read"),
        ("into_buffer", "read write"),
        ("in_place", "write read"),
        ("tied", "write read"),
        ("raw_read", "read"),
        ("raw_write", "read write"),
    ],
)
def test_effects(effects, name, expected):
    assert [value.effect for value in caller_of(effects[name]).signature.inputs] == expected.split()


@pytest.mark.parametrize("name", ["in_place", "tied"])
def test_declared_writes_land_in_the_argument(effects, name):
    x = srt.asarray(X, device=effects.device)
    result = effects[name](x, Y)
    assert caller_of(effects[name]).signature.outputs[0].aliases == 0
    np.testing.assert_array_equal(x, X + Y)
    result.fill(9)
    np.testing.assert_array_equal(x, np.full(4, 9))


@pytest.mark.needs_compiler
def test_sound_functions_are_compiled_to_what_iree_makes_of_them(tmp_path):
    """No copy and no barrier is added where none is needed, also for results that IREE packs into one allocation."""
    from iree.compiler import compile_str

    functions = (HERE / "effects.mlir").read_text().split("\n\n")
    text = "\n".join([functions[0], *(f for f in functions if re.search(r"@(add|dynamic|insert|into_buffer)\(", f))])
    target = resolve_target("local-task")
    flags = [*target.flags, "--iree-execution-model=async-external"]
    (tmp_path / "theirs.vmfb").write_bytes(compile_str(text, extra_args=flags))
    tool = Path(sys.modules["iree._runtime_libs"].__path__[0], "iree-dump-module")
    ours, theirs = (
        re.findall(
            r"vm\.call\S* @(hal\.[\w.]+)", subprocess.check_output([tool, "--output=disassembly", path], text=True)
        )
        for path in (build(text, target), tmp_path / "theirs.vmfb")
    )
    assert "hal.device.queue.execute.indirect" in ours
    assert ours == theirs


def test_a_function_may_return_tensors_and_scalars(effects):
    doubled, number = effects.with_scalar(X, 21)
    assert (doubled.numpy().tolist(), number) == ((X + X).tolist(), 42)
    assert caller_of(effects.add).signature.fenced and not caller_of(effects.with_scalar).signature.fenced


def test_only_bounded_little_work_is_small(effects):
    small = {name for name in effects.functions if caller_of(effects[name]).signature.small}
    assert {"add", "insert", "in_place", "constant"} <= small
    assert not {"dynamic", "large", "square_often", "insert_in_loop"} & small
    assert not caller_of(effects.add).signature.stateful


def test_state_is_shared_with_neither_arguments_nor_results(device):
    state = srt.load(HERE / "state.mlir", device)
    assert caller_of(state.get).signature.stateful and not caller_of(state.get).signature.small
    x = srt.asarray(X, device=device)
    state.keep(x)
    x.fill(0)
    first, seen = state.add(Y), state.get()
    state.mark()
    np.testing.assert_array_equal(seen, X + Y)
    np.testing.assert_array_equal(first, X + Y)
    first.fill(0)
    seen.fill(0)
    state.add_often(X, 3)
    np.testing.assert_array_equal(state.get(), np.where([0, 1, 0, 0], 7, X + Y) + 3 * X)


def test_an_empty_argument_can_be_returned(effects):
    assert [result.numpy().shape for result in effects.same(np.ones(0, np.float32))] == [(0,), (0,)]


def test_what_another_module_does_to_an_argument_stays_hidden(device, tmp_path):
    (tmp_path / "caller.mlir").write_text("""
        module @caller {
          func.func private @module.insert(tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
          func.func @main(%x: tensor<8xf32>, %y: tensor<4xf32>) -> tensor<8xf32> {
            %r = call @module.insert(%x, %y) : (tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
            return %r : tensor<8xf32>
          }
        }""")
    main = srt.load([HERE / "effects.mlir", tmp_path / "caller.mlir"], device).main
    x = srt.asarray(LONG, device=device)
    np.testing.assert_array_equal(main(x, Y), replaced(2, Y))
    np.testing.assert_array_equal(x, LONG)
    assert caller_of(main).signature.stateful


class Bare:
    """A program called through IREE alone, so that the test holds its fences."""

    def __init__(self, device):
        if device.uri == "local-sync":
            pytest.skip("local-sync holds the GIL while it waits")
        self.device = device
        compiled = build(HERE / "state.mlir", resolve_target(device))
        self.module = rt.VmModule.copy_buffer(INSTANCE, compiled.read_bytes())
        self.context = rt.VmContext(INSTANCE, [backend_of(device).hal_module, self.module])

    def fence(self):
        return rt.HalFence.create_at(backend_of(self.device).hal.create_semaphore(0), 1)

    def call(self, name, *arguments):
        if enter := backend_of(self.device).enter:
            enter()
        inputs = rt.VmVariantList(4)
        for argument in arguments:
            inputs.push_int(argument) if isinstance(argument, int) else inputs.push_ref(argument)
        self.context.invoke(self.module.lookup_function(name), inputs, rt.VmVariantList(1))


@pytest.mark.parametrize(("name", "count"), [("keep", 1), ("add_often", 2), ("mark", 0), ("get", 0)])
def test_no_call_ends_before_its_wait_fence(device, name, count):
    bare, x = Bare(device), srt.asarray(X, device=device)
    x.wait()
    gate, done = bare.fence(), bare.fence()
    with ThreadPoolExecutor(1) as pool:  # A call may wait for its fence on the host.
        call = pool.submit(bare.call, name, *(x.buffer_view, 2)[:count], gate, done)
        early = done.wait(timeout=50_000_000)
        gate.signal()
        call.result()
    assert done.wait(timeout=60 * 10**9) and not early

"""Every kernel against NumPy, for each type of weight and each width of vector, at sizes that divide nothing."""

import arm
import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.dtypes import TO_MLIR
from shortrt.formats.vmfb.cpu import has_feature
from shortrt.kernels.language.host import Host
from shortrt.kernels.layers import winograd
from shortrt.kernels.layers.attention import Transposed, attention
from shortrt.kernels.layers.convolution import convolution
from shortrt.kernels.layers.epilogue import Epilogue, Step
from shortrt.kernels.layers.image import Window
from shortrt.kernels.layers.normalization import normalization
from shortrt.kernels.layers.product import dense
from shortrt.kernels.layers.projection import Form, Part, Rows, embed, projection, rounding
from shortrt.kernels.layers.window import per_channel
from shortrt.kernels.layers.winograd.transforms import Axis, tile_weights
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.targets.table import CPUS as TARGETS
from shortrt.kernels.targets.table import GPU, machine_for
from shortrt.kernels.weights.packed import Packed
from shortrt.kernels.weights.packing import pack
from shortrt.kernels.weights.types import WEIGHT_TYPES

from support import random_blocks

CPUS = {"128": Machine(4, 32), "256": Machine(8, 16), "512": Machine(16, 32)}
FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


class Bench:
    """One function that calls kernels on arrays, and what each of its results should be."""

    def __init__(self, machine, device):
        self.machine, self.device, self.host = machine, device, Host(machine)
        self.random, self.arguments, self.expected = np.random.default_rng(0), {}, {}

    def floats(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def given(self, array, *dynamic):
        shape = tuple(None if axis in dynamic else size for axis, size in enumerate(array.shape))
        self.arguments[tensor := self.host.tensor(shape, TO_MLIR[array.dtype])] = array
        return tensor

    def expect(self, kernel, *values):
        self.expected.update(zip(self.host.call(kernel), values, strict=True))

    def text(self):
        host = self.host
        body, host.lines = host.lines, []
        host.begin("public @main", list(self.arguments), list(self.expected))
        host.lines += body
        host.end(*self.expected)
        return host.text()

    def check(self, tolerance=2e-5, results=None):
        results = results or [x.numpy() for x in srt.loads(self.text(), self.device)(*self.arguments.values())]
        for at, (result, expected) in enumerate(zip(results, self.expected.values(), strict=True)):
            np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, err_msg=f"result {at}")


@pytest.fixture(params=[*CPUS, "gpu"])
def bench(request, device):
    if device.uri == "local-sync" or (request.param == "gpu") == device.uri.startswith("local"):
        pytest.skip("the machine is another kind of device")
    return Bench(CPUS.get(request.param, GPU), device)


@pytest.fixture
def on_cpu(bench):
    if bench.machine.gpu:
        pytest.skip("a GPU computes these layers as primitives")
    return bench


def test_dense_layers_and_norms(on_cpu):
    bench, depth = on_cpu, 37
    x, weights, gain = bench.floats(13, depth), bench.floats(43, depth) / 6, bench.floats(depth)
    bench.expect(dense(bench.machine, bench.given(x, 0), weights, Epilogue("")), x @ weights.T)
    for centered in (True, False):
        scaled, d = (
            Epilogue("x", [Step("Mul", ("x", "g"), "y")], channels={"g": gain}),
            x - centered * x.mean(1)[:, None],
        )
        expected = d / np.sqrt((d * d).mean(1)[:, None] + 1e-3) * gain
        bench.expect(normalization(bench.machine, bench.given(x, 0), 1e-3, centered, scaled), expected)
    bench.check()


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_attention(on_cpu):
    bench = on_cpu
    for queries, key_axes in ((37, (0, 2, 1)), (3, (0, 1, 2)), (2, (0, 2, 1))):
        q, k, v = bench.floats(3, queries, 10), bench.floats(3, 10, 131), bench.floats(1, 131, 21)
        mask = np.where(bench.floats(queries, 131) > 0, bench.floats(131), -np.inf)
        stored = zip((q, k.transpose(key_axes), v), ((0, 1, 2), key_axes, (0, 1, 2)), strict=True)
        operands = [Transposed(bench.given(x, 0), axes) for x, axes in stored]
        masked = Epilogue("s", [Step("Add", ("s", "m"), "t")], tensors={"m": bench.given(mask)})
        kernel = attention(bench.machine, operands, 0.3, masked, (1, 0, 2))
        bench.expect(kernel, (softmax(q @ k * 0.3 + mask) @ v).swapaxes(0, 1))
    bench.check()


def packed(bench, kind, columns, depth):
    if kind in FLOATS:
        values = (stored := (bench.floats(columns, depth) / depth**0.5).astype(FLOATS[kind])).astype(np.float32)
    else:
        stored, values = random_blocks(bench.random, kind, columns, depth)
    words = bench.given(pack(WEIGHT_TYPES[kind], stored).view(np.int32))
    return Packed(words, WEIGHT_TYPES[kind], columns, depth), values


def project(bench, x, *parts):
    rows = Rows(x, Form.best(bench.machine, next(iter(parts[0].weights.values()))))
    rounded = bench.host.call(rounding(bench.machine, rows))[0] if rows.need_rounding else None
    return projection(bench.machine, rows, rounded, parts)


def test_every_16_bit_float_is_widened_exactly(bench):
    for kind in ("f16", "bf16"):
        values = np.arange(65536, dtype=np.uint16).view(FLOATS[kind]).reshape(256, 256)
        table = Packed(bench.given(pack(WEIGHT_TYPES[kind], values).view(np.int32)), WEIGHT_TYPES[kind], 256, 256)
        bench.expect(
            embed(bench.machine, bench.given(np.arange(256, dtype=np.int32)), table), values.astype(np.float32)
        )
    bench.check(tolerance=0)


def test_a_product_with_several_results_and_a_gate(bench):
    x, residual = bench.floats(7, 32), bench.floats(7, 5)
    (a, first), (b, second), (c, third) = map(packed, [bench] * 3, ("bf16", "f16", "f32"), (35, 35, 5), [32] * 3)
    gated = Epilogue("a", [Step("Sigmoid", ("a",), "open"), Step("Mul", ("open", "b"), "y")])
    added = Epilogue("c", [Step("Add", ("c", "r"), "y")], tensors={"r": bench.given(residual, 0)})
    kernel = project(bench, bench.given(x, 0), Part({"a": a, "b": b}, gated), Part({"c": c}, added))
    bench.expect(kernel, x @ second.T / (1 + np.exp(-x @ first.T)), x @ third.T + residual)
    bench.check()


def project_each_kind(bench, rounded):
    for kind, packing in WEIGHT_TYPES.items():
        if rounded and packing.element:
            continue
        weight, values = packed(bench, kind, 43, 37 if packing.element else 2 * packing.block)
        for rows in (1, 38):
            x = bench.floats(rows, weight.length)
            if rounded:  # numbers that 8 bits hold exactly, at their extremes
                x = bench.random.choice(np.float32([-127, -126, -3, 0, 50, 127, 127]), x.shape) / 64
                x[:, ::32] = 127 / 64
            bench.expect(
                project(bench, bench.given(x, *[0] * (rows > 1)), Part({"": weight}, Epilogue(""))), x @ values.T
            )
        if not rounded:
            expected = np.vstack([values, np.full(weight.length, np.nan)])[[42, 0, 43, 17]]
            bench.expect(embed(bench.machine, bench.given(np.int32([42, 0, 43, 17]), 0), weight), expected)


def test_packed_weights(bench):
    project_each_kind(bench, rounded=False)
    bench.check(tolerance=5e-5)


@pytest.mark.parametrize("chip", ["x86-64-v3", "x86-64-v4", "alderlake", "znver4"])
def test_packed_weights_as_integers(chip):
    """Each way to multiply is compiled everywhere, and run where the CPU has its instructions."""
    target = resolve_target(f"cpu:{chip}")
    bench = Bench(machine_for(target), "local-task")
    project_each_kind(bench, rounded=True)
    needed = next(row.extensions for row in TARGETS.values() if row.machine == bench.machine)
    if all(map(has_feature, needed)):
        bench.check(tolerance=2e-4)
    else:
        assert b"projection" in build(bench.text(), target).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("chip", arm.CHIPS)
def test_packed_weights_as_integers_on_arm(chip, tmp_path):
    target = resolve_target(f"cpu:{chip}")
    bench = Bench(machine_for(target), None)
    project_each_kind(bench, rounded=True)
    vmfb = build(bench.text(), target, flags=[f"--iree-hal-dump-executable-binaries-to={tmp_path}"])
    assert arm.multiplies_in_bytes(tmp_path, chip)
    bench.check(2e-4, arm.run(vmfb, chip, bench.arguments.values(), len(bench.expected), tmp_path))


def test_windows(bench):
    if (machine := bench.machine).gpu:
        pytest.skip("these are for CPUs")

    def patches(x, window, fill=0):
        padded = np.pad(x, [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)], constant_values=fill)
        return sliding_window_view(padded, window.sizes, (1, 2))[:, :: window.strides[0], :: window.strides[1]]

    x, window, plain = bench.floats(2, 9, 7, 5), Window((3, 2), (2, 1), (1, 1), (1, 0), (2, 1)), Epilogue("")
    image, full, alone = bench.given(x, 0, 1), bench.floats(3, 2, 5, 19), bench.floats(3, 2, 5)
    bench.expect(convolution(machine, image, window, full, plain), np.einsum("...cij,ijco", patches(x, window), full))
    bench.expect(
        per_channel(machine, image, window, alone, plain), (patches(x, window) * alone.transpose(2, 0, 1)).sum((4, 5))
    )
    bench.expect(per_channel(machine, image, window, None, plain), patches(x, window, -np.inf).max((4, 5)))
    x, window = bench.floats(1, 9, 7, 16), Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    image, weights = bench.given(x), bench.floats(3, 3, 16, 16) / 12
    squares = {m: (Axis(m, 3),) * 2 for m in (2, 4)}
    for m in squares.values():
        (tiles,) = bench.host.call(winograd.to_tiles(machine, image, window, m))
        (sums,) = bench.host.call(dense(machine, tiles, tile_weights(weights, m), plain))
        kernel = winograd.from_tiles(machine, sums, image, window, weights, m, plain)
        bench.expect(kernel, np.einsum("...cij,ijco", patches(x, window), weights))
    # Less than a block, and several blocks for each worker with a short one last. The second has panels with padding.
    for m, shape, columns in ((4, (1, 3, 5, 32), 16), (2, (3, 41, 30, 16), 80), (4, (2, 33, 70, 144), 128)):
        x, weights = bench.floats(*shape), bench.floats(3, 3, shape[-1], columns) / (3 * shape[-1] ** 0.5)
        result, _ = bench.host.call(
            winograd.in_blocks(machine, bench.given(x, 0, 1), window, weights, squares[m], plain)
        )
        bench.expected[result] = np.einsum("...cij,ijco", patches(x, window), weights, optimize=True)
    bench.check(tolerance=1e-4)

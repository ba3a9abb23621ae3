"""Quantised models compute in integers, and give ONNX Runtime's values, on each kind of CPU."""

import arm
import numpy as np
import onnx
import pytest
from onnxruntime import quantization as q

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver.recipes import default_recipes
from shortrt.compiler.frontends.onnx.importing import import_onnx
from shortrt.compiler.graph.core import Options
from shortrt.compiler.graph.recognition.levels import weight_levels
from shortrt.formats.vmfb import cpu
from shortrt.kernels.layers.dots import level_type
from shortrt.kernels.targets.machine import SPELLED_OUT, Instructions, Machine
from shortrt.kernels.targets.table import machine_for

from onnx_support import Net, made, reference

pytestmark = pytest.mark.needs_compiler
SIZES = {"b": 2, "h": 9, "w": 6}, {"b": 1, "h": 4, "w": 11}
MACHINES = {
    "host": machine_for(resolve_target("local-task")),
    "16 bits": Machine(4, 32),
    "vnni": Machine(16, 32, instructions=Instructions(dot_bytes=SPELLED_OUT)),
}
# With only its products quantised, and with its convolutions too. The first and the depthwise one need bytes.
INTEGER_LAYERS = {"host": (2, 6 if level_type(MACHINES["host"]) != "i16" else 4), "16 bits": (2, 4), "vnni": (2, 6)}
FORMS = {
    "dynamic": {"weight_type": q.QuantType.QInt8, "per_channel": True, "op_types_to_quantize": ["MatMul"]},
    "dynamic unsigned": {"weight_type": q.QuantType.QUInt8},
    "QDQ": {"quant_format": q.QuantFormat.QDQ, "per_channel": True},
    "QOperator": {"quant_format": q.QuantFormat.QOperator, "activation_type": q.QuantType.QUInt8},
}


def quantized(form, folder):
    """Convolutions, a pool, a residual and two dense layers. Weights have 7 bits, or the peer's sums saturate."""
    net, same = Net(), {"pads": [1] * 4}
    x = net.Relu(net.Conv(net.input("b", 3, "h", "w"), net.weights(24, 3, 3, 3), net.weights(24), **same))
    x = net.MaxPool(x, kernel_shape=[2, 2])
    y = net.Conv(net.Conv(x, net.weights(24, 1, 3, 3), group=24, **same), net.weights(24, 12, 3, 3), group=2, **same)
    y = net.Transpose(
        net.Conv(net.Add(x, y), net.weights(22, 24, 3, 1), net.weights(22), strides=[2, 1], **same), perm=[0, 2, 3, 1]
    )
    y = net.MatMul(net.Relu(net.Add(net.MatMul(y, net.weights(22, 36)), net.weights(36))), net.weights(36, 13))
    feeds, path = [net.feed(sizes) for sizes in SIZES], folder / "quantized.onnx"
    onnx.save(net.model([y]), exact := folder / "exact.onnx")
    if form.startswith("dynamic"):
        q.quantize_dynamic(exact, path, reduce_range=True, **FORMS[form])
    else:
        samples = iter(feeds)
        reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
        q.quantize_static(exact, path, reader, reduce_range=True, **FORMS[form])
    return path, exact, feeds


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_on_each_machine(form, machine, tmp_path):
    (path, exact, feeds), target = quantized(form, tmp_path), resolve_target("local-task")
    graph, _ = import_onnx(path, None, Options(machine=MACHINES[machine]))
    assert (
        sum("integers" in choice.why for choice in graph.choices.values()) == INTEGER_LAYERS[machine][form != "dynamic"]
    )
    recipe = default_recipes(target, "onnx")[0]._replace(machine=MACHINES[machine])
    program = srt.load(build(path, target, recipe=recipe))
    for feed in feeds:
        theirs, truth = (reference(each).run(None, feed)[0] for each in (path, exact))
        assert np.linalg.norm(program(**feed).numpy() - theirs) < 0.3 * np.linalg.norm(theirs - truth)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [MACHINES["host"], MACHINES["16 bits"]], ids=["host", "16 bits"])
def test_sums_of_integers_are_exact_at_their_extremes(machine):
    """Weights of 9 bits, less their zero point, are widened on every CPU, and so go through Winograd's method."""
    net, random = Net(), np.random.default_rng(0)
    weights = random.choice(np.uint8([0, 255, 254]), (48, 256, 3, 3))
    weights[:2] = 255
    x = net.input("b", 256, 15, 17, dtype=np.uint8)
    y = net.Cast(net.ConvInteger(x, weights, np.uint8(3), np.uint8(1), pads=[1, 2, 0, 1]), to=1)
    source, target = net.model([y]).SerializeToString(), resolve_target("local-task")
    recipe = default_recipes(target, "onnx")[0]._replace(machine=machine)
    program = srt.load(vmfb := build(source, target, recipe=recipe))
    assert "winograd" in made(vmfb).kernels
    images = random.choice(np.uint8([0, 255, 3]), (2, 256, 15, 17))
    images[0, :, :8] = 255
    np.testing.assert_array_equal(program(images).numpy(), reference(source).run(None, {x: images})[0])


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["x86-64", "alderlake", "skylake-avx512", "znver4"])
def test_it_compiles_for_other_chips(chip, tmp_path):
    assert made(srt.compile(quantized("QDQ", tmp_path)[0], f"cpu:{chip}")).recipe == "kernels"


def thin_layers(*zeros):
    """Every scale is a power of two, so each order of the arithmetic gives the same levels, and many sums are ties."""
    net, outputs = Net(), []

    def requantized(x, scale, zero):
        return net.DequantizeLinear(net.QuantizeLinear(x, np.float32(scale), zero), np.float32(scale), zero)

    def convolved(x, *shape, **options):
        levels, scales = net.random.integers(-127, 128, shape, np.int8), 2.0 ** net.random.integers(-9, -6, shape[0])
        levels.reshape(shape[0], -1)[:, 0] = 127
        weights = net.DequantizeLinear(levels, np.float32(scales), axis=0)
        return net.Conv(x, weights, np.float32(net.random.integers(-99, 99, shape[0]) / 64), **options)

    for zero in zeros:
        picture = requantized(net.input("b", 3, "h", "w"), 1 / 32, zero)
        x = requantized(net.Relu(convolved(picture, 20, 3, 3, 3, pads=[1, 2, 0, 1])), 1 / 32, zero)
        pooled = requantized(net.MaxPool(x, kernel_shape=[3, 2], pads=[1] * 4, strides=[2, 1]), 1 / 32, zero)
        flat = requantized(net.Transpose(net.Reshape(pooled, [0, 20, -1]), perm=[0, 2, 1]), 1 / 32, zero)
        outputs += [flat, requantized(net.Transpose(flat), 1 / 32, zero + 1), convolved(x, 7, 20, 1, 1)]
        depthwise = convolved(x, 20, 1, 3, 3, group=20, pads=[1] * 4)
        outputs.append(requantized(net.Add(requantized(depthwise, 1 / 16, zero), x), 1 / 8, zero))
        outputs.append(requantized(net.Concat(x, outputs[-1], axis=1), 1 / 8, zero))
        gated = requantized(convolved(x, 21, 20, 1, 1), 1 / 16, zero)
        gate = requantized(net.Sigmoid(gated), 1 / 256, type(zero)(np.iinfo(zero).min))
        gated = requantized(net.Mul(gated, gate), 1 / 32, zero)
        outputs += [gated, convolved(requantized(net.Slice(gated, [3], [11], [1]), 1 / 32, zero), 5, 8, 1, 1)]
    strided = convolved(x, 20, 1, 5, 5, group=20, pads=[2, 1, 2, 3], strides=[2, 2])
    outputs.append(requantized(net.Clip(strided, -1.3, 2.7), 1 / 64, zero))
    outputs.append(convolved(x, 20, 1, 2, 2, group=20, dilations=[1, 2], strides=[1, 4]))
    outputs.append(convolved(x, 20, 1, 3, 1, group=20, pads=[2, 0, 0, 0], dilations=[2, 1]))
    source = net.model(outputs).SerializeToString()
    feeds = [net.feed(sizes) for sizes in ({"b": 2, "h": 6, "w": 5}, {"b": 1, "h": 4, "w": 140})]
    return source, [(feed, reference(source).run(None, feed)) for feed in feeds]


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["host", "16 bits"])
def test_thin_layers_give_the_same_levels(machine):
    (source, cases), target = thin_layers(np.uint8(131), np.int8(-20)), resolve_target("local-task")
    recipe = default_recipes(target, "onnx")[0]._replace(machine=MACHINES[machine])
    program = srt.load(build(source, target, recipe=recipe))
    for feed, expected in cases:
        for at, (ours, theirs) in enumerate(zip(program(**feed), expected, strict=True)):
            np.testing.assert_array_equal(ours.numpy(), theirs, f"result {at}")


@pytest.mark.slow
@pytest.mark.parametrize("chip", arm.CHIPS)
def test_thin_layers_on_arm(chip, tmp_path):
    source, cases = thin_layers(np.uint8(131))
    flags = [f"--iree-hal-dump-executable-binaries-to={tmp_path}"]
    vmfb = srt.compile(onnx.load_from_string(source), f"cpu:{chip}", flags=flags, check=False)
    assert arm.multiplies_in_bytes(tmp_path, chip)
    for feed, expected in cases:
        for at, ours in enumerate(arm.run(vmfb, chip, feed.values(), len(expected), tmp_path)):
            np.testing.assert_array_equal(ours, expected[at], f"result {at}")


@pytest.mark.slow
def test_dynamic_quantisation_on_arm(tmp_path):
    (path, exact, feeds), chip = quantized("dynamic unsigned", tmp_path), "neoverse-v1"
    vmfb = srt.compile(path, f"cpu:{chip}", flags=[f"--iree-hal-dump-executable-binaries-to={tmp_path}"], check=False)
    assert arm.multiplies_in_bytes(tmp_path, chip)
    for feed in feeds:
        theirs, truth = (reference(each).run(None, feed)[0] for each in (path, exact))
        (ours,) = arm.run(vmfb, chip, feed.values(), 1, tmp_path)
        assert np.linalg.norm(ours - theirs) < 0.3 * np.linalg.norm(theirs - truth)


@pytest.mark.slow
def test_bf16_is_used_only_when_asked_for_and_stays_close(tmp_path):
    (_, path, feeds), target = quantized("dynamic", tmp_path), resolve_target("local-task")
    spelled_out = Machine(16, 32, instructions=Instructions(dot_bf16=SPELLED_OUT), rounds=True)
    program = srt.load(build(path, target, recipe=default_recipes(target, "onnx")[0]._replace(machine=spelled_out)))
    asked = srt.load(vmfb := srt.compile(path, precision="bf16"))
    assert (made(vmfb).recipe, made(vmfb).verdict) == ("kernels", "match")
    for feed in feeds:
        truth = reference(path).run(None, feed)[0]
        errors = [np.linalg.norm(each(**feed).numpy() - truth) / np.linalg.norm(truth) for each in (program, asked)]
        assert errors[0] > 1e-4 and max(errors) < 0.02
    for precision, count in ((None, None), ("bf16", 4)):
        built = made(srt.compile(path, "cpu:znver4", precision=precision))
        assert (built.recipe, built.kernels.get("elementwise")) == ("kernels", count)
    with pytest.raises(srt.ArgumentError, match='precision must be "bf16" or None'):
        srt.load(path, precision="fp16")


@pytest.mark.slow
@pytest.mark.parametrize("instructions", ["avx512vnni", "avx512bf16"])
def test_a_cpu_without_the_instructions_refuses_the_file(instructions, tmp_path, monkeypatch):
    eight_bits, exact, _ = quantized("QDQ", tmp_path)
    source, precision = (exact, "bf16") if "bf16" in instructions else (eight_bits, None)
    vmfb = srt.compile(source, "cpu:znver4", precision=precision)
    if cpu.host_architecture() != "x86_64":
        pytest.skip("the file is refused for its architecture")
    monkeypatch.setattr(cpu, "_host_features", lambda: {instructions: False})
    with pytest.raises(srt.LoadError, match=f"features that this one lacks: {instructions}"):
        srt.load(vmfb, "local-task")


def test_whole_numbers_are_found_in_floats_and_in_nothing_else():
    random = np.random.default_rng(0)
    levels, scales = random.integers(-128, 128, (300, 5)), random.random(5, np.float32)
    levels[:, 4] = 0
    found, steps = weight_levels(floats := levels.astype(np.float32) * scales)
    assert found.dtype == np.int8 and (found == levels).all()
    np.testing.assert_allclose(steps[:4], scales[:4], rtol=1e-6)
    assert weight_levels((levels + 100).astype(np.float32) * scales)[0].dtype == np.int16
    assert (weight_levels(np.float32([[127, 3], [40, -10], [-13, 7]]) / 7)[0] == [[127, 3], [40, -10], [-13, 7]]).all()
    floats[0, 0] += scales[0] / 300
    assert weight_levels(floats) is None and weight_levels(random.standard_normal((64, 3), np.float32)) is None

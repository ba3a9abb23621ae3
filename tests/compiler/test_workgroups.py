"""The schedules in which a GPU's threads work together, against ONNX Runtime, at sizes that divide nothing."""

import os
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from amd_matrices import LAYOUTS, spelled_out
from onnx import TensorProto

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver.flags import BF16
from shortrt.compiler.driver.recipes import default_recipes
from shortrt.hal.device import backend_of
from shortrt.tools.origins import read_origins

from onnx_support import MS, Net, agree
from support import check_shaders

pytestmark = pytest.mark.needs_compiler


def best(gpu, *flags, **changes):
    recipe = default_recipes(resolve_target(gpu), "onnx", flags)[0]
    groups = recipe.machine.workgroups._replace(**changes)
    return recipe._replace(machine=recipe.machine._replace(workgroups=groups))


def kinds(gpu, net, outputs, *sizes, recipe=None, **options):
    """How many dispatches of each kind give ONNX Runtime's values."""
    vmfb = agree(net, outputs, *(sizes or [{}]), device=gpu, recipe=recipe or best(gpu), **options)
    if gpu.uri.startswith("vulkan") and os.environ.get("SHORTRT_VULKAN_TOOLS"):
        check_shaders(vmfb)
    return Counter(each["name"].rpartition("_")[0] for each in read_origins(vmfb)["dispatches"])


def in_bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def test_products_with_any_rows_and_what_follows_them(gpu):
    net = Net()
    x, wide = net.input("n", 37), net.input(2, "n", 96)
    outputs = [
        net.Gelu(net.Add(net.MatMul(x, net.weights(37, 70)), net.weights(70))),
        net.Gemm(x, net.weights(9, 37), net.weights(9), transB=1),
        net.Mul(net.Sigmoid(net.MatMul(wide, net.weights(96, 40))), net.MatMul(wide, net.weights(96, 40))),
        net.MatMul(net.Transpose(wide, perm=[0, 2, 1]), net.input(2, "n", 20)),
    ]
    assert kinds(gpu, net, outputs, {"n": 1}, {"n": 131}, {"n": 0})["product"] == 4


def test_the_largest_tiles_and_a_long_depth(gpu):
    net = Net()
    outputs = [
        net.MatMul(net.input(1400, 20), net.weights(20, 1300)),
        net.Relu(net.MatMul(net.input(17, 2500), net.weights(2500, 33) / 50)),
    ]
    assert kinds(gpu, net, outputs) == {"product": 2, "reduce": 1}


def test_dynamic_products_on_either_side_of_the_change_to_larger_tiles(gpu):
    net = Net()
    x = net.input("m", "k")
    outputs = [net.Relu(net.MatMul(x, net.input("k", "n"))), net.MatMul(net.input("m", 24), net.weights(24, 520))]
    sizes = [
        dict(zip("mkn", each, strict=True)) for each in ((707, 24, 584), (707, 23, 584), (707, 8, 581), (70, 8, 8))
    ]
    assert kinds(gpu, net, outputs, *sizes)["product"] == 2


def test_a_nan_stays_in_its_row_and_column(gpu):
    def poisoned(*shape):
        x = np.ones(shape, np.float32)
        x[-1, -1] = np.nan
        return lambda: x

    net = Net()
    a, b = net.input(20, 21), net.input(21, 22)
    kinds(gpu, net, [net.MatMul(a, b)], **{a: poisoned(20, 21), b: poisoned(21, 22)})


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_products_of_other_types(gpu, dtype):
    net = Net()
    a, b = net.input(70, 33, dtype=dtype), net.input(33, 66, dtype=dtype)
    given = {a: lambda: net.random.normal(0, 99, (70, 33)), b: lambda: net.random.normal(0, 99, (33, 66))}
    assert kinds(gpu, net, [net.MatMul(a, b)], tolerance=1e-10, **given) == {"product": 1}


def test_convolutions_are_products(gpu):
    net = Net()
    x = net.input("n", 8, "h", 20)
    outputs = [
        net.Relu(net.Conv(x, net.weights(9, 8, 3, 3), net.weights(9), pads=[1, 1, 1, 1])),
        net.Conv(x, net.weights(40, 8, 1, 1)),
        net.Conv(x, net.weights(16, 4, 3, 2), group=2, strides=[2, 3], dilations=[1, 2], pads=[0, 1, 2, 0]),
    ]
    assert kinds(gpu, net, outputs, {"n": 1, "h": 3}, {"n": 3, "h": 11}) == {"product": 3}


@pytest.mark.parametrize("rows", [1, "n"])
def test_weights_in_blocks_stay_packed(gpu, rows):
    net, outputs = Net(), []
    for bits, block, length, has_zeros in (
        (4, 32, 512, False),
        (4, 16, 40, True),
        (8, 64, 128, True),
        (2, 64, 64, False),
    ):
        blocks, sizes = -(-length // block), {"K": length, "N": 200, "bits": bits, "block_size": block}
        levels = net.random.integers(0, 256, (200, blocks, block * bits // 8), np.uint8)
        zeros = [net.random.integers(0, 256, (200, -(-blocks * bits // 8)), np.uint8)] * has_zeros
        scales = net.weights(200, blocks) / 2**bits
        outputs.append(net.MatMulNBits(net.input(rows, length), levels, scales, *zeros, domain=MS, **sizes))
    vmfb = agree(net, outputs, {"n": 1}, {"n": 35}, device=gpu, recipe=best(gpu))
    assert len(read_origins(vmfb)["dispatches"]) == 4
    assert vmfb.stat().st_size < 200 * 512 * 4


def test_weights_with_a_scale_for_each_column_stay_bytes(gpu):
    net = Net()
    levels, zeros = (net.random.integers(-128, 128, shape, np.int8) for shape in ((203, 500), 500))
    weights = net.DequantizeLinear(levels, net.weights(500) / 999, zeros)
    vmfb = agree(net, [net.MatMul(net.input("n", 203), weights)], {"n": 9}, device=gpu, recipe=best(gpu))
    assert vmfb.stat().st_size < 2 * levels.size


def test_workgroups_beyond_the_device_are_refused(gpu, monkeypatch):
    if not gpu.uri.startswith("vulkan"):
        pytest.skip("the other drivers refuse such kernels themselves")
    net = Net()
    vmfb = agree(net, [net.Transpose(net.input(40, 40))], {}, device=gpu, recipe=best(gpu, threads=256))
    for limits, words in (((128, 1 << 14), "256 threads"), ((256, 4096), "4,224 bytes of shared memory")):
        monkeypatch.setattr(backend_of(gpu), "workgroup", limits)
        with pytest.raises(srt.LoadError, match=words):
            srt.load(vmfb, gpu)


def test_a_norm_or_a_softmax_is_one_dispatch(gpu):
    net = Net()
    x, image = net.input("n", 772), net.input(2, 70, 5, "n")
    outputs = [net.LayerNormalization(x, net.weights(772), net.weights(772)), net.Softmax(x)]
    outputs += [net.Softmax(image, axis=1), net.LogSoftmax(net.input("n", 3)), net.Softmax(net.input(3, 3001))]
    assert kinds(gpu, net, outputs, {"n": 1}, {"n": 37}) == {"reduce": 5}


def test_reductions_of_every_type_along_any_axis(gpu):
    net, outputs = Net(), []
    x = net.input("a", "b", 66)
    for to in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.INT8):
        y = net.Cast(net.Mul(x, 30.0), to=to)
        outputs += [net.ReduceMax(y, [0]), net.ReduceMin(y, [1, 2])]
    outputs += [net.ReduceMean(x, [0, 2]), net.ArgMax(x, axis=2), net.MatMul(net.input(1, 900), net.weights(900, 50))]
    kinds(gpu, net, outputs, {"a": 1, "b": 1}, {"a": 75, "b": 9})


def test_transposes_pass_through_shared_memory(gpu):
    net = Net()
    x, flags = net.input(3, "a", 45), net.input(3, "a", 45, dtype=bool)
    turned = net.Where(net.Transpose(flags, perm=[0, 2, 1]), net.Transpose(x, perm=[0, 2, 1]), net.input(45, "a"))
    assert kinds(gpu, net, [turned, net.Transpose(x, perm=[2, 0, 1])], {"a": 1}, {"a": 70}, tolerance=0) == {"map": 2}


def attend(net, query, key, value, mask=None, scale=0.2):
    scores = net.Mul(net.MatMul(query, net.Transpose(key, perm=[0, 1, 3, 2])), scale)
    return net.MatMul(net.Softmax(net.Add(scores, mask) if mask else scores), value)


def test_attention_for_a_prompt_and_for_a_step(gpu):
    def mask(q, k):
        """One query has no key at all, and one has only keys with the least float."""
        x = np.where(np.arange(k) <= np.arange(k - q, k)[:, None], 0, -np.inf)
        x[1:2], x[2:3] = -np.inf, np.finfo(np.float32).min
        return x

    net = Net()
    key, value = (net.input(2, 1, "k", width) for width in (24, 37))
    result = attend(net, net.input(2, 3, "q", 24), key, value, given := net.input("q", "k"))
    sizes = {"q": 1, "k": 700}, {"q": 70, "k": 101}, {"q": 3, "k": 5000}, {"q": 2, "k": 0}
    assert kinds(gpu, net, [result], *sizes, **{given: mask}) == {"attention": 1, "attention_merge": 1}


def test_attention_with_long_heads_or_scores_from_elsewhere(gpu):
    net = Net()
    outputs = [
        attend(net, net.input(1, 2, 20, 700), net.input(1, 2, 9, 700), net.input(1, 2, 9, 150)),
        net.MatMul(net.Softmax(net.input(50, 70)), net.input(3, 70, 1)),
    ]
    assert kinds(gpu, net, outputs) == {"attention": 2}


def encoder_layer(net, x, width=64, heads=4):
    def dense(x, depth, columns):
        return net.Add(net.MatMul(x, net.weights(columns, depth).T), net.weights(columns))

    def split(x):
        return net.Transpose(net.Reshape(dense(x, width, width), [0, 0, heads, -1]), perm=[0, 2, 1, 3])

    mixed = net.Transpose(attend(net, split(x), split(x), split(x)), perm=[0, 2, 1, 3])
    x = net.Add(x, dense(net.Reshape(mixed, [0, 0, width]), width, width))
    x = net.LayerNormalization(x, net.weights(width), net.weights(width))
    x = net.Add(x, dense(net.Gelu(dense(x, width, 4 * width)), 4 * width, width))
    return net.LayerNormalization(x, net.weights(width), net.weights(width))


@pytest.mark.parametrize("limits", [{}, {"threads": 128, "shared_bytes": 16 << 10, "subgroup": 0, "widest": 0}])
def test_an_encoder_layer_takes_seven_dispatches(gpu, limits):
    net = Net()
    found = kinds(gpu, net, [encoder_layer(net, net.input("b", 45, 64))], {"b": 2}, recipe=best(gpu, **limits))
    assert found == {"product": 4, "attention": 1, "reduce": 2}


def with_matrices(gpu, chip, *flags):
    return best(gpu, *flags, matrix=spelled_out(chip), subgroup=0, shared_bytes=15 << 10) if chip else best(gpu, *flags)


@pytest.mark.parametrize("chip", [None, *LAYOUTS])
def test_bf16_is_exact_where_the_factors_fit_it(gpu, chip):
    net = Net()
    x, image = net.input("n", 72), net.input(1, 5, 7, 9)
    outputs = [
        net.Add(net.MatMul(x, in_bf16(net.weights(72, 50))), net.weights(50)),
        net.Conv(image, in_bf16(net.weights(20, 5, 3, 3)), pads=[1, 1, 1, 1]),
    ]
    given = {x: lambda n: in_bf16(net.weights(n, 72)), image: lambda n: in_bf16(net.weights(1, 5, 7, 9))}
    kinds(gpu, net, outputs, {"n": 67}, recipe=with_matrices(gpu, chip, BF16), tolerance=1e-5, **given)


@pytest.mark.parametrize("chip", [None, *LAYOUTS])
def test_attention_in_float16(gpu, chip):
    net = Net()
    given = [net.input(1, 2, count, 32, dtype=np.float16) for count in (35, 75, 75)]
    result = attend(net, *given, scale=np.float16(0.2))
    assert kinds(gpu, net, [result], recipe=with_matrices(gpu, chip), tolerance=4e-3)["attention"] == 1


@pytest.mark.parametrize("chip", [None, *LAYOUTS])
def test_sums_within_a_float16_operator_may_exceed_its_range(gpu, chip):
    net = Net()
    q, k, v = (net.input(1, 40, 64, dtype=np.float16) for _ in range(3))
    x = net.input(9, 64, dtype=np.float16)
    outputs = [net.MultiHeadAttention(q, k, v, num_heads=1, domain=MS), net.Gemm(x, x, alpha=1 / 64, transB=1)]
    given = {name: lambda: net.weights(1, 40, 64) + 40 for name in (q, k)} | {x: lambda: np.full((9, 64), 40)}
    assert kinds(gpu, net, outputs, recipe=with_matrices(gpu, chip), tolerance=1e-2, **given)["attention"] == 1


@pytest.mark.parametrize("chip", ["cuda:sm_70", "cuda:sm_75", "cuda:sm_120", "hip:gfx908", "hip:gfx90a", "hip:gfx1201"])
def test_each_kind_of_chip_takes_its_schedules(chip):
    net, target = Net(), resolve_target(chip)
    halves = net.MatMul(net.input(40, 40, dtype=np.float16), net.weights(40, 40).astype(np.float16))
    floats = net.Softmax(net.MatMul(net.input(40, 40), net.weights(40, 400)))
    source = net.model([net.Cast(halves, to=TensorProto.FLOAT), floats]).SerializeToString()
    vmfb = build(source, target, flags=[BF16], recipe=default_recipes(target, "onnx", [BF16])[0])
    assert len(read_origins(vmfb)["dispatches"]) == 3


def test_square_roots_on_cuda_are_not_estimates():
    """The stand-in computes both alike, so only the code can tell."""
    net, target = Net(), resolve_target("cuda:sm_90")
    source = net.model([net.Sqrt(net.input("n"))]).SerializeToString()
    vmfb = build(source, target, recipe=default_recipes(target, "onnx", [])[0]).read_bytes()
    assert b"sqrt.rn.f32" in vmfb and b"sqrt.approx" not in vmfb

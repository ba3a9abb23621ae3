"""ONNX's weights in blocks stay packed, and give ONNX Runtime's values."""

import arm
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import shortrt as srt
from shortrt.formats.vmfb.cpu import has_feature

from onnx_support import MS, Net, agree, made, reference

pytestmark = pytest.mark.needs_compiler
COLUMNS = 75
# The bits, the block, the length of a row, the type that holds the scales, and that of the zero points.
KINDS = [
    (4, 32, 96, np.float16, None),
    (4, 16, 40, np.float32, np.uint8),
    (4, 128, 320, ml_dtypes.bfloat16, np.float32),
    (8, 64, 128, np.float32, np.uint8),
    (8, 16, 64, np.float16, None),
    (2, 256, 256, np.float32, None),
]


def product(net, x, bits, block, length, scale_type, zero_type, columns=COLUMNS, **options):
    random, blocks = net.random, -(-length // block)
    levels = random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8)
    scales = (net.weights(columns, blocks) / 2**bits / block**0.5).astype(scale_type).astype(np.float32)
    zeros = {
        None: "",
        np.uint8: random.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8),
        np.float32: random.random((columns, blocks), np.float32) * 2**bits,
    }[zero_type]
    sizes = {"K": length, "N": columns, "bits": bits, "block_size": block}
    return net.MatMulNBits(x, levels, scales, zeros, "", net.weights(columns), domain=MS, **sizes, **options)


def source_of(net, outputs):
    inputs = [helper.make_tensor_value_info(name, 1, shape) for name, (shape, _) in net.inputs.items()]
    results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
    graph = helper.make_graph(net.nodes, "products", inputs, results, net.constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MS, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def each_kind(level, rows="n"):
    net = Net()
    outputs = [net.Relu(product(net, net.input(1, rows, kind[2]), *kind, accuracy_level=level)) for kind in KINDS]
    return source_of(net, outputs)


def cases(level, counts):
    """Arguments and their exact results. Where rows may be rounded, they are ones that 8 bits hold."""
    peer, random = reference(each_kind(level=0)), np.random.default_rng(0)
    for count in counts:
        arguments = [random.standard_normal((1, count, kind[2]), np.float32) for kind in KINDS]
        for x in arguments if level == 4 else ():
            x[:] = random.choice(np.float32([-127, -126, -3, 0, 50, 127, 127]), x.shape) / 64
            x[..., ::32] = 127 / 64
        yield arguments, peer.run(None, {each.name: x for each, x in zip(peer.get_inputs(), arguments, strict=True)})


def assert_close(results, expected):
    for kind, ours, theirs in zip(KINDS, results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=0, atol=2e-5, err_msg=str(kind))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "rows", "chip"), [(0, "n", "host"), (4, "n", "host"), (4, 1, "host"), (4, "n", "x86-64-v3")]
)
def test_each_kind_of_block(level, rows, chip):
    if chip != "host" and not has_feature("avx2"):
        pytest.skip("this CPU lacks AVX2")
    vmfb = srt.compile(onnx.load_from_string(each_kind(level, rows)), f"cpu:{chip}", check=False)
    assert made(vmfb).kernels["projection"] == len(KINDS)
    program = srt.load(vmfb, "local-task")
    for arguments, expected in cases(level, (1, 3, 71) if rows == "n" else (1,)):
        assert_close([y.numpy() for y in program(*arguments)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("chip", arm.CHIPS)
def test_each_kind_of_block_on_arm(chip, tmp_path):
    flags = [f"--iree-hal-dump-executable-binaries-to={tmp_path}"]
    vmfb = srt.compile(onnx.load_from_string(each_kind(level=4)), f"cpu:{chip}", flags=flags, check=False)
    assert arm.multiplies_in_bytes(tmp_path, chip)
    for arguments, expected in cases(4, (1, 35)):
        assert_close(arm.run(vmfb, chip, arguments, len(KINDS), tmp_path), expected)


@pytest.mark.slow
def test_a_large_model_stays_small_and_passes_its_check(tmp_path):
    """The check allows for the rounding of rows, which ONNX Runtime does not do with weights that are mapped."""
    net = Net()
    x = net.input("n", 1024)
    for _ in range(2):
        x = product(net, x, 4, 32, 1024, np.float16, None, columns=1024, accuracy_level=4)
    onnx.save(onnx.load_from_string(source_of(net, [x])), path := tmp_path / "model.onnx", save_as_external_data=True)
    vmfb = srt.compile(path)
    assert (made(vmfb).recipe, made(vmfb).verdict) == ("kernels", "match")
    assert vmfb.stat().st_size < 2 * 1024 * 1024 * 0.65


@pytest.mark.slow
def test_dequantised_factors_and_gathered_rows():
    net, outputs = Net(), []
    x, ids, random = net.input("n", 80), net.input("n", 2, dtype=np.int64), net.random
    for element, block in ((ml_dtypes.int4, 32), (ml_dtypes.uint4, 48), (np.int8, 20)):
        limits, shape = ml_dtypes.iinfo(element), (-(-80 // block), 9)
        levels, zeros = (random.integers(limits.min, limits.max + 1, each).astype(element) for each in ((80, 9), shape))
        weights = net.DequantizeLinear(levels, net.weights(*shape) / 8, zeros, axis=0, block_size=block)
        outputs.append(net.MatMul(x, weights))
    table, zeros = (random.integers(-8, 8, each).astype(ml_dtypes.int4) for each in ((11, 41), (11, 3)))
    outputs.append(net.GatherBlockQuantized(table, ids, net.weights(11, 3), zeros, block_size=16, domain=MS))
    outputs.append(net.GatherBlockQuantized(table, ids, net.weights(11, 3), block_size=16, gather_axis=1, domain=MS))
    pairs = random.integers(0, 256, (11, 32), np.uint8)
    outputs.append(net.GatherBlockQuantized(pairs, ids, net.weights(11, 2), block_size=32, domain=MS))
    eighths = net.weights(11, 41).astype(ml_dtypes.float8_e4m3fn)
    outputs.append(net.GatherBlockQuantized(eighths, ids, net.weights(11, 3), block_size=16, domain=MS))
    halves = net.Cast(x, to=onnx.TensorProto.FLOAT16)
    given = random.integers(0, 256, (9, 5, 8), np.uint8), np.float16(net.weights(9, 5) / 64)
    outputs.append(net.MatMulNBits(halves, *given, K=80, N=9, bits=4, block_size=16, domain=MS))
    places = {ids: lambda n: np.arange(2 * n).reshape(n, 2) % 22 - 11}
    agree(net, outputs, {"n": 1}, {"n": 12}, opset=21, tolerance=1e-3, **places)

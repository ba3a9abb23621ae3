"""Each way in which a CPU's kernel orders its loops and moves its vectors, at sizes that divide nothing."""

import json
import zipfile

import numpy as np
import onnx
import pytest

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.formats.vmfb.cpu import has_feature
from shortrt.tools.origins import read_origins

from onnx_support import assert_agrees, floats, parse, reference

# For x[a, b, 3] and w[a, b].
STEPS = {
    "turned": "Transpose<perm = [1, 0]>(w)",
    "planes": "Transpose<perm = [2, 0, 1]>(x)",
    "interleaved": "Transpose<perm = [1, 2, 0]>(planes)",
    "rising": "Greater(w, half)",
    "turned_flags": "Transpose(rising)",
    "backwards": "Slice(w, last, far, second, last)",
    "thirds": "Slice(w, first, end, second, three)",
    "padded": "Pad(w, widths, half)",
    "mirrored": 'Pad<mode = "reflect">(w, widths)',
    "joined": "Concat<axis = 1>(w, backwards, thirds)",
    "pieces": "Concat<axis = 0>(w, w, backwards, w, backwards)",
    "flat": "Reshape(turned, last)",
    "regrouped": "Reshape(flat, shape)",
    "shifted": "Add(regrouped, w)",
    **{f"softmax{axis}": f"Softmax<axis = {axis}>(x)" for axis in range(3)},
    "logarithms": "LogSoftmax(w)",
    "down": "ReduceSum(w, first)",
    "around": "ReduceMax(x, ends)",
    "winner": "ArgMax<axis = 1>(w)",
    "along": "CumSum(w, one)",
    "across": "CumSum(x, zero)",
    "picked": "GatherElements<axis = 1>(w, winner)",
    "added": 'ScatterElements<axis = 1, reduction = "add">(w, winner, picked)',
    "image": "Unsqueeze(planes, first)",
    "pooled": "MaxPool<kernel_shape = [5, 3], strides = [1, 2], pads = [2, 1, 2, 1]>(image)",
    "averaged": "AveragePool<kernel_shape = [3, 181], pads = [1, 90, 1, 90]>(image)",
}
CONSTANTS = {
    **{"zero": 0, "one": 1, "half": np.float32(0.5), "first": [0], "second": [1], "three": [3], "last": [-1]},
    **{"end": [2**62], "far": [-(2**62)], "ends": [0, 2], "widths": [1, 2, 0, 3]},
}
TYPES = {"rising": "bool", "turned_flags": "bool", "winner": "int64"}


def everything(a, b):
    results = ", ".join(f"{TYPES.get(name, 'float')}[] {name}" for name in STEPS)
    nodes = " ".join(f"{name} = {step}" for name, step in STEPS.items())
    return parse(
        f"(float[{a}, {b}, 3] x, float[{a}, {b}] w) => ({results}) {{ shape = Shape(w) {nodes} }}", **CONSTANTS
    )


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["host", "x86-64-v3", "x86-64"])
@pytest.mark.parametrize("axes", [(37, 83), ("a", "b")], ids=["fixed", "dynamic"])
def test_every_schedule_agrees_with_onnx_runtime(chip, axes):
    if chip != "host" and not has_feature("avx2"):
        pytest.skip("this CPU cannot run that code")
    source = everything(*axes).SerializeToString()
    program, peer = srt.load(build(source, resolve_target(f"cpu:{chip}")), "local-task"), reference(source)
    for a, b in [(37, 83)] if axes == (37, 83) else [(37, 83), (2, 4), (130, 256)]:
        feed = {"x": floats(a, b, 3), "w": floats(a, b)}
        for name, ours, theirs in zip(STEPS, program(**feed), peer.run(None, feed), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=2e-5, err_msg=name, strict=True)


def compiled(model):
    return build(model.SerializeToString(), resolve_target("local-task"))


def test_a_softmax_and_the_maps_around_it_are_one_kernel():
    nodes = "t = Transpose(x) s = Add(t, b) p = Softmax(s) y = Mul(p, b)"
    model = parse(f"(float[40, n] x, float[40] b) => (float[n, 40] y) {{ {nodes} }}")
    assert_agrees(model, [floats(40, 9), floats(40)], device="local-task")
    (dispatch,) = read_origins(compiled(model))["dispatches"]
    assert [node.split()[0] for node in dispatch["nodes"]] == ["Transpose", "Add", "Softmax", "Mul"]


def test_the_slices_of_a_tensor_share_their_code():
    model = parse(
        "(float[4, 32] x) => (float[] a, float[] b, float[] c, float[] d) { a, b, c, d = Split<num_outputs = 4>(x) }"
    )
    assert_agrees(model, [floats(4, 32)], device="local-task")
    assert len({dispatch["name"] for dispatch in read_origins(compiled(model))["dispatches"][1:]}) == 1


def test_a_bad_index_is_a_fault_even_if_every_index_would_give_the_same():
    model = parse("(int64[2] ids) => (float[2] y) { y = Gather(table, ids) }", table=np.float32([7]))
    program = assert_agrees(model, [[0, -1]], device="local-task")
    with pytest.raises(srt.ArgumentError, match="an index is out of range in Gather"):
        program([0, 1]).numpy()


def test_a_convolution_takes_weights_of_dynamic_sizes():
    model = parse("(float[1, 2, 9] x, float[m, 2, k] w) => (float[] y) { y = Conv(x, w) }")
    assert_agrees(model, [floats(1, 2, 9), floats(3, 2, 4)], [floats(1, 2, 9), floats(5, 2, 1)], device="local-task")


@pytest.mark.parametrize("external", [False, True])
def test_mapped_weights_reach_a_sound_archive(tmp_path, external):
    weights = {"w": floats(200, 130), "v": floats(200, 130)[::-1].copy()}
    nodes = "a = MatMul(x, w) y = Gemm<transB = 1>(a, v)"
    model, x = parse(f"(float[n, 200] x) => (float[n, 200] y) {{ {nodes} }}", **weights), floats(3, 200)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=external)
    vmfb = srt.compile(path, "local-task")
    np.testing.assert_allclose(srt.load(vmfb, "local-task")(x).numpy(), x @ weights["w"] @ weights["v"].T, atol=2e-3)
    with zipfile.ZipFile(vmfb) as archive:
        assert archive.testzip() is None
        assert json.loads(archive.comment.removeprefix(b"shortrt.build"))["verdict"] == "match"

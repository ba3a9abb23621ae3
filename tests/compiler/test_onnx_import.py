"""Reading ONNX files: old opsets, external data, names, shapes, and files that are not what they should be."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver.recipes import Recipe, default_recipes
from shortrt.compiler.frontends.onnx.external import source_files
from shortrt.compiler.frontends.onnx.importing import import_onnx
from shortrt.compiler.graph.core import Options

pytestmark = pytest.mark.needs_compiler

RANDOM = np.random.default_rng(0)
TABLE, WEIGHTS = RANDOM.standard_normal((2, 40, 40), np.float32)


def make(graph, opset=17, ir_version=8, functions="", **constants):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}{""", "local": 1""" * bool(functions)}]>'
    model = onnx.parser.parse_model(f"{header} {graph} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def old_model():
    """As exporters wrote them in 2018: weights among the inputs, axes as attributes, a Softmax that flattens."""
    graph = """old (int64[batch, length] ids, float[batch] unused, float[40, 40] table, float[40, 40] weights)
                => (float[batch, 1, length, 40] last, float[batch, length, 40] both) {
        rows = Gather(table, ids)
        product = MatMul(rows, weights)
        softmax = Softmax<axis = 2>(product)
        last = Unsqueeze<axes = [1]>(softmax)
        both = Softmax<axis = 1>(product)
    }"""
    return make(graph, opset=9, ir_version=3, table=TABLE, weights=WEIGHTS / 8)


def save_apart(folder):
    path = folder / "model.onnx"
    onnx.save(old_model(), path, save_as_external_data=True, location="weights.bin")
    return path


def test_an_old_model_with_linked_external_data(device, tmp_path):
    path = save_apart(tmp_path)
    (tmp_path / "weights.bin").rename(tmp_path / "blob")
    (tmp_path / "weights.bin").symlink_to("blob")
    program = srt.load(path, device, shapes={"ids": (2, 3)})
    assert str(program.main.signature) == (
        "main(ids: int64[2, 3], unused: float32[2]) -> (last: float32[2, 1, 3, 40], both: float32[2, 3, 40])"
    )
    feed = {"unused": np.zeros(2, np.float32), "ids": np.array([[0, 39, 7], [-1, -40, 3]])}
    expected = onnxruntime.InferenceSession(old_model().SerializeToString()).run(None, feed)
    for result, wanted in zip(program(**feed), expected, strict=True):
        np.testing.assert_allclose(result.numpy(), wanted, atol=1e-6)


def test_functions_branches_gathers_and_quantised_products():
    graph = """g (float[n, 40] x, bool flag, int32[2, 3] at) => (float[n, 40] y, float[2, 3] picked, float[n, 40] q) {
        product = MatMul(x, weights)
        active = Relu(product)
        y = If(flag) <
            then_branch = a () => (float[n, 40] a) { a = Neg(product) },
            else_branch = b () => (float[n, 40] b) { b = Neg(active) }>
        doubled = local.Twice(x)
        picked = GatherElements(doubled, at)
        bytes, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(bytes, small, zero, zeros)
        q = Cast<to = 1>(sums)
    }"""
    twice = '<domain: "local", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }'
    small, zeros = RANDOM.integers(0, 256, (40, 40), np.uint8), RANDOM.integers(0, 256, 40, np.uint8)
    source = make(graph, functions=twice, weights=WEIGHTS, small=small, zeros=zeros).SerializeToString()
    program, peer = srt.loads(source), onnxruntime.InferenceSession(source)
    for flag in (True, False):
        feed = {"x": TABLE[:5], "flag": np.array(flag), "at": np.int32([[0, 4, -1], [2, -5, 1]])}
        for result, wanted in zip(program(**feed), peer.run(None, feed), strict=True):
            np.testing.assert_allclose(result.numpy(), wanted, atol=1e-5)


def test_products_of_widened_operands(device, run_on, tmp_path):
    graph = """g (int8[128, 384] x, float[384, 384] w, float[128, 384] y, int8[384, 384] q)
                => (float[128, 384] left, float[128, 384] right) <float scale = {0.5}, int8 zero = {1}> {
        wide = Cast<to = 1>(x)
        scaled = Mul(scale, wide)
        left = MatMul(scaled, w)
        weights = DequantizeLinear(q, scale, zero)
        right = Gemm<transB = 1>(y, weights)
    }"""
    onnx.save(make(graph), tmp_path / "model.onnx")
    run_on(f"""
        x, w, y, q = (np.random.default_rng(n).integers(-9, 9, (n, 384), np.int8) for n in (128, 384, 128, 384))
        w, y = w.astype(np.float32), y.astype(np.float32)
        left, right = srt.load({str(tmp_path / "model.onnx")!r}, device)(x, w, y, q)
        assert srt.compare(left, x / 2 @ w) and srt.compare(right, y @ (q.T - 1) / 2)
    """)


def test_sizes_that_follow_from_values():
    graph = """g (float[2, 8] x, int64[2] sizes, int64[1] axes)
                => (float[2, 1] a, float[2, 7] b, float[2, 1] sum, float[2, 3] c, float[2, 3] d, float[2, 2] e) {
        a, b = Split<axis = 1>(x, sizes)
        sum = ReduceSum(x, axes)
        c, d, e = Split<axis = 1, num_outputs = 3>(x)
    }"""
    x = TABLE[:2, :8]
    results = srt.loads(make(graph, opset=18).SerializeToString())(x, [1, 7], [1])
    expected = [*np.split(x, [1], axis=1), x.sum(axis=1, keepdims=True), *np.split(x, [3, 6], axis=1)]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.numpy(), wanted, atol=1e-6, strict=True)


def test_a_split_of_dynamic_sizes():
    graph = "g (float[n] x, int64[2] sizes) => (float[?] a, float[?] b) { a, b = Split(x, sizes) }"
    a, b = srt.loads(make(graph).SerializeToString())([1, 2, 3, 4], [1, 3])
    assert (a.numpy().tolist(), b.numpy().tolist()) == ([1], [2, 3, 4])


def test_axes_that_are_known_only_at_run_time_are_refused():
    graph = "g (float[n, 3] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }"
    with pytest.raises(srt.CompileError, match="only at run time is not supported, in the node 'ReduceSum y'"):
        import_onnx(make(graph).SerializeToString(), None, Options())


def recurrence(operator, options="", more="", **constants):
    """Four steps of a batch of two, with a state of three."""
    rows = 3 * {"LSTM": 4, "GRU": 3, "RNN": 1}[operator]
    graph = f"""g (float[4, 2, 2] x) => (float[4, 1, 2, 3] y, float[1, 2, 3] last) {{
        y, last = {operator}<hidden_size = 3 {options}>(x, w, r, b {more})
    }}"""
    weights = {"w": WEIGHTS[None, :rows, :2], "r": TABLE[None, :rows, :3], "b": TABLE[:1, : 2 * rows]}
    return make(graph, **weights, **constants).SerializeToString()


@pytest.mark.parametrize(
    "model",
    [
        recurrence("GRU", more=", lengths", lengths=np.int32([2, 4])),
        recurrence("LSTM", more=', "", "", "", p', p=TABLE[:1, :9]),
        recurrence("RNN", options=", clip = 0.3"),
    ],
    ids=["lengths", "peepholes", "clip"],
)
def test_no_option_of_a_recurrence_is_dropped(model):
    x = TABLE[0, :16].reshape(4, 2, 2)
    expected = onnxruntime.InferenceSession(model).run(None, {"x": x})
    for result, wanted in zip(srt.loads(model, check=False)(x), expected, strict=True):
        np.testing.assert_allclose(result.numpy(), wanted, atol=1e-5)


def test_an_operator_that_is_unknown_is_named():
    graph = "g (float[2] x) => (float[2] y) { y = local.Mystery(x) }"
    source = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "local": 1]> {graph}').SerializeToString()
    with pytest.raises(srt.CompileError, match="Mystery"):
        build(source, resolve_target("local-task"), recipe=Recipe("plain"))


@pytest.mark.parametrize(
    ("chip", "lanes", "registers"),
    [("x86-64-v2", 4, 16), ("x86-64-v3", 8, 16), ("znver4", 16, 32), ("neoverse-v2", 4, 32)],
)
def test_kernels_follow_the_chip(chip, lanes, registers):
    target = resolve_target(f"cpu:{chip}")
    assert default_recipes(target, "onnx")[0].machine[:2] == (lanes, registers)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["cpu:x86-64", "cpu:x86-64-v3", "cpu:neoverse-v2", "hip:gfx942", "cuda:sm_90"])
def test_the_first_recipe_cross_compiles(chip):
    target = resolve_target(chip)
    recipe = default_recipes(target, "onnx")[0]
    assert build(old_model().SerializeToString(), target, shapes={"ids": (2, 3)}, recipe=recipe).stat().st_size


def test_source_files(tmp_path):
    path = save_apart(tmp_path)
    assert source_files(path) == [path, tmp_path / "weights.bin"]
    onnx.save(old_model(), path)
    assert source_files(path) == [path]
    inner = "g (bool c) => (float[40, 40] y) { y = If(c) <then_branch = a () => (float[40, 40] w) {}> }"
    model = make(inner)
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(TABLE, "w"))
    onnx.save(model, path, save_as_external_data=True, location="inner.bin")
    assert source_files(path) == [path, tmp_path / "inner.bin"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"idz": (1, 2)}, r"no input 'idz'.\nIts inputs are 'ids' \[batch, length\], 'unused' \[batch\]"),
        ({"table": (40, 40)}, "no input 'table'"),
        ({"ids": (8,)}, r"'ids' must be \[batch, length\], but got \[8\]"),
        ({"ids": (2, 3), "unused": (4,)}, "'batch' is 2 in input 'ids', but 4 in 'unused'"),
    ],
)
def test_shapes_that_do_not_fit_the_inputs(shapes, message):
    with pytest.raises(srt.ArgumentError, match=message):
        import_onnx(old_model().SerializeToString(), shapes, Options())


def test_shapes_that_do_not_fit_the_graph():
    source = make("g (float[a, b, 3] x) => (float[a, b, 3] y) { y = Add(x, w) }", w=TABLE[:8, :3]).SerializeToString()
    with pytest.raises(srt.ArgumentError, match=r"must be \[a, b, 3\], but got \[1, 8, 4\]"):
        import_onnx(source, {"x": (1, 8, 4)}, Options())
    with pytest.raises(srt.ArgumentError, match=r"cannot take.*\n.*Add"):
        import_onnx(source, {"x": (1, 9, 3)}, Options())
    assert import_onnx(source, {"x": (1, 8, 3)}, Options())[1].input_names == ["x"]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (float[] x) => (float[] y) { y = Neg(x) }", "how many axes its input 'x' has"),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", "'x' is not a tensor of numbers"),
        ("g (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", "'x' is not a tensor of numbers"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, nowhere) }", "nowhere"),
    ],
)
def test_models_that_cannot_be_imported(graph, message):
    with pytest.raises(srt.CompileError, match=message):
        import_onnx(make(graph).SerializeToString(), None, Options())


def test_damaged_files(tmp_path):
    path, whole = tmp_path / "model.onnx", old_model().SerializeToString()
    for contents in (whole[:2], whole[:100], whole[: len(whole) // 2], whole[:-1], b"<html>Not found</html>"):
        path.write_bytes(contents)
        assert source_files(path) == [path]
        with pytest.raises(srt.CompileError, match=r"model\.onnx is not an ONNX model, or not the whole of one"):
            import_onnx(path, None, Options())


def test_bad_external_data(tmp_path):
    path, data = save_apart(tmp_path), tmp_path / "weights.bin"
    with pytest.raises(srt.CompileError, match="Give its path"):
        import_onnx(path.read_bytes(), None, Options())
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(srt.CompileError, match=r"weights\.bin.*'weights' ends at byte 12800 of its 12796"):
        import_onnx(path, None, Options())
    data.unlink()
    with pytest.raises(srt.CompileError, match=r"weights\.bin.*No such file"):
        srt.load(path)
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../ghts.bin"))
    with pytest.raises(srt.CompileError, match="outside its folder"):
        srt.load(path)

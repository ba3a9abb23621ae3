"""shortrt.onnxruntime against ONNX Runtime itself."""

import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import shortrt as srt
import shortrt.onnxruntime as ort

pytestmark = pytest.mark.needs_compiler
MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20], producer_name: "tests", model_version: 3,
    metadata_props: ["characters": "abc"]>
    pair (float[rows, 2] x, int64[?] counts, float[2] gain) => (float[rows, 2] scaled, int64[?] doubled)
    <float[2] gain = {2, 3}> { scaled = Mul(x, gain)  doubled = Add(counts, counts) }""")
FEED = {"x": np.float32([[1, 2], [3, 4]]), "counts": np.arange(3)}


@pytest.fixture(scope="module")
def sessions():
    return [each.InferenceSession(MODEL.SerializeToString()) for each in (ort, onnxruntime)]


def same(ours, theirs):
    assert [type(each) for each in ours] == [type(each) for each in theirs]
    for mine, other in zip(ours, theirs, strict=True):
        if isinstance(other, list):
            assert mine == [pytest.approx(row, abs=1e-5) for row in other]
        elif other.dtype.kind == "f":
            np.testing.assert_allclose(mine, other, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(mine, other, strict=True)


@pytest.mark.parametrize("names", [None, [], ["doubled"], ["doubled", "scaled"]])
@pytest.mark.parametrize("changes", [{}, {"counts": [5, 6], "x": [[1.0, 0.5]]}, {"gain": np.float32([7, 8])}])
def test_runs(sessions, names, changes):
    same(*(each.run(names, FEED | changes) for each in sessions))


def test_results_are_the_callers_own(sessions):
    kept = [sessions[0].run(None, FEED | {"counts": np.full(3, at)})[1] for at in range(20)]
    kept[0] += 100
    assert [each[0] for each in kept] == [100, *range(2, 40, 2)]


def test_what_a_session_tells(sessions):
    def told(session):
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        facts = {key: getattr(session.get_modelmeta(), key) for key in ort.ModelMetadata.__dataclass_fields__}
        return [[(x.name, x.type, x.shape) for x in each] for each in lists], facts, session.get_providers()

    assert told(sessions[0]) == told(sessions[1])


def test_none_leaves_an_initializer_as_it_is(sessions):
    feed = FEED | {each.name: None for each in sessions[1].get_overridable_initializers()}
    assert len(feed) > len(FEED)
    same(sessions[0].run(None, feed), sessions[1].run(None, FEED))


def test_wrong_calls_are_named(sessions):
    for names, feed, message in (
        (None, {"x": FEED["x"]}, "counts"),
        (None, FEED | {"other": 1}, "no input 'other'"),
        (["other"], FEED, "no output 'other'"),
        (None, FEED | {"x": np.ones((1, 2))}, "float64"),
    ):
        with pytest.raises(ValueError, match=message):
            sessions[0].run(names, feed)
    for holder, name in (
        (ort, "SparseTensor"),
        (sessions[0], "end_profiling"),
        (ort.SessionOptions(), "add_initializer"),
    ):
        with pytest.raises(srt.ArgumentError, match=name):
            getattr(holder, name)
    with pytest.raises(srt.ArgumentError, match="enable_profiling"):
        ort.InferenceSession(MODEL.SerializeToString(), ort.SessionOptions(enable_profiling=True))


def test_options_and_providers(sessions, tmp_path):
    onnx.save(MODEL, path := tmp_path / "pair.onnx")
    (options := ort.SessionOptions()).intra_op_num_threads = 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_free_dimension_override_by_name("rows", 2)
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider"):
        session = ort.InferenceSession(path, options, [("TensorrtExecutionProvider", {}), "CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == [2, 2]
    assert session.run_with_ort_values(None, FEED)[0].array.device is srt.device(workers=3)
    same(session.run(None, FEED), sessions[1].run(None, FEED))


def test_run_async(sessions):
    answers = queue.Queue()
    sessions[0].run_async(None, FEED, lambda *given: answers.put(given), "mine")
    results, *rest = answers.get(timeout=60)
    same(results, sessions[1].run(None, FEED))
    assert rest == ["mine", ""]
    sessions[0].run_async(["other"], FEED, lambda *given: answers.put(given), None)
    assert "no output" in answers.get(timeout=60)[2]


def test_a_binding_feeds_its_results_back(sessions):
    def twice(module, session):
        binding, counts, doubled = session.io_binding(), np.arange(3), np.zeros(3, np.int64)
        binding.bind_ortvalue_input("x", module.OrtValue.ortvalue_from_numpy(FEED["x"]))
        binding.bind_input("counts", "cpu", 0, np.int64, (3,), counts.ctypes.data)
        for _ in range(2):
            binding.clear_binding_outputs()
            binding.bind_output("scaled")
            binding.bind_output("doubled", "cpu", 0, np.int64, (3,), doubled.ctypes.data)
            session.run_with_iobinding(binding)
            binding.bind_ortvalue_input("x", binding.get_outputs()[0])
            counts += 1
        return [*binding.copy_outputs_to_cpu(), doubled]

    same(*map(twice, (ort, onnxruntime), sessions))


def test_an_input_of_any_rank():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> f (float[] x) => (float[] y) { y = Neg(x) }'
    )
    session = ort.InferenceSession(model.SerializeToString())
    for x in (np.ones(2, np.float32), np.ones((1, 3), np.float32)):
        same(session.run(None, {"x": x}), [-x])


@pytest.mark.slow
@pytest.mark.parametrize("labels", [["no", "sí"], ["c", "a", "b"], [7, 3, 5]])
@pytest.mark.parametrize(
    "kind", ["linear_model.LogisticRegression", "ensemble.RandomForestClassifier", "naive_bayes.GaussianNB"]
)
def test_classifiers_give_their_labels(kind, labels):
    import pydoc

    import skl2onnx

    x = np.random.default_rng(0).standard_normal((60, 3), np.float32)
    fitted = pydoc.locate(f"sklearn.{kind}")().fit(x, np.array(labels)[x[:, : len(labels)].argmax(1)])
    model = skl2onnx.to_onnx(fitted, x[:1]).SerializeToString()
    pair = [each.InferenceSession(model) for each in (ort, onnxruntime)]
    same(*(each.run(None, {"X": x}) for each in pair))
    assert len({tuple(output.type for output in each.get_outputs()) for each in pair}) == 1


def test_it_stands_in_for_the_module(run_python, tmp_path):
    onnx.save(MODEL, path := tmp_path / "pair.onnx")
    code = f"""import sys, shortrt.onnxruntime
sys.modules["onnxruntime"] = shortrt.onnxruntime
from onnxruntime import InferenceSession
print(InferenceSession({str(path)!r}).run(["scaled"], {{"x": [[1, 1]], "counts": [1]}})[0].tolist())"""
    assert run_python(code, timeout=300, env={"SHORTRT_CACHE": str(tmp_path / "cache")}).stdout == "[[2.0, 3.0]]\n"


def test_the_results_of_load_have_names(device):
    results = srt.loads(MODEL.SerializeToString(), device)(**FEED)
    scaled, doubled = results
    assert results["scaled"] is results[0] is scaled
    assert results.doubled is results[1:][0] is doubled
    assert pickle.loads(pickle.dumps(results)).doubled.tolist() == [0, 2, 4]
    with pytest.raises(KeyError, match="There are: scaled, doubled"):
        results["other"]


def test_values_as_other_libraries_take_them():
    value = ort.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.INT32)
    np.from_dlpack(value)[0] = 7
    np.testing.assert_array_equal(np.asarray(value), np.int32([7, 0]), strict=True)
    binding = ort.IOBinding()
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.INT32, [2], value.data_ptr())
    assert binding.inputs["x"].numpy().tolist() == [7, 0]


def test_the_errors_are_there_without_an_import_of_their_own(run_python):
    done = run_python("import shortrt.onnxruntime as ort; ort.capi.onnxruntime_pybind11_state.InvalidArgument")
    assert done.returncode == 0, done.stderr

import hashlib
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

import shortrt as srt
from shortrt.compiler.frontends.onnx.inputs import graph_inputs
from shortrt.tools.batch import pipeline
from shortrt.tools.batch.names import file_names, is_file_name

SOURCE = Path(__file__).with_name("batch.mlir")
X = np.arange(1, 70, dtype=np.float32).reshape(23, 3)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def run(function, inputs, out="out", **options):
    return srt.batch(SOURCE, inputs, out, function=function, progress=False, **options)


def manifest(out="out"):
    return json.loads(Path(out, "manifest.json").read_text())


def snapshot():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("batch_size", [1, 5, 23, 10**12])
def test_rows_come_out_in_order(device, batch_size):
    results = run("twice", {"x": "x.npy"}, batch_size=batch_size, device=device)
    assert sorted(os.listdir("out")) == ["manifest.json", "y.npy"]
    np.save("expected.npy", 2 * X)
    assert Path("out/y.npy").read_bytes() == Path("expected.npy").read_bytes()
    assert_array_equal(results["y"], 2 * X, strict=True)
    assert not results["y"].flags.writeable


@pytest.mark.parametrize("rows", [1, 4, 23])
def test_the_padding_of_a_fixed_batch_is_dropped(device, rows):
    a, b = X[:rows], X[::-1][:rows]
    run("fixed", {"b": b, "a": a}, device=device)
    assert_array_equal(np.load("out/difference.npy"), a - b, strict=True)
    assert_array_equal(np.load("out/less.npy"), a < b, strict=True)


def test_padding_is_a_row_that_the_program_accepts():
    assert_array_equal(run("picky", X[:5])["y"], 2 * X[:5])


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, ml_dtypes.bfloat16, np.complex64, ml_dtypes.int4])
def test_a_result_that_is_the_argument_itself(device, dtype):
    data = (np.arange(46) % 7).reshape(23, 2).astype(dtype)
    assert_array_equal(run("same", data, batch_size=3, device=device)["output0"], data, strict=True)
    assert np.load("out/output0.npy").tobytes() == data.tobytes()


def test_an_untyped_file_takes_the_type_of_the_input():
    data = np.arange(20).reshape(5, 4).astype(ml_dtypes.float8_e4m3fn)
    np.save("eighths.npy", data)
    assert_array_equal(run("eighths", "eighths.npy", batch_size=2)["output0"], data, strict=True)


def test_a_number_goes_to_every_batch():
    np.savez("both.npz", x=X, by=np.float32(3))
    assert_array_equal(run("scale", {"x": "x.npy", "by": 3})["output0"], 3 * X)
    assert_array_equal(run("scale", "both.npz", "stored")["output0"], 3 * X)


WRITERS = {
    "npy": lambda path, a: np.save(path, a),
    "fortran": lambda path, a: np.save(path, np.asfortranarray(a)),
    "big-endian": lambda path, a: np.save(path, a.astype(">f4")),
    "npz": lambda path, a: np.savez(path, other=np.zeros(2), x=a),
    "compressed": lambda path, a: np.savez_compressed(path, other=np.zeros(2), x=a),
    "compressed-fortran": lambda path, a: np.savez_compressed(path, x=np.asfortranarray(a).astype(">f4")),
    "safetensors": lambda path, a: save_file({"other": np.zeros(3, np.uint8), "x": a}, f"{path}.safetensors"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_shards_of_any_size_are_joined_in_numeric_order(write):
    for number, part in zip([1, 2, 9, 10, 11, 100], np.split(X, [1, 1, 12, 14, 15]), strict=True):
        write(f"shard-{number}", part)
    assert_array_equal(run("twice", {"x": "shard-*"}, batch_size=4, device=["local-sync"] * 2)["y"], 2 * X)


def test_every_way_to_name_the_inputs():
    a, b = X, X[::-1].copy()
    np.save("b[1].npy", b)
    np.savez("named.npz", b=b, labels=np.zeros(5), a=a)
    np.savez("ordered.npz", a, b)
    np.savez("part0.npz", p=a[:9], q=b[:9])
    np.savez("part1.npz", p=a[9:], q=b[9:])
    ways = [
        "named.npz",
        Path("ordered.npz"),
        ["x.npy", "b[1].npy"],
        ["named.npz:a", b],
        {"a": "named.npz", "b": "ordered.npz:arr_1"},
        {"a": "part*.npz:p", "b": ["part0.npz:q", "part1.npz:q"]},
        {"a": srt.asarray(a), "b": "part?.npz:q"},
    ]
    for number, inputs in enumerate(ways):
        assert_array_equal(run("fixed", inputs, f"out{number}")["difference"], a - b)


REFUSALS = [
    ("fixed", {"a": X, "b": X[:22]}, None, "disagree on the number of rows: 'a' has 23, 'b' has 22"),
    ("twice", X[:, :2], 4, "must be float32[?, 3], but the array given is float32[23, 2]"),
    ("twice", X[:, 0], 4, "must be float32[?, 3]"),
    ("twice", X.astype(np.float64), 4, "Convert it with .astype(np.float32)"),
    ("twice", {"x": ["x.npy", "wide.npy"]}, 4, "wide.npy is float32[2, 4]"),
    ("twice", {"x": ["x.npy", "double.npy"]}, 4, "double.npy is float64[2, 3]"),
    ("ragged", [X, X[:, :2]], 4, "axis 1 of 'b' is 2"),
    ("twice", X[:0], 4, "no rows"),
    ("twice", 2.0, 4, "got one number"),
    ("same", 2.0, 4, "no input with rows"),
    ("scale", [X, X], 4, "Give one number"),
    ("twice", X, None, "--batch-size 32"),
    *(("twice", X, size, "whole number, one or more") for size in (0, -1, 2.0, True, "4")),
    ("fixed", [X, X], 8, "takes batches of 4 rows, but the batch size is 8"),
    ("fixed", {"a": X}, 4, "got nothing for 'b'"),
    ("twice", [X, X], 4, "takes 1, but got 2"),
    ("twice", {"z": X}, 4, "no input named 'z'"),
    ("twice", "nothing-*.npy", 4, "No file matches"),
    ("twice", "nothing.npy", 4, "No such file"),
    ("twice", ".", 4, "For shards, give a pattern"),
    ("twice", "short.npy", 4, "truncated"),
    ("twice", "pq.npz", 4, "Say which is which"),
    ("twice", {"x": "pq.npz"}, 4, "has no array 'x'"),
    ("twice", {"x": None}, 4, "must hold numbers"),
    ("corner", X, 4, "no row for each row"),
    (None, X, 4, "Choose one with --function"),
]


@pytest.mark.parametrize(("function", "inputs", "batch_size", "message"), REFUSALS, ids=[r[3] for r in REFUSALS])
def test_what_does_not_fit_is_refused_before_any_work(function, inputs, batch_size, message):
    np.save("wide.npy", np.zeros((2, 4), np.float32))
    np.save("double.npy", np.zeros((2, 3)))
    np.savez("pq.npz", p=X, q=X)
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    with pytest.raises(srt.ArgumentError, match=re.escape(message)):
        run(function, inputs, batch_size=batch_size)
    assert not os.path.exists("out")


def test_results_that_turn_out_to_have_no_rows_or_ragged_ones():
    with pytest.raises(srt.ArgumentError, match=r"Rows 0 to 3 .* is float32\[12\]"):
        run("flat", X, batch_size=4)
    with pytest.raises(srt.ArgumentError, match="One file holds rows of one shape"):
        run("cut", np.repeat(np.int32([1, 2]), 12).reshape(8, 3), "ragged")
    assert not list(Path().glob("*/*.npy"))
    assert run("cut", np.zeros((7, 3), np.int32), "empty")["output0"].shape == (7, 0)


def test_a_failed_batch_is_named_and_finished_ones_are_kept(device):
    bad = X.copy()
    bad[19, 0] = -1
    for _ in range(2):
        with pytest.raises(srt.DeviceError, match=f"Rows 16 to 19 failed on {device.uri}: .*not positive"):
            run("picky", bad, device=device)
        assert sorted(os.listdir("out")) == [".unfinished", "manifest.json"]
    first, second = manifest()["runs"]
    assert not manifest()["complete"] and "Rows 16 to 19" in first["error"]
    assert first["rows"] >= 16 and first["rows"] + second["rows"] <= 19


def test_a_damaged_compressed_file_is_named():
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as member:
        np.save(member, np.random.default_rng(0).random((4000, 3), np.float32))
    data = bytearray(Path("x.npz").read_bytes())
    data[len(data) // 2] ^= 0x10
    Path("x.npz").write_bytes(data)
    for _ in range(3):
        with pytest.raises(srt.ArgumentError, match=r"x\.npz is (truncated|damaged)"):
            run("twice", "x.npz", batch_size=500)
    assert not os.path.exists("out/y.npy")


@pytest.mark.parametrize("change", ["data", "function", "batch size", "program", "number", "order"])
def test_a_folder_of_other_work_is_left_alone(change):
    np.save("z.npy", -X)
    job = {"path": SOURCE, "inputs": {"x": ["x.npy", "z.npy"]}, "function": "twice", "batch_size": 4}
    if change == "number":
        job |= {"function": "scale", "inputs": ["x.npy", 2]}
    if change == "program":
        job["path"] = shutil.copy(srt.compile(SOURCE), "program.vmfb")
    srt.batch(**job, out="out", progress=False)
    if change == "data":  # with its size and time as they were
        before = os.stat("x.npy")
        np.save("x.npy", X + (X == 30))
        os.utime("x.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    altered, message = {
        "data": ({}, "other data for input 0, 'x'"),
        "order": ({"inputs": {"x": ["z.npy", "x.npy"]}}, "other data"),
        "number": ({"inputs": ["x.npy", 3]}, "other data for input 1, 'by'"),
        "function": ({"function": "picky"}, "the function 'twice'"),
        "batch size": ({"batch_size": 5}, "the batch size 4"),
        "program": ({"path": SOURCE}, "another program"),
    }[change]
    files = snapshot()
    with pytest.raises(srt.ArgumentError, match=f"holds a run with {message}"):
        srt.batch(**job | altered, out="out", progress=False)
    assert snapshot() == files


def test_parameters_are_part_of_the_program(programs):
    generator = np.random.default_rng(0)
    shapes = {"w1": (16, 32), "b1": (32,), "w2": (32, 4), "b2": (4,)}
    w = {key: generator.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    x = generator.standard_normal((10, 16), np.float32)
    save_file(w, "w.safetensors")
    save_file(w | {"b2": -w["b2"]}, "other.safetensors")
    pairs = [("w.safetensors", "other.safetensors"), ({"model": w}, {"model": w | {"b2": -w["b2"]}})]
    for out, (first, second) in zip("ab", pairs, strict=True):
        y = srt.batch(programs / "mlp.mlir", x, out, batch_size=4, parameters=first, progress=False)["y"]
        np.testing.assert_allclose(y, np.maximum(x @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"], atol=1e-4)
        with pytest.raises(srt.ArgumentError, match="other parameters"):
            srt.batch(programs / "mlp.mlir", x, out, batch_size=4, parameters=second, progress=False)


def test_a_complete_folder_is_only_read_even_from_moved_inputs():
    run("twice", "x.npy", batch_size=4)
    os.rename("x.npy", "moved.npy")
    files = snapshot()
    assert_array_equal(run("twice", "moved.npy", batch_size=4, device="local-sync")["y"], 2 * X)
    assert snapshot() == files
    os.truncate("out/y.npy", 200)
    with pytest.raises(srt.ArgumentError, match=r"y\.npy is missing, or is not the result"):
        run("twice", "moved.npy", batch_size=4)


@pytest.mark.parametrize("name", ["y.npy", "manifest.json"])
@pytest.mark.parametrize("link", [False, True])
def test_no_file_of_the_user_is_overwritten(name, link):
    os.mkdir("out")
    Path("out", name).symlink_to("../elsewhere") if link else Path("out", name).write_text('{"mine": 1}')
    files = snapshot()
    with pytest.raises(srt.ArgumentError, match="Choose another folder"):
        run("twice", "x.npy", batch_size=4)
    assert snapshot() == files and os.listdir("out") == [name]


def test_the_folder_may_hold_other_files_but_not_be_one():
    assert_array_equal(run("twice", "x.npy", ".", batch_size=4)["y"], 2 * X)
    with pytest.raises(srt.ArgumentError, match="not a folder"):
        run("twice", "x.npy", "x.npy", batch_size=4)


def test_the_manifest_says_what_was_run():
    run("twice", "x.npy", batch_size=4)
    found = manifest()
    assert (found["version"], found["complete"], found["rows"], found["batch_size"]) == (1, True, 23, 4)
    assert found["program"]["files"][0]["sha256"] == hashlib.sha256(SOURCE.read_bytes()).hexdigest()
    assert found["inputs"][0]["shards"][0]["sha256"] == hashlib.sha256(Path("x.npy").read_bytes()).hexdigest()
    (only,) = found["runs"]
    assert (only["devices"][0]["uri"], only["rows"], only["versions"]["numpy"]) == ("local-task", 23, np.__version__)
    assert "iree-base-runtime" in only["versions"] and only["seconds"]["run"] > 0


def test_result_names_stay_inside_the_folder():
    results = run("hostile", "x.npy", "deep/out")
    names = ["_._escaped", "_layer_out_0", "y", "Y_2"]
    assert list(results) == names
    assert {str(path) for path in Path().rglob("*.npy")} == {"x.npy", *(f"deep/out/{name}.npy" for name in names)}
    assert [r["name"] for r in manifest("deep/out")["results"]] == ["../escaped", "/layer/out:0", "y", "Y"]
    for factor, name in enumerate(names, 1):
        assert_array_equal(np.load(f"deep/out/{name}.npy"), factor * X)


def test_file_names_are_plain_and_distinct():
    assert file_names(["a/b", "a_b", "a_b", "a_b_2", "größe", "NUL"]) == [
        *("a_b_3.npy", "a_b.npy", "a_b_4.npy", "a_b_2.npy", "größe.npy", "_NUL.npy")
    ]
    odd = ["", ".", "..", "a\0b", "a\nb", "C:\\x", "-rf", ".unfinished", "é" * 300, "é" * 301, "\ud800", "ﬁ", "fi"]
    names = file_names(odd * 2)
    assert all(map(is_file_name, names)) and len({name.casefold() for name in names}) == len(names)
    for name in names:
        Path(name).touch(exist_ok=False)


def test_each_batch_has_its_own_device(device):
    x = np.random.default_rng(0).standard_normal((38, 3), np.float32)
    alone = [run("rounding", x, f"alone{at}", device=d)["output0"] for at, d in enumerate(["local-task", device])]
    both = run("rounding", x, device=["local-task", device])["output0"]
    assert_array_equal(both, np.where((np.arange(38) // 4 % 2)[:, None], alone[1], alone[0]))
    np.testing.assert_allclose(both, np.exp(x), rtol=1e-4)
    assert [each["uri"] for each in manifest()["runs"][0]["devices"]] == ["local-task", device.uri]


def test_staging_buffers_are_reused(device, monkeypatch):
    made = []
    monkeypatch.setattr(pipeline, "empty", lambda *args, **named: made.append(args) or srt.empty(*args, **named))
    run("twice", np.ones((200, 3), np.float32), batch_size=2, device=device)
    assert 0 < len(made) <= 3 * pipeline.SLOTS


def test_state_does_not_outlive_a_batch(caplog):
    Path("total.mlir").write_text("""
        util.global private mutable @total = dense<0.0> : tensor<1x3xf32>
        func.func @add(%x: tensor<1x3xf32>) -> tensor<1x3xf32> {
          %old = util.global.load @total : tensor<1x3xf32>
          %new = arith.addf %old, %x : tensor<1x3xf32>
          util.global.store %new, @total : tensor<1x3xf32>
          return %new : tensor<1x3xf32>
        }""")
    assert_array_equal(srt.batch("total.mlir", X, "out", progress=False)["output0"], X)
    assert "fresh instance" in caplog.text


@pytest.mark.slow
def test_an_onnx_model_is_compiled_for_the_shape_of_its_batches():
    def value(name, *shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    bias = numpy_helper.from_array(np.float32([1, 2, 3]), "bias")
    inputs, outputs = [value("x", "n", 3), value("bias", 3)], [value("/add:0", "n", 3)]
    graph = helper.make_graph([helper.make_node("Add", ["x", "bias"], ["/add:0"])], "g", inputs, outputs, [bias])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, "add.onnx", save_as_external_data=True, location="bias.bin", size_threshold=0)
    assert graph_inputs(Path("add.onnx")) == {"x": (None, 3)} and graph_inputs(SOURCE) == {}

    assert_array_equal(
        srt.batch("add.onnx", "x.npy", "out", batch_size=5, progress=False)["_add_0"], np.add(X, [1, 2, 3])
    )
    program = manifest()["program"]
    assert program["shapes"] == {"x": [5, 3]}
    assert [Path(file["path"]).name for file in program["files"]] == ["add.onnx", "bias.bin"]
    with pytest.raises(srt.ArgumentError, match=r"must be array\[\?, 3\]"):
        srt.batch("add.onnx", X[:, :2], "other", batch_size=5)

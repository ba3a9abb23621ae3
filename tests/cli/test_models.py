"""inspect, bench and trace speak of a model's own nodes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_support import floats, parse

pytestmark = pytest.mark.needs_compiler


@pytest.fixture
def model(cli):
    graph = """(float[n, 32] x, float[32, 32] v) => (float[n, 32] y) {
        [first] a = MatMul(x, w)
        [bend] b = Relu(a)
        [second] c = MatMul(b, u)
        [again] d = Relu(c)
        [turned] e = Gemm<transA = 1>(v, w)
        [root] f = Log(d)
        [last] y = MatMul(f, e)
    }"""
    onnx.save(parse(graph, w=floats(32, 32), u=-floats(32, 32)), "model.onnx")
    np.savez("inputs.npz", x=floats(9, 32), v=floats(32, 32))
    return "model.onnx"


def test_inspecting_a_model_compiles_nothing(cli, model):
    report = cli("inspect", model, "--json").json
    assert report["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["n", 32]}
    assert (report["operators"]["MatMul"], report["weights"]["float32"]["nbytes"], report["refused"]) == (3, 8192, None)
    onnx.save(parse("(float[3] x) => (float[3] y) { [odd] y = com.example.Odd(x) }"), "odd.ONNX")
    assert "com.example.Odd is not supported, in the node 'Odd odd'" in cli("inspect", "odd.ONNX").out


@pytest.mark.slow
def test_kernels_and_their_reasons(cli, model):
    cli("compile", model)
    rows = [" ".join(line.split()) for line in cli("inspect", "model.vmfb").out.splitlines()]
    assert "MatMul first + Relu dense its weights are constants" in rows
    assert "Gemm turned none its first factor is transposed" in rows


@pytest.mark.slow
def test_a_profile(cli, model, device):
    words = [model, "--input=@inputs.npz", "--seconds=0", f"--device={device.uri}", "--against=onnxruntime"]
    report = cli("bench", *words, "--save-trace=trace.json", "--json").json
    (row,) = (row for row in report["dispatches"] if any("MatMul first" in nodes for nodes in row["nodes"]))
    assert row["shape"] == [9, 32] and sum(each["share"] for each in report["dispatches"]) == pytest.approx(1)
    assert row["gflops_per_second"] * 1e9 * row["seconds"] == pytest.approx(row["launches"] * 2 * 9 * 32 * 32)
    events = [event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]]
    assert [*{name.split()[1]: 0 for name in events if name.startswith("MatMul")}] == ["first", "second", "last"]
    assert report["against"]["ratio"] > 0 and "GFLOP/s" in cli("bench", *words, "--profile").out


@pytest.mark.slow
def test_a_trace_tells_apart_layers_that_share_their_code(cli, model):
    report = cli("trace", model, "--input=@inputs.npz", "--json").json
    rows = {each["nodes"][0]: each for each in report["dispatches"]}
    first = np.maximum(floats(9, 32) @ floats(32, 32), 0)
    assert rows["MatMul first"]["outputs"][0]["max"] == pytest.approx(first.max(), 1e-4)
    assert rows["MatMul second"]["inputs"][0]["max"] == pytest.approx(first.max(), 1e-4)
    assert all(each["inputs"] and each["outputs"] for each in report["dispatches"])
    assert report["dispatches"][report["first_non_finite"]["number"]]["nodes"] == ["Log root"]

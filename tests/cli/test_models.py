"""inspect, bench and trace speak of a model's own nodes."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from shortrt.hal.profiling import tool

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
    assert "MatMul last repack, dense its second factor is one matrix, which is packed on each call" in rows


@pytest.mark.slow
def test_a_profile(cli, model, profiled):
    words = [model, "--input=@inputs.npz", "--seconds=0", f"--device={profiled.uri}", "--against=onnxruntime"]
    report = cli("bench", *words, "--save-trace=trace.json", "--json").json
    (row,) = (row for row in report["dispatches"] if any("MatMul first" in nodes for nodes in row["nodes"]))
    assert row["shape"] == [9, 32] and sum(each["share"] for each in report["dispatches"]) == pytest.approx(1)
    assert row["gflops_per_second"] * 1e9 * row["seconds"] == pytest.approx(row["launches"] * 2 * 9 * 32 * 32)
    events = [event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]]
    assert [*{name.split()[1]: 0 for name in events if name.startswith("MatMul")}] == ["first", "second", "last"]
    flops = sum((each["gflops_per_second"] or 0) * 1e9 * each["seconds"] for each in report["dispatches"])
    assert flops == pytest.approx(2 * (3 * 9 + 32) * 32 * 32)
    table = cli("bench", *words, "--profile").out
    assert report["against"]["ratio"] > 0 and "GFLOP/s" in table and not re.search("[0-9a-f]{16}", table)


@pytest.mark.slow
def test_a_profile_counts_the_bytes_that_a_dispatch_touches(cli):
    graph = """(float[n, 8] a, float[n, 8] b, int64[n] at) => (float[n, 8] y) {
        rows = Gather(table, at)  sum = Add(a, rows)  gate = Sigmoid(sum)  gated = Mul(sum, gate)  y = Sub(gated, b)
    }"""
    onnx.save(parse(graph, table=floats(50_000, 8)), "model.onnx")
    inputs = ["--input=5x8xf32=1", "--input=5x8xf32=2", "--input=5xi64=3"]
    (row,) = cli("bench", "model.onnx", *inputs, "--no-check", "--seconds=0", "--profile", "--json").json["dispatches"]
    assert row["gigabytes_per_second"] * 1e9 * row["seconds"] == pytest.approx(4 * 5 * 8 * 4 + 5 * 8)


@pytest.mark.slow
def test_a_trace_tells_apart_layers_that_share_their_code(cli, model, device):
    report = cli("trace", model, "--input=@inputs.npz", "--json", "--no-check", f"--device={device.uri}").json
    rows = {each["nodes"][0]: each for each in report["dispatches"]}
    first = np.maximum(floats(9, 32) @ floats(32, 32), 0)
    assert rows["MatMul first"]["outputs"][0]["shape"] == [9, 32]
    assert rows["MatMul first"]["outputs"][0]["max"] == pytest.approx(first.max(), 1e-4)
    assert rows["MatMul second"]["inputs"][0]["max"] == pytest.approx(first.max(), 1e-4)
    assert all(each["inputs"] and each["outputs"] for each in report["dispatches"])
    assert report["dispatches"][report["first_non_finite"]["number"]]["nodes"] == ["Log root"]


@pytest.mark.slow
def test_a_trace_names_the_very_node_that_made_a_nan(cli, device):
    """Unless it is traced, all but the first node are one kernel. The infinity within that one never leaves it."""
    graph = """(float[n, 4] x, float[n, 4] lows) => (float[] y, float[] z) {
        [guarded] y = ReduceLogSumExp<keepdims = 0>(lows)
        [shift] a = Sub(x, one)  [root] b = Sqrt(a)  [twice] c = Add(b, b)  [bend] z = Tanh(c)
    }"""
    onnx.save(parse(graph, one=np.float32(1)), "model.onnx")
    np.savez("inputs.npz", x=floats(3, 4), lows=np.float32([[-np.inf] * 4, [0] * 4, [-np.inf] * 4]))
    out = cli("trace", "model.onnx", "--input=@inputs.npz", "--no-check", f"--device={device.uri}").out
    assert re.search(r"First NaN or infinity: #\d+ Sqrt root wrote \d+ NaNs; its inputs were all finite", out), out


@pytest.mark.slow
def test_irees_own_runner_runs_a_model_and_reports_its_faults(cli, device):
    graph = "(int64[n] at) => (float[n] y) { [look] rows = Gather(table, at)  y = Neg(rows) }"
    onnx.save(parse(graph, table=np.float32([1, 2, 3])), "model.onnx")
    cli("compile", "model.onnx", "--no-check", f"--target={device.uri}")
    command = [tool("iree-run-module"), "--module=model.vmfb", "--function=main", f"--device={device.uri}"]
    sound, faulty = (
        subprocess.run([*command, f"--input=2xi64={at}"], capture_output=True, text=True, timeout=60)
        for at in ("2 -3", "0 3")
    )
    assert sound.returncode == 0 and "2xf32=-3 -1" in sound.stdout, sound.stderr
    assert faulty.returncode > 0 and "an index is out of range in Gather look" in faulty.stderr

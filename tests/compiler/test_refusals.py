"""How a model is refused, and how a compilation is stopped."""

import logging
import os
import signal
import subprocess
import sys
import time

import pytest

import shortrt as srt

from onnx_support import floats, parse

pytestmark = pytest.mark.needs_compiler


def test_one_message_lists_every_node_before_any_is_converted(caplog):
    model = parse(
        """(float[1, 1, 4, 4] x, float[1, 5] boxes) => (float[] y, float[] z, float[] w) {
            [first] y = MaxRoiPool<pooled_shape = [2, 2]>(x, boxes)
            [second] z = MaxRoiPool<pooled_shape = [1, 1]>(x, boxes)
            [turning] w = com.microsoft.Attention<num_heads = 1, do_rotary = 1>(x, x, x)
        }"""
    )
    with caplog.at_level(logging.DEBUG, "shortrt"), pytest.raises(srt.CompileError) as refusal:
        srt.loads(model.SerializeToString())
    assert str(refusal.value).splitlines() == [
        "MaxRoiPool is not supported, in the nodes 'MaxRoiPool first', 'MaxRoiPool second'.",
        "Export the model without it, and compute that step before or after the model.",
        "com.microsoft.Attention with do_rotary=1 is not supported, in the node 'Attention turning'.",
        "Export the model without it.",
    ]
    assert not caplog.records  # of a recipe that failed


def test_refusals_that_depend_on_sizes_are_gathered_too():
    model = parse("(float[n, n] x) => (float y, float z) { [a] y = Det(x)  t = Neg(x)  [b] z = Det(t) }")
    with pytest.raises(srt.CompileError, match=r"more than 32 rows is not supported, in the nodes 'Det a', 'Det b'"):
        srt.loads(model.SerializeToString())


def test_a_failure_inside_iree_names_the_node_and_shows_no_mlir(caplog):
    """This family of GPUs has no float64."""
    model = parse(
        "(float[n] x) => (float[n] a, double[n] b, float[n] c) { a = Neg(x) [odd] b = Cast<to = 11>(x) c = Exp(x) }"
    )
    with caplog.at_level(logging.DEBUG, "shortrt"), pytest.raises(srt.CompileError) as refusal:
        srt.compile(model, "vulkan:valhall4")
    assert "IREE fails on the kernel for 'Cast odd'." in str(refusal.value)
    assert "error:" not in str(refusal.value) and "error:" in caplog.text


def slow_source(path):
    """A model that takes many seconds to compile."""
    nodes = "\n".join(f"a{i} = MatMul(x{i}, w{i})  x{i + 1} = Softmax(a{i})" for i in range(60))
    weights = {f"w{i}": floats(9 + i, 10 + i) for i in range(60)}
    path.write_bytes(parse(f"(float[n, 9] x0) => (float[n, 69] x60) {{ {nodes} }}", **weights).SerializeToString())
    return path


def test_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path))
    monkeypatch.setenv("SHORTRT_COMPILE_SECONDS", "0.5")
    with pytest.raises(srt.CompileError, match=r"(?s)did not compile within 0.5 s.*SHORTRT_COMPILE_SECONDS"):
        srt.load(slow_source(tmp_path / "slow.onnx"))
    monkeypatch.setenv("SHORTRT_COMPILE_SECONDS", "soon")
    with pytest.raises(srt.ArgumentError, match="SHORTRT_COMPILE_SECONDS must be a positive number"):
        srt.load(tmp_path / "slow.onnx")


def test_ctrl_c_ends_a_compilation_and_its_child(tmp_path):
    command = [sys.executable, "-m", "shortrt", "compile", slow_source(tmp_path / "slow.onnx")]
    environment = os.environ | {"SHORTRT_CACHE": str(tmp_path)}
    with subprocess.Popen(command, env=environment, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        time.sleep(3)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 130
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert not list(tmp_path.rglob("*.vmfb"))

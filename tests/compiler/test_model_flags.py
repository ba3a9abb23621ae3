"""A flag that is given with a model has its effect, or is refused by name."""

import numpy as np
import onnx
import pytest

import shortrt as srt
from shortrt.compiler import resolve_target
from shortrt.compiler.driver import attempts
from shortrt.compiler.driver.recipes import default_recipes
from shortrt.tools.inspection import describe_module

from onnx_support import floats, made, parse

pytestmark = pytest.mark.needs_compiler

LEVELS = np.arange(-128, 128, dtype=np.int8).reshape(16, 16)
MODEL = parse(
    "(float[n, 16] x, uint8[n, 16] q) => (float[n, 16] y, int32[n, 16] z) { y = MatMul(x, w) z = MatMulInteger(q, v) }",
    w=floats(16, 16),
    v=LEVELS,
)


@pytest.mark.parametrize(
    ("flag", "remedy"),
    [
        ("--iree-input-demote-f32-to-f16", "Convert the model's types"),
        ("-iree-input-demote-f64-to-f32=1", "Convert the model's types"),
        ("--iree-opt-data-tiling", "Leave it out"),
        ("--iree-opt-strip-assertions", "Leave it out"),
        ("--iree-execution-model=async-internal", "Leave it out"),
        ("--iree-llvmcpu-enable-ukernels=all", "Leave it out"),
        ("--iree-vm-emit-polyglot-zip=false", "Leave it out"),
        ("--iree-parameter-export=weights.irpa", "mmap=True"),
        ("--iree-flow-break-dispatch=@main:1", "shortrt trace"),
        ("--iree-flow-dump-dispatch-graph", "shortrt inspect"),
        ("--iree-hal-target-device=cuda", "as the target"),
        ("--iree-hal-local-target-device-backends=vmvx", "as the target"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused_before_any_work(flag, remedy, monkeypatch):
    monkeypatch.setattr(attempts, "first_sound_build", None)
    for options in ({}, {"tune": True}):
        with pytest.raises(srt.CompileError, match=f"The flag {flag} does not apply.*\n.*{remedy}"):
            srt.loads(MODEL.SerializeToString(), flags=["--iree-opt-level=O2", flag], **options)


@pytest.mark.parametrize(
    ("target", "flags", "like"),
    [
        ("cpu:znver4", ["cpu=haswell"], "cpu:haswell"),
        ("cpu:x86-64", ["cpu=znver4"], "cpu:znver4"),
        ("cpu:znver4", ["cpu=generic", "cpu-features=+avx"], "cpu:x86-64"),
        ("cpu:znver4", ["cpu-features=+xop,-avx512f"], "cpu:x86-64"),
        ("cpu:znver4", ["triple=aarch64-linux-android", "cpu=generic"], "cpu:aarch64"),
        ("cpu:aarch64", ["cpu=neoverse-v2"], "cpu:neoverse-v2"),
    ],
)
def test_kernels_are_written_for_the_chip_that_flags_name(target, flags, like):
    flags = [f"--iree-llvmcpu-target-{flag}" for flag in flags]
    assert default_recipes(resolve_target(target), "onnx", flags) == default_recipes(resolve_target(like), "onnx")


def test_flags_for_the_chip_and_for_dumps(tmp_path):
    flags = ["--iree-llvmcpu-target-cpu=generic", "--iree-hal-target-backends=llvm-cpu", "--iree-opt-level=O3"]
    flags += ["--iree-input-demote-f64-to-f32=false", f"--iree-hal-dump-executable-files-to={tmp_path}"]
    for _ in range(2):  # the second time, every kernel has been compiled before
        path = srt.compile(MODEL, flags=flags, check=False)
        assert {".mlir", ".ll", ".s", ".so"} <= {file.suffix for file in tmp_path.iterdir()}
        for file in tmp_path.iterdir():
            file.unlink()
    assert made(path).recipe == "kernels" and "avx" not in describe_module(path)["targets"][0]["cpu_features"]
    q = LEVELS.view(np.uint8)
    np.testing.assert_array_equal(srt.load(path)(floats(16, 16), q)[1].numpy(), q.astype(int) @ LEVELS)


def test_a_flag_for_a_gpu(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    path = srt.compile(tmp_path / "model.onnx", "cuda:sm_80", flags=["--iree-cuda-target=sm_86"])
    assert b".target sm_86" in path.read_bytes()

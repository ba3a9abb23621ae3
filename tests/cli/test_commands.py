"""The command line as a whole, and its subcommands other than run and inspect."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import shortrt as srt
from shortrt.cli import COMMANDS
from shortrt.formats.vmfb.module import read_info

# Three dispatches: a sum, its logarithm, and the logarithm's product with the input.
LOGARITHM = """
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = arith.addf %x, %x : tensor<4xf32>
  %a = util.optimization_barrier %0 : tensor<4xf32>
  %1 = math.log %a : tensor<4xf32>
  %b = util.optimization_barrier %1 : tensor<4xf32>
  %2 = arith.mulf %b, %x : tensor<4xf32>
  return %2 : tensor<4xf32>
}
"""


def test_help_imports_neither_iree_nor_numpy(run_python):
    done = run_python("""
        import sys
        from shortrt.cli import COMMANDS, main
        assert main(["--help"]) == main([]) == main(["--version"]) == 0
        assert all(main([command, "--help"]) == 0 for command in COMMANDS)
        assert not {"numpy", "iree"} & set(sys.modules)
    """)
    assert done.returncode == 0, done.stderr
    assert all(f"usage: shortrt {command}" in done.stdout for command in COMMANDS)


@pytest.mark.parametrize("words", [["walk"], ["--json"], ["run"], ["compile"], ["run", "missing.vmfb"], ["bench", "."]])
def test_usage_errors(words, cli):
    assert "error" in cli(*words, status=2).err


def test_devices(cli):
    uris = [device.uri for device in srt.devices()]
    assert [device["uri"] for device in cli("devices", "--json").json["devices"]] == uris
    assert [line.split()[0] for line in cli("devices").out.splitlines()[1:]] == uris


def test_compile_names_the_output_after_the_source(cli, programs):
    assert "add.vmfb" in cli("compile", programs / "add.mlir").out
    assert "8xf32=3 3" in cli("run", "add.vmfb", "--input=8xf32=1", "--input=8xf32=2").out


@pytest.mark.needs_compiler
def test_compile_for_a_chip_with_shapes_and_flags(cli, programs):
    words = ["--target=hip:gfx942", "-o", "m.vmfb", "--shape", "x=5x16", "--iree-vm-emit-polyglot-zip=false", "--json"]
    assert cli("compile", programs / "mlp.mlir", *words).json["nbytes"] == Path("m.vmfb").stat().st_size
    data = Path("m.vmfb").read_bytes()
    assert not data.startswith(b"PK")
    assert read_info(data, "m").targets[0].architecture == "gfx942"
    assert "x: float32[5, 16]" in cli("inspect", "m.vmfb").out


@pytest.mark.needs_compiler
def test_a_failed_compilation_keeps_the_old_file(cli):
    Path("bad.mlir").write_text("func.func @f() {\n  nonsense\n}")
    Path("bad.vmfb").write_bytes(b"old")
    assert "bad.mlir:2" in cli("compile", "bad.mlir", status=2).err
    assert Path("bad.vmfb").read_bytes() == b"old"


def test_mistakes_in_tuning(cli, programs):
    words = ["compile", programs / "add.mlir", "--input=8xf32=1", "--random"]
    assert "Add --tune" in cli(*words, status=2).err
    assert "is a chip" in cli(*words, "--tune", "--target=hip:gfx942", status=2).err
    assert "'c' is neither" in cli(*words, "--tune", "--input=c=3xf32=1", status=2).err


@pytest.mark.slow
@pytest.mark.needs_compiler
def test_compile_tunes_with_sample_inputs(cli, programs):
    words = ["compile", programs / "add.mlir", "--tune", "--input=8xf32=1"]
    assert "float32[8]" in cli(*words, "--input=3xf32=1", status=2).err
    cli(*words, "--random")
    assert "8xf32=3 3" in cli("run", "add.vmfb", "--input=8xf32=1", "--input=8xf32=2").out


def test_bench(cli, programs, profiled):
    shapes = {"w1": (16, 32), "b1": 32, "w2": (32, 4), "b2": 4}
    safetensors.numpy.save_file({k: np.ones(shape, np.float32) for k, shape in shapes.items()}, "w.safetensors")
    words = [programs / "mlp.mlir", "--parameters=w.safetensors", "--input=64x16xf32=random", "--calls=6"]
    report = cli("bench", *words, f"--device={profiled.uri}", "--profile", "--json").json
    assert report["calls"] == 6
    assert 0 < report["fastest"] <= report["median"] <= report["p95"]
    assert report["calls_per_second"] <= 1 / report["fastest"]
    products = [dispatch for dispatch in report["dispatches"] if "matmul" in dispatch["name"]]
    assert len(products) == 2
    assert all(dispatch["launches"] == 1 and dispatch["seconds"] > 0 for dispatch in products)


def test_bench_prints_a_table(cli, source):
    out = cli("bench", source, "--function=into", "--input=4xi32", "--input=&4xi32", "--seconds=0", "--profile").out
    assert all(word in out for word in ("median", "p95", "calls/s", "into_dispatch_0", "100.0%"))
    assert "median" in cli("bench", source, "--function=scalars", "--seconds=0", "--profile").out


def test_trace_names_the_first_nan(cli, device):
    Path("log.mlir").write_text(LOGARITHM)
    report = cli("trace", "log.mlir", f"--device={device.uri}", "--input=4xf32=1 -1 2 3", "--save=t", "--json").json
    assert [dispatch["outputs"][0]["nans"] for dispatch in report["dispatches"]] == [0, 1, 1]
    assert report["first_nan"] == report["first_non_finite"] == {"number": 1, "name": report["dispatches"][1]["name"]}
    assert np.load(report["dispatches"][1]["inputs"][0]["file"]).tolist() == [2, -2, 4, 6]


def test_trace_tells_infinities_from_nans_and_causes_from_effects(cli):
    Path("log.mlir").write_text(LOGARITHM)
    assert "Every output of the 3 dispatches is finite" in cli("trace", "log.mlir", "--input=4xf32=1").out
    first, nan = cli("trace", "log.mlir", "--input=4xf32=1 0 2 3").out.splitlines()[-2:]
    assert first.startswith("First NaN or infinity: #1 f_dispatch_1")
    assert first.endswith("wrote 1 infinite value; its inputs were all finite.")
    assert nan.startswith("First NaN: #2 f_dispatch_2")
    assert nan.endswith("wrote 1 NaN; its inputs already had 1 infinite value.")


def test_trace_needs_a_source(cli, programs):
    assert "without tracing" in cli("trace", srt.compile(programs / "add.mlir"), "--random", status=2).err


@pytest.mark.slow
def test_trace_needs_a_models_source_too(cli):
    import onnx

    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Log(x) }'
    assert "without tracing" in cli("trace", srt.compile(onnx.parser.parse_model(text)), "--random", status=2).err

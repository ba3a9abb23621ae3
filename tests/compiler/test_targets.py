import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import Target, build, resolve_target
from shortrt.compiler.driver.targets import vulkan_target
from shortrt.hal import chips

PROGRAMS = sorted((Path(__file__).parents[2] / "programs").glob("*.mlir"))
FUNCTION = """
func.func @{name}(%x: tensor<{n}x{kind}>, %y: tensor<{n}x{kind}>) -> tensor<{n}x{kind}> {{
  %r = arith.{op} %x, %y : tensor<{n}x{kind}>
  return %r : tensor<{n}x{kind}>
}}
"""
CASES = {
    "i8": (np.int8, "addi", np.add),
    "i16": (np.int16, "addi", np.add),
    "i1": (np.bool_, "xori", np.logical_xor),
    "i64": (np.int64, "muli", np.multiply),
    "f16": (np.float16, "addf", np.add),
    "f64": (np.float64, "addf", np.add),
}
TYPES = "".join(FUNCTION.format(name=kind, n=9, kind=kind, op=op) for kind, (_, op, _) in CASES.items())
DOUBLE = FUNCTION.format(name="add", n=4, kind="f32", op="addf")

ROW_SUMS = """
func.func @sums(%x: tensor<8x1024xf32>) -> tensor<8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %r = linalg.reduce { arith.addf } ins(%x : tensor<8x1024xf32>) outs(%zeros : tensor<8xf32>) dimensions = [1]
  return %r : tensor<8xf32>
}
"""


@pytest.mark.parametrize("kind", CASES)
def test_every_element_of_every_width_arrives(device, kind):
    dtype, _, oracle = CASES[kind]
    # 2**40 + 1 and 1 + 2**-40 survive no narrowing.
    x = {"i64": np.arange(9) + 2**40 + 1, "f64": np.arange(9) + 2**-40}.get(kind, np.arange(9) % 5).astype(dtype)
    y = np.arange(1, 10).astype(dtype)
    result = srt.loads(TYPES + ROW_SUMS, device)[kind](x, y).numpy()
    np.testing.assert_array_equal(result, oracle(x, y), strict=True)


def test_reductions_use_the_devices_own_subgroup_size(device):
    x = (np.arange(8 * 1024) % 7).astype(np.float32).reshape(8, 1024)
    np.testing.assert_array_equal(srt.loads(TYPES + ROW_SUMS, device).sums(x).numpy(), x.sum(1))


@pytest.mark.needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="links against the C library")
def test_f64_functions_of_the_c_library_keep_their_precision():
    program = srt.loads("""
        func.func @f(%x: tensor<9xf64>) -> tensor<9xf64> {
          %e = math.exp %x : tensor<9xf64>
          %t = math.tanh %e : tensor<9xf64>
          return %t : tensor<9xf64>
        }""")
    x = np.linspace(-3, 1, 9)
    np.testing.assert_allclose(program(x).numpy(), np.tanh(np.exp(x)), rtol=1e-14)


def test_a_target_is_plain_data(device):
    target = resolve_target(device)
    assert eval(repr(target), {"Target": Target}) == pickle.loads(pickle.dumps(target)) == resolve_target(device.uri)


@pytest.mark.needs_compiler
def test_another_machines_host_is_not_compiled_for():
    with pytest.raises(srt.ArgumentError, match="another machine"):
        build(DOUBLE, resolve_target("local-task")._replace(host="0" * 32))


@pytest.mark.needs_compiler
@pytest.mark.parametrize(("chip", "mark"), [("hip:gfx942", b"gfx942"), ("cuda:sm_90", b".target sm_80")])
@pytest.mark.parametrize("source", PROGRAMS, ids=lambda path: path.stem)
def test_every_example_compiles_for_gpus(source, chip, mark):
    compiled = srt.compile(source, chip).read_bytes()
    assert b"shortrt.signature" in compiled
    # A program that only copies has no kernel.
    assert mark in compiled or b"_dispatch_" not in compiled


@pytest.mark.needs_compiler
@pytest.mark.parametrize(
    ("chip", "mark"),
    [
        ("vulkan:rdna3", b"vulkan-spirv"),
        ("vulkan:ampere", b"vulkan-spirv"),
        ("cpu:x86-64-v3", b'"x86-64-v3"'),
        ("cpu:neoverse-n1", b"embedded-elf-arm_64"),
    ],
)
def test_cross_compiling(chip, mark):
    assert mark in build(DOUBLE, resolve_target(chip)).read_bytes()


@pytest.mark.needs_compiler
def test_a_description_of_another_vulkan_device_compiles():
    features = frozenset({"shaderInt8", "storageBuffer8BitAccess", "shaderInt64"})
    target = vulkan_target(chips.VulkanChip("a card", 0x10DE, features, 32, 0xFF, 49152, (2**32 - 1,) * 3, 1024))
    assert "fp64" not in target.flags[0]
    assert b"subgroup_size_choices = [32]" in build(ROW_SUMS, target).read_bytes()


@pytest.mark.parametrize("target", ["", "gpu", "tpu:v5", "cuda:", "hip:gfx942 -o", "local-task:x", 3, None])
def test_malformed_targets_are_refused(target):
    with pytest.raises(srt.ArgumentError, match="Chips look like cpu:x86-64-v3"):
        resolve_target(target)


@pytest.mark.needs_compiler
@pytest.mark.parametrize("chip", ["cpu:pentium9", "cuda:sm_35", "hip:gfx1", "vulkan:voodoo"])
def test_unknown_chips_are_refused(chip):
    with pytest.raises(srt.ArgumentError, match=f"does not know the chip '{chip}'"):
        build(DOUBLE, resolve_target(chip))


def test_a_missing_gpu_suggests_naming_the_chip():
    with pytest.raises(srt.DeviceError, match="name its chip: hip:gfx942"):
        resolve_target("hip://63")


@pytest.mark.parametrize(("chip", "code"), [(61, 60), (80, 80), (87, 86), (89, 89), (90, 80), (100, 80), (130, 121)])
def test_nvidia_chips_get_code_that_their_driver_can_translate(chip, code):
    assert f"--iree-cuda-target=sm_{code}" in resolve_target(f"cuda:sm_{chip}").flags


def test_architectures_are_read_from_the_drivers_reports():
    assert chips.parse_architecture("\n- gpu-compute-capability: 9.0\n", "cuda") == "sm_90"
    report = "\n- gpu-compute-capability: 9.4\n- gpu-arch-name: gfx942:sramecc+:xnack-\n"
    assert chips.parse_architecture(report, "hip://1") == "gfx942"
    with pytest.raises(srt.DeviceError, match="does not say which chip"):
        chips.parse_architecture("", "hip")


def test_the_output_runs_under_irees_own_tool(device):
    tool = Path(sys.modules["iree._runtime_libs"].__path__[0], "iree-run-module")
    module = build(TYPES + ROW_SUMS, resolve_target(device))
    arguments = [f"--module={module}", f"--device={device.uri}", "--function=i16", "--input=9xi16=3", "--input=9xi16=4"]
    done = subprocess.run([tool, *arguments], capture_output=True, text=True, timeout=120)
    assert re.search(r"9xi16=(7 ){8}7", done.stdout), done.stderr

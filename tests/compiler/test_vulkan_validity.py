"""Khronos's tools judge our shaders and our use of Vulkan, since lavapipe runs much that a GPU's driver may not.

Where SHORTRT_VULKAN_TOOLS names the prefix that holds them, as in CI, a missing tool is an error.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shortrt.arrays.kernels.programs import copy_program
from shortrt.compiler import Target, build, resolve_target

from support import PROGRAMS, check_shaders

pytestmark = pytest.mark.needs_compiler

ROOT = PROGRAMS.parent
SELF_TEST = ROOT / "shortrt/tools/selftest/program.mlir"
HALF_PRODUCT = """
func.func @f(%a: tensor<128x128xf16>) -> tensor<128x128xf16> {
  %zeros = arith.constant dense<0.0> : tensor<128x128xf16>
  %r = linalg.matmul ins(%a, %a : tensor<128x128xf16>, tensor<128x128xf16>) outs(%zeros : tensor<128x128xf16>)
      -> tensor<128x128xf16>
  return %r : tensor<128x128xf16>
}
"""


@pytest.fixture(scope="module")
def here():
    """This machine's Vulkan target. Another process asks for it, since an open lavapipe keeps two cores busy."""
    code = "from shortrt.compiler import resolve_target; print(resolve_target('vulkan'))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    if done.returncode and "SHORTRT_VULKAN_TOOLS" not in os.environ:
        pytest.skip("there is no Vulkan device")
    assert done.returncode == 0, done.stderr
    return eval(done.stdout, {"Target": Target})


@pytest.mark.parametrize("chip", [None, "vulkan:rdna3"])
def test_the_examples_and_the_copy_kernels(here, chip):
    sources, target = [*sorted(PROGRAMS.glob("*.mlir")), SELF_TEST], resolve_target(chip or here)
    check_shaders(copy_program(target), *(build(source, target) for source in sources))


@pytest.mark.parametrize("chip", ["ampere", "valhall4", "adreno", "vp_android_baseline_2022"])
def test_the_other_families(chip):
    check_shaders(build(PROGRAMS / "mlp.mlir", resolve_target(f"vulkan:{chip}")))


@pytest.mark.parametrize("chip", ["vulkan:rdna3", "vulkan:ampere"])
def test_a_product_for_which_iree_would_use_cooperative_matrices(chip):
    check_shaders(build(HALF_PRODUCT, resolve_target(chip)))


def test_irees_own_shaders_would_fail_that_check(tmp_path):
    from iree.compiler import compile_file

    flags = list(resolve_target("vulkan:rdna3").flags)
    (tmp_path / "add.vmfb").write_bytes(compile_file(str(PROGRAMS / "add.mlir"), extra_args=flags))
    with pytest.raises(AssertionError, match="OpEntryPoint interfaces"):
        check_shaders(tmp_path / "add.vmfb")


@pytest.fixture
def validated(here, tmp_path):
    """Run Python under the validation layer. Gives what the layer said, in that process and in its children."""
    if "SHORTRT_VULKAN_TOOLS" not in os.environ:
        pytest.skip("SHORTRT_VULKAN_TOOLS does not name a prefix with Khronos's validation layer")
    prefix = Path(os.environ["SHORTRT_VULKAN_TOOLS"])
    manifest = (prefix / "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json").read_text()
    (tmp_path / "layer.json").write_text(manifest.replace('"libVkLayer', f'"{prefix}/lib/libVkLayer'))

    def run(*arguments):
        # Each process would empty a file as it opens it, so they share a pipe, which we hold open meanwhile.
        log = tmp_path / "messages"
        os.mkfifo(log)
        settings = {"LOG_FILENAME": str(log), "DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG"}
        settings |= {"REPORT_FLAGS": "error,warn", "VALIDATE_SYNC": "true"}
        variables = {f"VK_KHRONOS_VALIDATION_{name}": value for name, value in settings.items()}
        variables |= {"VK_LAYER_PATH": str(tmp_path), "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}
        # The loader passes over the layer in silence if the system's older C++ library has been loaded first.
        variables["LD_PRELOAD"] = str(prefix / "lib/libstdc++.so.6")
        with open(tmp_path / "said", "w+") as said, subprocess.Popen(["cat", log], stdout=said) as reader:
            with open(log, "w"):
                command, environment = [sys.executable, *arguments], os.environ | variables
                done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
            reader.wait(60)
            said.seek(0)
            return done, said.read()

    return run


def test_the_layer_does_object_to_irees_own_shaders(here, validated):
    code = f"""if True:
        import shortrt as srt
        from iree.compiler import compile_file
        srt.loads(compile_file("programs/add.mlir", extra_args={list(here.flags)}), "vulkan")"""
    assert "OpEntryPoint interfaces" in validated("-c", code)[1]


def test_the_device_tests_draw_no_message_from_the_validation_layer(validated):
    names = "hal arrays/test_array.py arrays/test_copying.py execution/test_calls.py execution/test_ordering.py"
    tests = [f"tests/{name}" for name in (*names.split(), "compiler/test_gpu_reductions.py::test_from_mlir")]
    tests.append("tests/compiler/test_gpu_models.py::test_any_sizes_and_a_fault")
    tests.append("tests/execution/test_gpu_replay.py")
    done, said = validated("-m", "pytest", "-q", "-m", "", "--device=vulkan", "--only-device", *tests)
    assert said == ""
    assert done.returncode == 0, done.stdout

"""The script of counts sees a spill and a matrix instruction where there is one, and fails on a miss."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from counts import binaries
from counts.figures import Figure
from cuda_calls import module

import shortrt as srt

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_counts.py"


@pytest.fixture
def tools():
    if not all(map(shutil.which, [*binaries.TOOLS, "llc"])):
        pytest.skip("cuda-nvcc-tools and llvm-tools are not on the PATH")
    if "gfx942" not in subprocess.getoutput(f"llc -mtriple=amdgcn -mcpu=help <{os.devnull}"):
        pytest.skip("this LLVM is too old")


@pytest.mark.parametrize("count", [8, 300])
def test_ptx_that_holds_many_values_at_once(tools, count):
    loads = "".join(f"ld.volatile.global.b32 %v{at}, [%at0];" for at in range(count))
    stores = "".join(f"st.volatile.global.b32 [%at0], %v{at};" for at in range(count))
    product = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%v0, %v1, %v2, %v3}, {%t, %t}, {%t}, {%t, %t, %t, %t};"
    (kernel,) = binaries.of_ptx(module(f".reg .b32 %v<{count}>; {loads}\n {product} {stores}").encode(), "sm_90")
    assert (kernel.name, kernel.spilled > 0, kernel.matrix_instructions) == ("k", count > 255, 1)


@pytest.mark.parametrize(
    ("chip", "intrinsic", "terms", "sums"),
    [("gfx942", "mfma.f32.16x16x16f16", 4, 4), ("gfx1100", "wmma.f32.16x16x16.f16", 16, 8)],
)
def test_code_objects_that_hold_many_values_at_once(tools, chip, intrinsic, terms, sums):
    given, summed = f"<{terms} x half>", f"<{sums} x float>"
    operands = f"{given} %x, {given} %x, {summed} zeroinitializer" + ", i32 0" * 3 * intrinsic.startswith("mfma")
    loads = "\n".join(f"%v{at} = load volatile float, ptr %p" for at in range(600))
    stores = "\n".join(f"store volatile float %v{at}, ptr %p" for at in range(600))
    source = f"""define amdgpu_kernel void @crowded(ptr %p) {{\n{loads}\n{stores}\nret void }}
        define amdgpu_kernel void @product(ptr %p) {{
            %x = load {given}, ptr %p
            %y = call {summed} @llvm.amdgcn.{intrinsic}({operands})
            store {summed} %y, ptr %p
            ret void }}"""
    command = ["llc", "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={chip}", "-filetype=obj"]
    code = subprocess.run(command, input=source.encode(), stdout=subprocess.PIPE, check=True).stdout
    found = {each.name: (each.spilled > 0, each.matrix_instructions) for each in binaries.of_code_object(code, chip)}
    assert found == {"crowded": (True, 0), "product": (False, 1)}


@pytest.mark.needs_compiler
@pytest.mark.parametrize("target", ["cuda:sm_90", "hip:gfx942"])
def test_the_kernels_of_a_vmfb_are_found(tools, programs, target):
    (code,) = binaries.modules_of(srt.compile(programs / "mlp.mlir", target).read_bytes())
    read = binaries.of_ptx if target.startswith("cuda") else binaries.of_code_object
    assert ["matmul" in kernel.name for kernel in read(code, target.partition(":")[2])] == [True, True]


def test_a_figure_on_its_target():
    assert [Figure("", 1, relation, 1).is_met for relation in "≤<≥"] == [True, False, True]


@pytest.mark.needs_compiler
def test_a_miss_fails_the_script():
    """Over one position a score has a whole row of the result to itself, so no kernel can meet the target."""
    code = f"""if 1:
        import sys; sys.path.append({str(SCRIPT.parent)!r})
        import gpu_counts
        gpu_counts.executed.LENGTH = 1
        sys.exit(gpu_counts.main())"""
    command = [sys.executable, SCRIPT.with_name("on_standin.py"), sys.executable, "-c", code, "--only", "attention"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (1, "")
    assert "MISSED" in done.stdout and "1 counts miss" in done.stdout


@pytest.mark.needs_compiler
def test_each_kernel_of_a_model_has_a_cuda_module_of_its_own():
    """IREE would give each the shared memory of all, which a large model's would overflow."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        main (float[40, 64] a, float[64, 48] b, float[48, 72] c) => (float[40, 72] y)
        { t = MatMul(a, b)  y = MatMul(t, c) }""")
    modules = binaries.modules_of(srt.compile(model, "cuda:sm_90").read_bytes())
    assert [code.count(b".entry ") for code in modules] == [1, 1]

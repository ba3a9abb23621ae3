import io
import mmap
import random
import struct
import subprocess
import zipfile
import zlib

import numpy as np
import pytest

import shortrt as srt
from shortrt.formats.vmfb import cpu as vmfb_cpu
from shortrt.formats.vmfb.module import Parameter, read_info, why_not_runnable

pytestmark = pytest.mark.needs_compiler

WEIGHTS = np.arange(4096, dtype=np.float32).tobytes()
SOURCE = f"""
module @net {{
  util.global private @w = #flow.parameter.named<"model"::"layer.w"> : tensor<4096xf32>
  util.global private @b = #flow.parameter.named<"bias"> : tensor<2xf32>
  func.func private @library.helper(i32) -> i32
  func.func @f(%x: tensor<4096xf32>, %n: i32) -> (tensor<4096xf32>, tensor<2xf32>, i32) {{
    %w = util.global.load @w : tensor<4096xf32>
    %b = util.global.load @b : tensor<2xf32>
    %c = arith.constant dense<"0x{WEIGHTS.hex()}"> : tensor<4096xf32>
    %0 = arith.mulf %x, %w : tensor<4096xf32>
    %1 = arith.addf %0, %c : tensor<4096xf32>
    %2 = func.call @library.helper(%n) : (i32) -> i32
    return %1, %b, %2 : tensor<4096xf32>, tensor<2xf32>, i32
  }}
}}
"""
CPU = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
GENERIC = [*CPU, "--iree-llvmcpu-target-cpu=generic"]
HOST = vmfb_cpu.host_architecture()
x86_only = pytest.mark.skipif(HOST != "x86_64", reason="names x86 features")


def foreign(*flags, source=SOURCE):
    """A source as iree-compile itself builds it."""
    from iree.compiler.tools.binaries import find_tool

    command = [find_tool("iree-compile"), "-", *flags]
    return subprocess.run(command, input=source.encode(), capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def module():
    return foreign(*GENERIC)


@pytest.fixture(scope="module")
def bare():
    return foreign(*GENERIC, "--iree-vm-emit-polyglot-zip=false")


def test_describes_a_foreign_module(module, bare):
    for data in (module, bare, bytearray(module), memoryview(module)):
        info = read_info(data, "net.vmfb")
        assert (info.name, info.nbytes) == ("net", len(data))
        [function] = info.functions
        assert (function.name, function.calling_convention) == ("f", "0ri_rri")
        assert "tensor<4096xf32>" in function.reflection["iree.abi.declaration"]
        assert set(info.modules) == {"hal", "io_parameters", "library"}
        assert set(info.parameters) == {Parameter("model", "layer.w", 16384), Parameter("", "bias", 8)}
        assert [(t.device, t.backend, t.architecture) for t in info.targets] == [("local", "llvm-cpu", HOST)]
        assert why_not_runnable(info, "local-task") is why_not_runnable(info, "local-sync") is None


def test_our_own_modules_give_parameter_types(programs):
    path = srt.compile(programs / "mlp.mlir")
    parameters = read_info(path.read_bytes(), "mlp").parameters
    assert parameters
    assert all(parameter.type.startswith("tensor<") and parameter.nbytes > 0 for parameter in parameters)


def test_keeps_no_hold_on_a_mapping(module, tmp_path):
    (tmp_path / "m").write_bytes(module)
    with open(tmp_path / "m", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        assert read_info(mapping, "m").name == "net"
    assert mapping.closed


def test_reads_no_weights(module):
    at = module.index(WEIGHTS)
    assert read_info(module[:at] + bytes(len(WEIGHTS)) + module[at + len(WEIGHTS) :], "m").name == "net"


@pytest.mark.parametrize(
    ("flags", "driver", "architecture"),
    [
        (["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942"], "hip", "gfx942"),
        (["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"], "cuda", "sm_80"),
    ],
)
def test_another_driver(flags, driver, architecture):
    info = read_info(foreign(*flags), "gpu.vmfb")
    assert [target.architecture for target in info.targets] == [architecture]
    assert why_not_runnable(info, driver) is None
    reason = why_not_runnable(info, "local-task")
    assert f"gpu.vmfb was compiled for {driver} ({architecture})" in reason
    assert "--target=local-task" in reason


def test_damaged_weights_are_refused_by_a_load(module, tmp_path):
    damaged = bytearray(module)
    damaged[module.index(WEIGHTS) + 1000] ^= 1
    (tmp_path / "m.vmfb").write_bytes(damaged)
    for load in (lambda: srt.load(tmp_path / "m.vmfb"), lambda: srt.loads(damaged)):
        with pytest.raises(srt.LoadError, match="is damaged: the checksum"):
            load()


ROW_SUMS = """func.func @f(%x: tensor<4x4096xf32>) -> tensor<4xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4xf32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4x4096xf32>) outs(%zeros : tensor<4xf32>) dimensions = [1]
  return %y : tensor<4xf32>
}"""


@pytest.mark.parametrize(
    ("source", "family", "accepted"),
    [(ROW_SUMS, "rdna3", [32]), (SOURCE, "rdna3", [32, 64]), (ROW_SUMS, "vp_android_baseline_2022", [8, 32, 64])],
    ids=["across lanes", "lane by lane", "portable"],
)
def test_another_subgroup_size(source, family, accepted):
    info = read_info(foreign("--iree-hal-target-device=vulkan", f"--iree-vulkan-target={family}", source=source), "m")
    assert [size for size in (8, 32, 64) if why_not_runnable(info, "vulkan", size) is None] == accepted


def test_a_build_for_another_family_is_right_or_refused(device):
    if not device.uri.startswith("vulkan"):
        pytest.skip("only Vulkan runs code for another subgroup size")
    built = foreign("--iree-hal-target-device=vulkan", "--iree-vulkan-target=rdna3", source=ROW_SUMS)
    try:
        program = srt.loads(built, device)
    except srt.LoadError as error:
        assert "subgroup size of 32, but this device's is" in str(error)
    else:
        assert program(np.ones((4, 4096), np.float32)).tolist() == [4096] * 4


def test_a_target_without_small_elements_is_right_or_refused(device):
    if not device.uri.startswith("vulkan"):
        pytest.skip("only Vulkan has such targets")
    source = """func.func @narrow(%x: tensor<?xi32>) -> tensor<?xi8> {
      %y = arith.trunci %x : tensor<?xi32> to tensor<?xi8>
      return %y : tensor<?xi8>
    }
    func.func @widen(%x: tensor<?xi16>) -> tensor<?xi32> {
      %y = arith.extsi %x : tensor<?xi16> to tensor<?xi32>
      return %y : tensor<?xi32>
    }
    func.func @twice(%x: tensor<3xi8>) -> tensor<3xi8> {
      %y = arith.addi %x, %x : tensor<3xi8>
      return %y : tensor<3xi8>
    }"""
    program = srt.loads(foreign("--iree-hal-target-device=vulkan", source=source), device)
    assert program.narrow([1, 2, 3, 4]).tolist() == program.widen([1, 2, 3, 4]).tolist() == [1, 2, 3, 4]
    odd = srt.asarray([1, 2, 3], np.int16, device=device)
    for call in (
        lambda: program.narrow([1, 2, 3]),
        lambda: program.widen([1, 2, 3]),
        lambda: program.twice(np.ones(3, np.int8)),
        lambda: program.widen(srt.read_barrier(odd)),
        lambda: srt.record(program.widen, odd),
    ):
        with pytest.raises(srt.ArgumentError, match="whole words"):
            call()


def test_another_architecture():
    triple, name = ("x86_64", "x86_64") if HOST == "arm_64" else ("aarch64", "arm_64")
    info = read_info(foreign(*GENERIC, f"--iree-llvmcpu-target-triple={triple}-linux-gnu"), "m")
    assert f"holds {name} code, but this machine is {HOST}" in why_not_runnable(info, "local-task")


@x86_only
def test_missing_cpu_features_are_refused_before_any_code_runs(tmp_path):
    # No CPU has both: XOP left AMD's line before AVX-512 joined it.
    (tmp_path / "m.vmfb").write_bytes(foreign(*GENERIC, "--iree-llvmcpu-target-cpu-features=+xop,+avx512f"))
    reason = why_not_runnable(read_info((tmp_path / "m.vmfb").read_bytes(), "m"), "local-task")
    assert "features that this one lacks" in reason
    assert "xop" in reason or "avx512f" in reason


def test_the_hosts_own_features_are_all_there():
    info = read_info(foreign(*CPU, "--iree-llvmcpu-target-cpu=host"), "m")
    assert info.targets[0].cpu_features
    assert why_not_runnable(info, "local-task") is None


def test_both_sources_of_cpu_features_agree():
    ours, numpy = vmfb_cpu._host_features(), vmfb_cpu._features_from_numpy()
    assert numpy
    assert {name for name, present in numpy.items() if present} <= {name for name, present in ours.items() if present}


@pytest.mark.parametrize(("major", "word"), [(15, "an older"), (18, "a newer")])
def test_another_iree_version(module, major, word):
    flatbuffer = zipfile.ZipFile(io.BytesIO(module)).read("module.fb")
    changed = flatbuffer.replace(struct.pack("<I", 17 << 16), struct.pack("<I", major << 16), 1)
    checksums = (struct.pack("<I", zlib.crc32(data)) for data in (flatbuffer, changed))
    with pytest.raises(srt.LoadError, match=rf"{word} IREE compiler: it needs bytecode version {major}\.0.*\nCompile"):
        read_info(module.replace(flatbuffer, changed).replace(*checksums), "m")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"func.func @f() { return }", "looks like MLIR"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"IRPA" + bytes(100), "parameter archive"),
        (b"\x93NUMPY" + bytes(100), "NumPy array"),
        (b"PK\x03\x04" + bytes(200), "not a .vmfb"),
        (b"?", "not a .vmfb"),
    ],
)
def test_other_files(data, message):
    with pytest.raises(srt.LoadError, match=f"(?s)^x.vmfb .*{message}"):
        read_info(data, "x.vmfb")


def test_every_truncation_is_named(module, bare):
    for data in (module, bare):
        for length in [*range(12, len(data) - 64, 97), len(data) - 64]:
            with pytest.raises(srt.LoadError, match="truncated"):
                read_info(data[:length], "m")


def test_damage_to_code_is_always_found(module):
    generator = random.Random(0)
    archive = zipfile.ZipFile(io.BytesIO(module))
    for code in (archive.read(name) for name in archive.namelist() if not name.endswith(".bin")):
        for _ in range(200):
            damaged = bytearray(module)
            damaged[module.index(code) + generator.randrange(len(code))] ^= 1 << generator.randrange(8)
            with pytest.raises(srt.LoadError, match="damaged"):
                read_info(damaged, "m")


def test_arbitrary_damage_raises_nothing_else(module, bare):
    generator, refused = random.Random(1), 0
    for data in [module, bare] * 1000:
        damaged = bytearray(data)
        for _ in range(8):
            damaged[generator.randrange(-500, 3000)] = generator.choice([0, 0x80, 0xFF, generator.randrange(256)])
        try:
            why_not_runnable(read_info(damaged, "m"), "local-task")
        except srt.LoadError:
            refused += 1
    assert refused > 1000

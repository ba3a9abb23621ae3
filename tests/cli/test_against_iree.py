"""The same command lines under `shortrt run` and under the real iree-run-module."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import shortrt as srt
from shortrt.cli import flags
from shortrt.hal.profiling import tool

SCALARS = ["--function=scalars", "--input=-1", "--input=0x10", "--input=1.23456789", "--input=1e20"]
BOTH = ["--function=both", "--input=2x3xf32=1 2 3 4 0 -6", "--input=2x3xf32=3 7 9 0 0 11"]


@pytest.fixture(scope="module")
def module(source):
    return srt.compile(source)


@pytest.fixture
def iree(module, cli):
    def run(*words):
        return subprocess.run([tool("iree-run-module"), f"--module={module}", *words], capture_output=True, text=True)

    with open("two.npy", "wb") as file:
        for value in (1, 2):
            np.save(file, np.full((2, 3), value, np.float32))
    np.arange(8, dtype=np.float32).tofile("raw.bin")
    Path("flags.txt").write_text('# both\n--function=both\n\n--input="2x3xf32=1 2 3 4 5 6"\n--input=@two.npy\n')
    return run


def same(value, *more):
    return ["--function=same", f"--input={value}", *more]


PRINTED = [
    *map(same, ["2x2xf32", "2x2xf32=", "2x2xf32=1", "f32=1.5", "2x2xf32=[[1,2],[3,4]]", "2x2xf32=1,2,3,4"]),
    *map(same, ["2x2x2xi8=1 2 3 4 5 6 7 255", "3xi32=0x10 010 -3", "2xui64=18446744073709551615 1", "2xi16=-5"]),
    *map(same, ["6xf32=1e-7 123456789 nan -inf -0 0x1p3", "2xf16=1.2345", "2xbf16=1.2345", "2xf64=1.23456789012"]),
    *(same(f"2x{name}=2") for name in ("f8E5M2", "f8E4M3FN", "f8E5M2FNUZ", "f8E4M3FNUZ", "f8E8M0FNU", "ui8", "ui16")),
    *map(same, ["0xf32", "2x0xf32=", "1xcf64=0000803F00000040", "(null)", "2x4xf32=@raw.bin", "40x40xi32=7"]),
    *(same("2x2x3xi32=1", f"--output_max_element_count={count}") for count in (0, 3, 4, 12, -1)),
    same("2xf32=1", "--output=-"),
    same("2xf32=1", "--output="),
    ["--function=pair", "--input=2xf32=@raw.bin", "--input=6xf32=+raw.bin"],
    ["--function=both", "--input=@two.npy", "--input=+two.npy"],
    ["--function=both", "--input=@two.npy", "--input=@two.npy"],
    ["--function=into", "--input=4xi32=1 2 3 4", "--input=&4xi32"],
    ["--function=nothing", "--device=local-task", "--module_mode=mmap", "--task_topology_group_count=1"],
    ["--function=scalars", "--input=4294967295", "--input=(null)", "--input=nan", "--input=-inf"],
    ["--function=scalars", "--input=0xf32", "--input=010", "--input=0x1p-1", "--input=1", "--print_statistics"],
    ["--function=both", "--input=2x3x*32=0000803f", "--input=2x3xf32=2"],
    ["--flagfile=flags.txt"],
    SCALARS,
    BOTH,
    [*BOTH, "--output=", "--output=-"],
]


@pytest.mark.parametrize("words", PRINTED, ids=" ".join)
def test_prints_the_same(words, iree, cli, module):
    theirs = iree(*words)
    assert theirs.returncode == 0, theirs.stderr
    assert cli("run", f"--module={module}", *words).out == theirs.stdout


def test_random_tensors_print_the_same(iree, cli, module):
    generator = np.random.default_rng(0)
    for dtype in ("f2", "f4", "f8", "u1", "u8", "c8") * 3:
        shape = generator.integers(1, 5, generator.integers(0, 4))
        np.save("x.npy", np.frombuffer(generator.bytes(1024), dtype)[: np.prod(shape)].reshape(shape))
        words = same("@x.npy", f"--output_max_element_count={generator.integers(1, 40)}")
        assert cli("run", module, *words).out.replace("-NAN", "NAN") == iree(*words).stdout.replace("-NAN", "NAN")


@pytest.mark.parametrize(
    "words",
    [
        [*BOTH, "--output=@{}.npy", "--output=+{}.npy"],
        [*BOTH, "--output=+{}.npy", "--output=+{}.npy"],
        [*BOTH, "--output=@{}.bin", "--output=+{}.bin"],
        [*BOTH, "--output=@{}.bin", "--output="],
        [*SCALARS, "--output=@{}.npy", *["--output=+{}.npy"] * 3],
        ["--function=buffer", "--input=&16xi32=5", "--output=@{}.npy"],
    ],
    ids=" ".join,
)
def test_writes_the_same(words, iree, cli, module):
    def contents(stem):
        [path] = Path().glob(f"{stem}.*")
        if path.suffix == ".bin":
            return path.read_bytes()
        with open(path, "rb") as file:
            arrays = [np.load(file) for _ in iter(lambda: file.peek(1), b"")]
        return [(array.dtype, array.shape, array.tobytes()) for array in arrays]

    for _ in range(2):  # the second time, the files exist
        assert iree(*(word.format("theirs") for word in words)).returncode == 0
        cli("run", module, *(word.format("ours") for word in words))
        assert contents("ours") == contents("theirs")


@pytest.mark.parametrize(
    "words",
    [
        same("2xf32=1 2", "--expected_output=2xf32=1 2.0001"),
        same("2xf32=1 2", "--expected_output=2xf32=1 2.0002"),
        same("2xf32=1 2", "--expected_output=2xf32=1 2.1", "--expected_f32_threshold=0.2"),
        same("f32=1000", "--expected_output=f32=1001", "--expected_rtol=0.01"),
        same("f16=1", "--expected_output=f16=1.001"),
        same("f16=1", "--expected_output=f16=1.002"),
        same("bf16=1", "--expected_output=bf16=1.008"),
        same("f64=1", "--expected_output=f64=1.01", "--expected_f64_threshold=0.1"),
        same("2xf32=nan inf", "--expected_output=2xf32=nan inf"),
        same("f32=nan", "--expected_output=f32=1"),
        same("f32=1", "--expected_output=f32=nan"),
        same("f32=0", "--expected_output=f32=-0", "--equality_mode=exact"),
        same("f32=1", "--expected_output=f32=1.00001", "--equality_mode=exact"),
        same("i32=1000000", "--expected_output=i32=1000001"),
        same("2xf32=1", "--expected_output=1x2xf32=1"),
        same("2xf32=1", "--expected_output=2xf64=1"),
        [*BOTH, "--expected_output=2x3xf32=-2 -5 -6 4 0 -17", "--expected_output=(ignored)"],
        [*BOTH, "--expected_output=2x3xf32=-2 -5 -6 4 0 -17"],
        ["--function=pair", "--input=*two.npy", "--expected_output=*two.npy"],
        ["--function=pair", "--input=@two.npy", "--input=@two.npy", "--expected_output=*two.npy"],
    ],
    ids=" ".join,
)
def test_reaches_the_same_verdict(words, iree, cli, module):
    theirs = iree(*words)
    assert ("[SUCCESS]" in theirs.stdout) != ("[FAILED]" in theirs.stdout), theirs.stderr
    ours = cli("run", module, *words, status=int("[FAILED]" in theirs.stdout))
    assert ours.out.splitlines()[1].split()[0] == theirs.stdout.splitlines()[1].split()[0]


def test_each_reads_what_the_other_prints(iree, cli, module):
    words = ["--function=signs", "--input=2xi8=200 1", "--input=2xi8=1 0", "--input=2xi8=-3"]
    ours, theirs = cli("run", module, *words).out, iree(*words).stdout
    assert "2xui8=200 1" in ours
    for printed in (ours, theirs):
        values = printed.splitlines()[2::2]
        again = ["--function=signs", *(f"--input={value}" for value in values)]
        assert (cli("run", module, *again).out, iree(*again).stdout) == (ours, theirs)
        cli("run", module, *words, *(f"--expected_output={value}" for value in values))


def test_every_flag_of_theirs_works_or_is_refused_by_name(iree, cli, module):
    listed = {line.lstrip("# ").partition("=")[0] for line in iree("--help").stdout.splitlines()}
    names = {name for name in listed if name.startswith("--") and " " not in name} - {"--help"}
    ours, manual = cli("run", "--help").out, (Path(__file__).parents[2] / "docs/command-line.md").read_text()
    assert len(names) > 60
    for name in names - {"--module_mode", "--parameter_mode"}:
        if f"{name} " not in ours:
            assert f"{name} is a flag of iree-run-module" in cli("run", module, f"{name}=1", status=2).err
    assert all(f"`{pattern}`" in manual for patterns in flags.UNSUPPORTED for pattern in patterns.split())

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import shortrt as srt

A = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
B = np.full((2, 3), 2, np.float32)
DIFFERENCE = "2x3xf32=[-1 0 1][2 3 4]"
WEIGHTS = {"w1": (16, 32), "b1": (32,), "w2": (32, 4), "b2": (4,)}


@pytest.fixture
def run(cli, source):
    np.save("a.npy", A)
    np.save("b.npy", B)
    return lambda function, *words, status=0: cli("run", source, f"--function={function}", *words, status=status)


def test_on_every_device(cli, programs, device):
    np.save("x.npy", x := np.arange(8, dtype=np.float32))
    cli("run", programs / "add.mlir", "--device", device.uri, "--input=@x.npy", "--input=8xf32=2", "--output=@y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), x + 2, strict=True)


@pytest.mark.parametrize(
    "words",
    [
        ["--input", "b=@b.npy", "--input", "a=@a.npy"],
        ["--input=b=2x3xf32=2", "--input=@a.npy"],
        ["--input=@named.npz"],
        ["--input=@named.safetensors"],
        ["--input=@ordered.npz"],
        ["--input=b=@named.npz", "--input=@named.safetensors:a"],
        ["--input=*two.npy"],
    ],
    ids=" ".join,
)
def test_ways_to_give_inputs(words, run):
    np.savez("named.npz", b=B, labels=A, a=A)
    np.savez("ordered.npz", A, B)
    safetensors.numpy.save_file({"b": B, "a": A}, "named.safetensors")
    Path("two.npy").write_bytes(Path("a.npy").read_bytes() + Path("b.npy").read_bytes())
    assert DIFFERENCE in run("both", *words).out


@pytest.mark.parametrize("name", ["A.NPY", "with space.npy", "a=b.npy", "données 数.npy", "a:b.npy"])
@pytest.mark.parametrize("array", [np.asfortranarray(A), A.astype(">f4")], ids=["fortran", "big-endian"])
def test_files_as_people_save_them(name, array, run):
    with open(name, "wb") as file:
        np.lib.format.write_array(file, array, (3, 0))
    run("both", f"--input=@{name}", "--input=@b.npy", f"--output=@out {name}", "--output=")
    np.testing.assert_array_equal(np.load(f"out {name}"), A - B, strict=True)
    run("same", f"--input=x=@{name}", f"--expected_output=@{name}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_flag_files(encoding, end, run):
    lines = ["--input = a=@a.npy  # the first", "", "  // a comment", "--flagfile inner.txt", "# another"]
    Path("flags.txt").write_bytes(end.join(lines).encode(encoding))
    Path("inner.txt").write_text("--input='b=2x3xf32=[2 2 2][2 2 2]' \n")
    assert DIFFERENCE in run("both", "--flagfile=flags.txt").out


def test_mlir_from_a_windows_editor(cli, programs):
    text = (programs / "add.mlir").read_text().replace("\n", "\r\n\r\n")
    Path("Mon modèle=1.MLIR").write_bytes(text.encode("utf-8-sig"))
    assert "8xf32=3 3" in cli("run", "Mon modèle=1.MLIR", "--input=8xf32=1", "--input=8xf32=2").out


@pytest.mark.parametrize(("function", "dtype"), [("same", ml_dtypes.bfloat16), ("eighths", ml_dtypes.float8_e4m3fn)])
def test_types_that_npy_cannot_name(function, dtype, run):
    np.save("x.npy", x := np.array([1.5, -2], dtype))
    assert "=1.5 -2" in run(function, "--input=@x.npy").out
    run(function, "--input=@x.npy", "--output=@y.npy", "--expected_output=@x.npy")
    assert np.load("y.npy").tobytes() == x.tobytes()


def test_four_bit_values(run):
    assert "3xi4=1 -2 3" in run("same", "--input=3xi4=1 -2 3").out
    assert "3xi4=1..." in run("same", "--input=3xi4=1 -2 3", "--output_max_element_count=1").out
    run("same", "--input=3xi4=1 -2 3", "--output=@x.bin")
    assert Path("x.bin").read_bytes() == b"\xe1\x03"
    assert "3xi4=1 -2 3" in run("same", "--input=3xi4=@x.bin").out


def test_signless_integers_match_either_sign(run):
    words = ["--input=2xi8=-56", "--input=2xi1=true false", "--input=2xui8=200"]
    assert run("signs", *words).out.splitlines()[2::2] == ["2xui8=200 200", "2xi8=1 0", "2xi8=-56 -56"]
    np.save("u.npy", np.uint8([200, 200]))
    run("signs", *words, "--expected_output=2xi8=200", "--expected_output=2xi1=1 0", "--expected_output=@u.npy")
    assert "uint8" in run("signs", "--input=2xsi8=-56", *words[1:], status=2).err


def test_printed_scalars_and_buffers_read_back(run):
    first = run("scalars", "--input=-1", "--input=5", "--input=0.5", "--input=+2").out
    values = [line.partition(": ")[2] for line in first.splitlines()[1:]]
    assert run("scalars", *(f"--input={value}" for value in values)).out == first
    run("scalars", *(f"--{flag}={value}" for value in values for flag in ("input", "expected_output")))
    printed = run("buffer", "--input=&2xi16=1 2").out.splitlines()[-1]
    assert printed == "&4xi8=1 0 2 0"
    run("buffer", f"--input={printed}", "--expected_output=&2xi16=1 2")


def test_archives_out_and_back_in(run):
    for name, load in (("out.npz", np.load), ("out.safetensors", safetensors.numpy.load_file)):
        run("both", "--input=@a.npy", "--input=@b.npy", f"--output=@{name}")
        assert {key: value.tolist() for key, value in load(name).items()} == {
            "difference": (A - B).tolist(),
            "quotient": (A / B).tolist(),
        }
        run("both", "--input=@a.npy", "--input=@b.npy", f"--expected_output=@{name}")


def test_random_inputs_follow_the_seed(run):
    def values(*words):
        return run(*words, "--json").json["results"][0]["values"]

    assert (
        values("both", "--random") == values("both", "--random", "--seed=0") != values("both", "--random", "--seed=1")
    )
    assert values("both", "--random", "--input=b=2x3xf32=0") == values("same", "--input=2x3xf32=random")
    assert set(values("same", "--input=100xi64=random")) == {0, 1}
    assert set(values("same", "--input=100xi64=random(-1,2)")) == {-1, 0, 1}
    assert np.std(values("same", "--input=1000xf16=random")) == pytest.approx(1, abs=0.1)


def test_a_mismatch_is_described(run):
    words = ["--input=@a.npy", "--input=@b.npy", "--expected_output=difference=2x3xf32=-1 0.5 1 2 3 7"]
    line = "[FAILED] result[0]: 2 of 6 elements differ; the worst is at index [1, 2]: got 4.0, expected 7.0"
    assert line in run("both", *words, status=1).out
    report = run("both", *words, "--json", status=1).json
    [check] = report["checks"]
    assert (report["match"], check["mismatches"], check["worst_index"], check["expected"]) == (False, 2, [1, 2], 7)


def test_json(run):
    report = run("same", "--input=2x2xf32=nan -inf 0.5 4", "--json", "--output_max_element_count=3").json
    values = {"values": ["nan", "-inf", 0.5], "complete": False}
    assert report["results"] == [{"name": "output0", "dtype": "float32", "shape": [2, 2], **values}]


def test_parameters_and_the_only_function(cli, programs):
    generator = np.random.default_rng(0)
    w = {name: generator.standard_normal(shape, np.float32) for name, shape in WEIGHTS.items()}
    safetensors.numpy.save_file(w, "lr=0.1.safetensors")
    np.save("y.npy", np.maximum(np.ones((3, 16), np.float32) @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"])
    words = ["run", programs / "mlp.mlir", "--input=x=3x16xf32=1", "--expected_output=@y.npy"]
    cli(*words, "--parameters=model=lr=0.1.safetensors")
    cli(*words, "--parameters=lr=0.1.safetensors")
    assert "w1" in cli(*words, status=2).err
    np.savez("w.npz", **w)
    assert "dict(np.load(path))" in cli(*words, "--parameters=w.npz", status=2).err
    assert "Did you mean --parameters?" in cli(*words, "--parameter=w.npz", status=2).err
    assert (
        "--input=1x16xf32=random" in cli(*words[:2], "--parameters=model=lr=0.1.safetensors", "--random", status=2).err
    )


def test_linked_modules(cli):
    Path("library.mlir").write_text(
        "module @library { func.func @twice(%x: i32) -> i32 { %0 = arith.addi %x, %x : i32\n return %0 : i32 } }"
    )
    Path("main.mlir").write_text(
        "func.func private @library.twice(i32) -> i32\n"
        "func.func @main(%x: i32) -> i32 { %0 = func.call @library.twice(%x) : (i32) -> i32\n return %0 : i32 }"
    )
    assert "i32=42" in cli("run", "--module=library.mlir", "--module=main.mlir", "--input=21").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["same", "--input=2x3xf32=@a.npy"], "is a .npy file"),
        (["same", "--input=7xf32=@raw.bin"], "takes 28 bytes, but raw.bin has 24"),
        (["same", "--input=5xf32=@raw.bin"], "raw.bin has 24 bytes, but reading it as 5xf32 ends after 20"),
        (["same", "--input=@raw.bin"], "is not a .npy"),
        (["same", "--input=2x2xf32=1 2 3"], "4 elements, but 3 values"),
        (["same", "--input=99999999x99999999xf32=0"], "too large"),
        (["same", "--input=@missing.npy"], "No such file"),
        (["same", "--input=@."], "Is a directory"),
        (["same", "--input=a.npy"], "Write @a.npy"),
        (["same", "--input="], "no value"),
        (["same", "--input=3"], "needs its shape and type"),
        (["same", "--input=2xf32=random(2,1)"], "low below high"),
        (["same", "--input=2xi8=random(0,300)"], "does not fit"),
        (["same", "--input=f32=1", "--input=f32=1"], "takes 1 input, but 2 were given"),
        (["same", "--input=f32=1", "--output=y.npy"], "write @FILE"),
        (["same", "--input=f32=1", "--output=@no/y.npy"], "there is no folder no"),
        (["same", "--input=f32=1", "--expected_output=f32=random"], "only an input"),
        (["pair", "--input=@a.npy", "--input=+a.npy"], "no more arrays"),
        (["both", "--input=@a.npy"], "b got no value"),
        (["both", "--input=c=@a.npy"], "The inputs are: a, b"),
        (["both", "--input=a=@a.npy", "--input=a=@a.npy"], "already has a value"),
        (["both", "--input=@other.npz"], "holds 'p', 'q'"),
        (["both", "--input=@other.npz:a"], "has no array 'a'"),
        (["both", "--input=2x3xf64=1", "--input=@b.npy"], "float32[2, 3], but got float64[2, 3]"),
        (["both", "--random", "--output=-"], "has 2 results, but --output is given 1 time"),
        (["scalars", "--input=1.5", "--random"], "not an integer"),
        (["missing"], "has no function 'missing'"),
        ([""], "both(a: float32[2, 3]"),
        (["nothing", "--device=tpu"], "local-task"),
        (["nothing", "--device=local-task", "--device=local-sync"], "--device is given more than once"),
        (["nothing", "--inptu=1"], "--inptu"),
        (["nothing", "--expected_rtol=-1"], "zero or more"),
        (["nothing", "--flagfile=loop.txt"], "includes itself"),
        (["nothing", "--flagfile=title.txt"], "title.txt, line 2"),
        (["nothing", "--flagfile=a.npy"], "is not text"),
        (["nothing", "--flagfile=missing.txt"], "No such file"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_mistakes_are_named(words, message, run):
    A.tofile("raw.bin")
    np.savez("other.npz", p=A, q=B)
    Path("loop.txt").write_text("--flagfile=loop.txt")
    Path("title.txt").write_text("\nMy flags")
    assert message in run(*words, status=2).err


def test_a_failed_run_leaves_files_as_they_were(run, cli, programs):
    Path("old.npy").write_bytes(b"old")
    before = sorted(os.listdir())
    run("same", "--input=f32=1", "--output=@old.npy", "--expected_output=f32=2", status=1)
    run("pair", "--input=f32=1", "--input=(null)", "--output=@old.npy", "--output=@new.npy", status=2)
    run("pair", "--input=f32=1", "--input=2xi4", "--output=+old.npy", "--output=@new.safetensors", status=2)
    words = ["--input=2x4xf32", "--input=position=9", "--random", "--output=@old.npy"]
    assert "outside the cache" in cli("run", programs / "cache_update.mlir", *words, status=2).err
    assert (Path("old.npy").read_bytes(), sorted(os.listdir())) == (b"old", before)


def test_an_output_may_replace_its_input(run):
    run("both", "--input=@a.npy", "--input=@b.npy", "--output=@b.npy", "--output=@a.npy")
    assert (np.load("b.npy").tolist(), np.load("a.npy").tolist()) == ((A - B).tolist(), (A / B).tolist())


def test_standard_input_and_pipes(cli, programs):
    def run(*words, given):
        done = subprocess.run([sys.executable, "-m", "shortrt", "run", *words], input=given, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    module = srt.compile(programs / "add.mlir")
    for given in (module.read_bytes(), (programs / "add.mlir").read_bytes()):
        assert b"8xf32=3 3" in run("--module=-", "--input=8xf32=1", "--input=8xf32=2", given=given)
    ones = np.ones(8, np.float32)
    words = ["--input=8xf32=@/dev/stdin", "--input=8xf32=2", "--output=@/dev/stdout"]
    assert run(module, *words, given=ones.tobytes()) == b"EXEC @add\n" + (ones + 2).tobytes()

from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import shortrt as srt

X = np.array([[0, 1, np.nan], [3, np.inf, 8]], np.float32)


def test_a_program(cli, programs):
    path = srt.compile(programs / "mlp.mlir")
    report = cli("inspect", path, "--json").json
    [function] = report["functions"]
    assert function["signature"] == "predict(x: float32[?, 16]) -> y: float32[?, 4]"
    assert function["inputs"] == [{"name": "x", "kind": "tensor", "dtype": "float32", "shape": [None, 16]}]
    assert "fenced" in function["calling_models"]
    assert {"scope": "model", "key": "w1", "nbytes": 2048, "type": "tensor<16x32xf32>"} in report["parameters"]
    assert (report["nbytes"], report["runnable"]) == (path.stat().st_size, True)
    out = cli("inspect", path).out
    assert all(text in out for text in (function["signature"], "io_parameters", "w1", "yes, on local-task", "CPU"))


@pytest.mark.needs_compiler
def test_a_program_for_a_device_that_is_not_here(cli, programs):
    if any(device.uri == "hip" for device in srt.devices()):
        pytest.skip("this machine has the device")
    report = cli("inspect", srt.compile(programs / "add.mlir", "hip:gfx942"), "--json").json
    assert (report["targets"][0]["architecture"], report["runnable"]) == ("gfx942", False)
    assert "Cannot open the device 'hip'" in report["why_not"]


def test_arrays(cli):
    np.savez_compressed("a.npz", **{"x": X, "\x1b[2Jn": np.arange(3)})
    x, n = cli("inspect", "a.npz", "--json").json["arrays"]
    statistics = {"min": 0, "max": 8, "mean": 3, "std": pytest.approx(np.std([0, 1, 3, 8])), "nans": 1, "infs": 1}
    assert x == {"name": "x", "dtype": "float32", "shape": [2, 3], "nbytes": 24, "zeros": 1, **statistics}
    assert n["max"] == 2
    out = cli("inspect", "a.npz").out
    assert "\x1b" not in out
    assert "2 arrays, 48 B" in out


def test_untyped_parameters(cli):
    rt.save_archive_file({"w": X}, "w.irpa")
    np.save("x.npy", X)
    assert "--dtype" in cli("inspect", "w.irpa").out
    assert cli("inspect", "w.irpa", "--dtype=f32", "--json").json["arrays"][0]["max"] == 8
    cli("inspect", "w.irpa", "x.npy")


def test_differences(cli):
    np.savez("a.npz", same=np.asfortranarray(X), near=X + np.float32(0.01), shape=X, extra=X)
    safetensors.numpy.save_file({"same": X, "near": X, "shape": X.reshape(3, 2)}, "b.safetensors")
    report = cli("inspect", "a.npz", "b.safetensors", "--json", status=1).json
    assert [array["match"] for array in report["arrays"]] == [True, False, False, False]
    out = cli("inspect", "a.npz", "b.safetensors", status=1).out
    assert all(text in out for text in ("near: 4 of 6 elements", "shape: shapes differ", "extra: only in a.npz"))
    cli("inspect", "a.npz:near", "--atol=0.02", "b.safetensors:same")


def test_a_plot_shows_one_nan_in_a_million(cli):
    def magenta():
        cli("inspect", "$x_{.npy", "--plot", "out.png")
        return (np.asarray(Image.open("out.png").convert("RGB")) == (255, 0, 212)).all(axis=-1).sum()

    np.save("$x_{.npy", x := np.random.default_rng(0).standard_normal((1000, 1000), np.float32))
    assert magenta() == 0
    x[501, 333] = np.nan
    np.save("$x_{.npy", x)
    assert magenta() > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.npy"], "No such file"),
        (["empty.vmfb"], "is empty"),
        (["notes.txt"], "is not a .npy"),
        (["two.npz", "--plot=out.png"], "Pick one as FILE:KEY"),
        (["two.npz:a", "--plot=out.txt"], "must end in .png"),
        (["two.npz:b", "--plot=out.png"], "It is empty"),
        (["two.npz", "--dtype=real"], "not an element type"),
    ],
)
def test_mistakes_are_named(words, message, cli):
    Path("empty.vmfb").touch()
    Path("notes.txt").write_text("hello")
    np.savez("two.npz", a=X, b=X[:0])
    assert message in cli("inspect", *words, status=2).err

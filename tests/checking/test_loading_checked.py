"""The check of real builds: what a load does with its verdict, and what it records."""

import json
import os
import platform
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

import shortrt as srt
from shortrt.checking import checker
from shortrt.cli import main
from shortrt.compiler.driver import attempts, cache, process

from onnx_support import floats, made, parse

pytestmark = pytest.mark.needs_compiler

MODEL = parse(
    """(float[b, s, 8] x) => (float[b, s, 4] y, float[b, s, 8] active) {
        active = Relu(x)
        flipped = Slice(active, last, before, last, last)
        scaled = Mul(flipped, two)
        product = MatMul(scaled, w)
        y = Softmax(product)
    }""",
    last=[-1],
    before=[-100],
    two=np.float32(2),
    w=floats(8, 4),
)


@pytest.fixture
def path(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def run_broken(tmp_path, run_python):
    """Run code with a copy of shortrt in which one piece of text is replaced."""

    def run(file, old, new, code):
        copy = shutil.copytree(Path(srt.__file__).parent, tmp_path / "broken" / "shortrt")
        text = (copy / file).read_text()
        assert text.count(old) == 1
        (copy / file).write_text(text.replace(old, new))
        start = f"import sys; sys.path.insert(0, {str(copy.parent)!r})\nimport numpy as np, shortrt as srt\n"
        return run_python(start + code, timeout=600, env={"SHORTRT_CACHE": str(tmp_path / "cache")})

    return run


def test_a_broken_pass_is_refused_by_node(path, run_broken, tmp_path):
    code = f"""
from shortrt.cli import main
try:
    srt.load({str(path)!r})
except srt.CompileError as error:
    print(error)
assert not list(__import__("pathlib").Path({str(tmp_path)!r}).glob("cache/*/*/*.vmfb"))
assert main(["check", {str(path)!r}, "--json"]) == 1
"""
    done = run_broken("compiler/graph/operators/shaping.py", "starts[axis] + i * strides[axis]", "i", code)
    assert done.returncode == 0, done.stderr
    *error, line = done.stdout.splitlines()
    assert "The first node that differs is 'Slice flipped'" in error[1] and "check=False" in error[1]
    report = json.loads(line)
    assert (report["verdict"], report["node"]) == ("differs", "Slice flipped")
    assert [(output["name"], output["match"]) for output in report["outputs"]] == [("y", False), ("active", True)]


def test_a_broken_kernel_gives_way_to_a_plainer_recipe(path, run_broken):
    code = f"""
x = np.random.default_rng(0).standard_normal((2, 3, 8), np.float32)
right = srt.load({str(path)!r})(x)[0]
import onnxruntime
assert srt.compare(right, onnxruntime.InferenceSession({str(path)!r}).run(None, {{"x": x}})[0], atol=1e-5)
report = srt.check({str(path)!r})
print(bool(report), report.recipe, report.rejected["kernels"])
"""
    done = run_broken("kernels/layers/panels.py", "step(i + j)", "step(i)", code)
    assert done.stdout == "True plain MatMul product\n", done.stderr
    assert "With the recipe 'kernels'" in done.stderr and "differs from ONNX Runtime" in done.stderr


def test_a_match_is_recorded_and_not_checked_again(path, own_cache, monkeypatch, capsys, device):
    unchecked = srt.compile(path, device, check=False)
    assert made(unchecked)[2:] == ("unchecked", "the check was turned off")
    monkeypatch.setattr(attempts, "run", None)  # the same build serves
    vmfb = srt.compile(path, device)
    on_cpu = device.uri.startswith("local")
    assert made(vmfb) == (("kernels", {"dense": 1}, "match", "") if on_cpu else ("kernels", {}, "match", ""))
    monkeypatch.setattr(checker, "Judge", None)
    assert srt.compile(path, device) == srt.compile(path, device, check=False) == vmfb
    assert main(["inspect", str(vmfb)]) == 0
    assert f"recipe        {made(vmfb).recipe}" in (shown := capsys.readouterr().out)
    assert "check         matches its reference" in shown


def test_the_report(path, capsys):
    report = srt.check(path, {"x": srt.asarray(floats(1, 1, 8))})
    assert report and (report.verdict, report.node, report.recipe) == ("match", None, "kernels")
    assert [(o.name, o.match, o.error < 1e-5) for o in report.outputs] == [("y", True, True), ("active", True, True)]
    assert main(["check", str(path), "--shape", "x=2x3x8", "--random"]) == 0
    assert capsys.readouterr().out.startswith("The build by the recipe 'kernels' matches ONNX Runtime.\n  y: largest")


def test_samples_are_checked_once_each(path, monkeypatch):
    srt.load(path)
    seen = []
    judge = checker.Judge
    monkeypatch.setattr(checker, "Judge", lambda *a: seen.append(a[1]) or judge(*a))
    x = np.random.default_rng().standard_normal((1, 2, 8), np.float32)
    for _ in range(2):
        srt.load(path, check=[x])
    assert len(seen) == 1 and seen[0][0] is x
    with pytest.raises(srt.ArgumentError, match=r"'x' must be float32\[\?, \?, 8\], but got float64\[1, 2, 8\]"):
        srt.load(path, check=[x.astype(np.float64)])
    with pytest.raises(srt.ArgumentError, match="inputs are 'x', but got 'image'"):
        srt.load(path, check={"image": x})


def test_what_can_run_here_is_checked_and_the_rest_says_why(path, programs):
    here, foreign = ("x86-64", "aarch64")[:: 1 if platform.machine() == "x86_64" else -1]
    assert made(srt.compile(path, f"cpu:{here}")).verdict == "match"
    assert "does not run here" in made(srt.compile(path, f"cpu:{foreign}")).reason
    with pytest.raises(srt.ArgumentError, match="does not run here"):
        srt.compile(path, f"cpu:{foreign}", check=[floats(1, 1, 8)])
    assert "chip by name" in made(srt.compile(path, "hip:gfx942")).reason
    assert made(srt.compile(programs / "add.mlir")) == ("plain", {}, "unchecked", "MLIR has no reference")
    for call in (lambda: srt.check(programs / "add.mlir"), lambda: srt.load(programs / "add.mlir", check=[1, 2])):
        with pytest.raises(srt.ArgumentError, match="has no reference"):
            call()


@pytest.mark.parametrize(("kills", "recipe", "cached"), [(1, "kernels", True), (2, "plain", False)])
def test_a_killed_compiler_does_not_decide_what_is_cached(path, own_cache, monkeypatch, kills, recipe, cached):
    start, victims = process.subprocess.Popen, iter(range(kills))

    def start_and_kill(*args, **options):
        child = start(*args, **options)
        if next(victims, None) is not None:
            os.kill(child.pid, signal.SIGKILL)
        return child

    monkeypatch.setattr(process.subprocess, "Popen", start_and_kill)
    vmfb = srt.compile(path, check=False)
    assert (made(vmfb).recipe, vmfb.is_relative_to(cache.folder())) == (recipe, cached)
    assert bool(list(cache.folder().glob("*/*.vmfb"))) == cached


@pytest.mark.parametrize(
    ("exported", "words"),
    [
        (lambda noise, y: (y * 1.1, noise), r"elements of 'output0' differ.*float32\[4\]"),
        (lambda noise, y: (y[:3], noise), r"'output0' is float32\[3\] instead of float32\[4\]"),
    ],
)
def test_an_export_that_differs_from_its_module_is_refused(exported, words):
    """The example is all zeros, and the other result is random."""
    torch = pytest.importorskip("torch")

    class Faulty(torch.nn.Module):
        def forward(self, x):
            noise, y = torch.rand_like(x), x * 2
            return exported(noise, y) if torch.compiler.is_exporting() else (y, noise)

    with pytest.raises(srt.CompileError, match=words):
        srt.load(Faulty().eval(), example=(torch.zeros(4),))


def test_rounding_inside_a_module_is_measured_on_its_graph():
    """Its only input is token ids, so no noise on the inputs could explain what bf16 does."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    net = torch.nn.Sequential(torch.nn.Embedding(50, 64), layer, layer, layer).to(torch.bfloat16).eval()
    assert made(srt.compile(net, example=(torch.randint(50, (2, 40)),))).verdict == "match"

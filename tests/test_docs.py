"""The examples in the README, the docs and the docstrings run, and the links lead somewhere."""

import doctest
import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import shortrt as srt
from shortrt.cli import main

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [path for path in sorted((ROOT / "shortrt").rglob("*.py")) if ">>> " in path.read_text(encoding="utf-8")]

pytestmark = pytest.mark.needs_compiler


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)


def pages_with(language):
    return [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * ("<!-- slow -->" in page.read_text("utf-8")))
        for page in PAGES
        if blocks(page, language)
    ]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "programs").symlink_to(ROOT / "programs")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page, run_python):
    done = run_python("\n".join(blocks(page, "python")), timeout=900, env={"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    assert (done.returncode, done.stderr * (page.name != "batch.md")) == (0, ""), done.stderr  # it shows progress


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.name, marks=[pytest.mark.slow] * (path.stem in ("model", "check")))
        for path in MODULES
    ],
)
def test_docstrings(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module, extraglobs={"np": np, **{n: getattr(srt, n) for n in srt.__all__}})
    assert attempted and not failed


def test_every_public_name_has_an_example_and_every_member_a_docstring():
    public = {name: getattr(srt, name) for name in srt.__all__}
    assert [name for name, value in public.items() if ">>> " not in value.__doc__] == []
    classes = [value for value in public.values() if inspect.isclass(value) and not issubclass(value, Exception)]
    assert [(c, m) for c in classes for m in dir(c) if m[0] != "_" and not inspect.getdoc(getattr(c, m))] == []


@pytest.mark.parametrize("page", pages_with("console"))
@pytest.mark.slow
def test_console_examples(page, capsys):
    """Each prints the words that the page shows. Its numbers depend on the files."""
    rng = np.random.default_rng(0)
    shapes = {"w1": (16, 32), "b1": 32, "w2": (32, 4), "b2": 4}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, "good.safetensors")
    weights["w2"][3, 1] = np.nan
    save_file(weights, "weights.safetensors")
    srt.compile("programs/mlp.mlir", "cpu:x86-64-v3", output="mlp.vmfb")

    def words(text):
        return re.findall(r"\b[A-Za-z]\w*", text)

    for block in blocks(page, "console"):
        command, _, expected = block.partition("\n")
        assert main(shlex.split(command)[2:]) in (0, 1)
        assert words(capsys.readouterr().out) == words(expected)


@pytest.mark.slow
def test_shell_examples():
    import onnx

    model = """<ir_version: 8, opset_import: ["": 17]> f (int64[n, t] input_ids, int64[n, t] attention_mask)
        => (int64[n, t] y) { y = Mul(input_ids, attention_mask) }"""
    onnx.save(onnx.parser.parse_model(model), "model.onnx")
    ids = np.ones((40, 128), np.int64)
    np.save("ids.npy", ids)
    np.save("masks-0.npy", ids)
    np.savez("samples.npz", input_ids=ids, attention_mask=ids)
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [line for line in lines if line.startswith("shortrt ") and "--ray" not in line]
    assert commands
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command in commands:
        subprocess.run(command, shell=True, check=True, timeout=900, env=os.environ | {"PATH": path})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

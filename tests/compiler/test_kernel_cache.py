"""A model compiles only the kernels that no earlier model needed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import shortrt as srt
from shortrt.compiler.backend.library import Batch
from shortrt.compiler.driver import cache
from shortrt.tools.origins import read_origins

from onnx_support import assert_agrees, floats, parse

pytestmark = pytest.mark.needs_compiler


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_spares", [])
    return tmp_path / "cache"


def model(last="Softmax", scale=1):
    graph = f"(float[n, 8] x) => (float[n, 8] y) {{ h = MatMul(x, w)  y = {last}(h) }}"
    return parse(graph, w=floats(8, 8) * scale)


def run(*options):
    """Gives the names of its kernels."""
    assert_agrees(model(*options), [floats(3, 8)])
    return {each["name"] for each in read_origins(srt.compile(model(*options), check=False))["dispatches"]}


def stored(suffix):
    return list(cache.folder().glob(f"*/*.{suffix}"))


def written(*suffixes):
    """A file that is written again is another file."""
    return {path: path.stat().st_ino for suffix in suffixes for path in stored(suffix)}


def compiled():
    return sorted(name for path in stored("kernels") for name in Batch.from_bytes(path.read_bytes()).names)


def test_only_what_is_missing_or_damaged_is_compiled():
    first = run()
    assert compiled() == sorted(first)
    before = written("kernels", "program")
    run("Softmax", 2)
    assert written("kernels", "program") == before
    second = run("LogSoftmax")
    assert first & second and second - first and compiled() == sorted(first | second)

    for scale, suffixes in enumerate([("kernels", "program"), ("index",)], 3):
        for path in written(*suffixes):
            path.write_bytes(path.read_bytes()[:-9])
        run("Softmax", scale)
    assert cache.clear() and not stored("kernels") + stored("program") + stored("index")


def test_kernels_count_towards_the_limit(monkeypatch):
    monkeypatch.setenv("SHORTRT_CACHE_LIMIT", "1kB")
    run()
    assert not stored("kernels") + stored("program") + stored("index")


def test_an_unwritable_folder(folder):
    folder.write_text("a file where the folder should be, which stops root too")
    run()


def test_models_that_compile_at_once_leave_all_their_kernels():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, ["Softmax", "LogSoftmax"]))
    before = written("kernels")
    run("Softmax", 2), run("LogSoftmax", 2)
    assert written("kernels") == before

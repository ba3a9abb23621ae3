"""What releases have stored. These samples are never made again: each later release must open them as they are.

The batch folders are opened in tests/tools/test_batch_resume.py.
"""

import json
import pickle
import platform
from pathlib import Path

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import Target
from shortrt.compiler.driver import cache, provenance
from shortrt.tools.origins import place, read_origins
from shortrt.tuning import search as tuning

on_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="the sample is x86-64 code")


@on_x86
def test_a_compiled_program():
    update = srt.load(Path(__file__).with_name("update_v1.vmfb")).update
    assert str(update.signature) == (
        "update(cache: float32[?, 4] (written), row: float32[4], position: int64) -> float32[?, 4]"
    )
    memory = srt.zeros((3, 4), np.float32)
    update(memory[1:], position=1, row=[1, 2, 3, 4])
    assert memory.numpy().tolist() == [[0] * 4, [0] * 4, [1, 2, 3, 4]]


@on_x86
def test_pickles():
    stored = pickle.loads(Path(__file__).with_name("objects_v1.pickle").read_bytes())
    assert stored["array"].numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert srt.DeviceArray(stored["storage"], 6, np.float32).numpy().tolist() == list(range(6))
    assert (stored["layout"], stored["device"]) == (srt.Layout((3, 2), (1, 3)), srt.device("local-sync"))
    for update in (stored["program"], stored["function"]):
        assert update(np.zeros((2, 4), np.float32), [1, 2, 3, 4], 1).numpy().tolist() == [[0] * 4, [1, 2, 3, 4]]


@on_x86
def test_a_module_with_its_structure_its_origins_and_the_record_of_its_build():
    path = Path(__file__).with_name("module_v1.vmfb")
    out = srt.load(path)(np.float32([[1, 1], [1, 2]]), {"shift": [10, 20]})
    assert (out.y.tolist(), out.pair[0].tolist(), out.pair[1]) == ([[3.5, 0], [5.5, 2]], [[13.5, 20], [15.5, 22]], None)
    assert provenance.read(path.read_bytes())[:3] == ("kernels", {"dense": 1}, "unchecked")
    origins = read_origins(path)
    placed = place(origins, origins["dispatches"][0]["name"], [(7, 2), (2,)])
    assert (placed.nodes[0][0], placed.shape) == ("Gemm node_linear", [7, 2])


@on_x86
def test_a_saved_language_model():
    """The expected values are NumPy's, in float64."""
    model = srt.LanguageModel(Path(__file__).with_name("language_v1"))
    np.testing.assert_allclose(model.logits([256, 104, 105])[-1, :4], [-0.28876, -0.42735, -1.44484, -0.69674], 1e-3)
    assert model.generate([{"role": "user", "content": "hi"}], max_tokens=4).text == "\x1c\x1c\x1c9"


@pytest.mark.parametrize(
    ("contents", "name", "recorded", "built"),
    [
        (b"func.func @f() { return }", "94a54be335a52d51bb5e5cc6b7d42269", "tiled", "tiled"),
        (b"\x08\x0a" * 200_000, "fe11e46b7a30d440580971cbcc0fe058", "kernels, long blocks", "kernels, long blocks"),
        (b"\x08\x0a" * 200_000, "fe11e46b7a30d440580971cbcc0fe058", "kernels, tiled", "default"),
    ],
    ids=["small MLIR", "large ONNX", "a recipe that is gone"],
)
def test_a_tuning_record(tmp_path, monkeypatch, contents, name, recorded, built):
    """It is found under the name that it was given, and the recipe that it names is the one that is built."""
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "resolve_target", lambda _: Target("cpu", "x86-64", True, ()))
    monkeypatch.setattr(tuning, "host_cpu", lambda: "a CPU")
    monkeypatch.setattr(tuning.os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr(tuning, "build", lambda *_, recipe, **__: recipe.name if recipe else "default")
    monkeypatch.setattr(tuning, "_search", lambda *_: pytest.fail("the record was not found"))
    record = cache.folder() / "tuning" / f"{name}.json"
    record.parent.mkdir(parents=True)
    (tmp_path / "source").write_bytes(contents)
    record.write_text(json.dumps({"version": 1, "recipe": recorded}))
    for _ in range(2):  # by then it has a name that is quicker to find
        assert tuning.tuned(tmp_path / "source", srt.device(), samples=[np.zeros(3)]) == built
        record.unlink(missing_ok=True)

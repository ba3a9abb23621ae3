"""The benchmark's counts and verdicts. Nothing here depends on a time."""

import json
import math
import subprocess
import sys
from importlib.util import find_spec

import bench
import numpy as np
import onnx
import pytest
from architectures.catalogue import ARCHITECTURES
from architectures.definition import SIZES

from benchmarks import floors, interfaces, zoo
from benchmarks.harness import Row
from benchmarks.peers import Contender, disagreement
from benchmarks.subjects import Subject

needs_frameworks = pytest.mark.skipif(
    not all(map(find_spec, ("torch", "jax", "openvino"))), reason="PyTorch, JAX or OpenVINO is not installed"
)


def saved(folder, graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> main {graph}')
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    onnx.save(model, path := folder / "model.onnx")
    return path


@pytest.mark.parametrize(
    ("nodes", "x", "weights", "multiplications"),
    [
        ("y = MatMul(x, w)", (2, 3, 5), {"w": (5, 7)}, 2 * 3 * 5 * 7),
        ("y = Gemm<transA = 1, transB = 1>(x, w)", (5, 3), {"w": (7, 5)}, 3 * 5 * 7),
        ("y = Conv<group = 2, strides = [2]>(x, w)", (1, 4, 11), {"w": (6, 2, 3)}, 6 * 5 * 2 * 3),
        ("y = ConvTranspose<strides = [2]>(x, w)", (1, 4, 11), {"w": (4, 6, 3)}, 4 * 11 * 6 * 3),
        ("y = LSTM<hidden_size = 2>(x, w, r)", (7, 3, 5), {"w": (1, 8, 5), "r": (1, 8, 2)}, 7 * 3 * 8 * (5 + 2)),
        ("constant = MatMul(w, w) y = MatMul(x, constant)", (1, 3, 5), {"w": (5, 5)}, 3 * 5 * 5),
    ],
)
def test_arithmetic_is_counted_from_the_model(tmp_path, nodes, x, weights, multiplications):
    axes = ", ".join("?" * len(x))
    path = saved(tmp_path, f"(float[{axes}] x) => (y) {{ {nodes} }}", **weights)
    assert floors.count_operations(path, {"x": np.ones(x, np.float32)}) == 2 * multiplications


def test_a_table_that_is_only_looked_up_in_is_not_traffic(tmp_path):
    nodes = "a = Gather(table, x) b = Gather(tied, x) c = Add(a, b) y = Gemm<transB = 1>(c, tied)"
    path = saved(tmp_path, f"(int64[3] x) => (float[3, 10] y) {{ {nodes} }}", table=(1000, 4), tied=(10, 4))
    assert floors.traffic(path, {"x": np.arange(3)}, [np.ones((3, 10), np.float32)]) == 10 * 4 * 4 + 3 * 8 + 30 * 4


def test_a_model_near_its_floor_meets_its_target():
    rows = {
        "finished": Row("", 1.09, "peer", 0.5, target=1, floor=1),
        "slow": Row("", 1.11, "peer", 1, target=1, floor=1),
        "wrong": Row("", math.nan, target=1),
    }
    assert [row.missed for row in rows.values()] == [False, True, True]
    assert {row.name: row.ours for row in zoo.summary("all", rows)} == pytest.approx(
        {
            "all: wrong or refused, of 3": 1,
            "all: mean": (2.18 + 1.11) / 2,
            "all: worst (finished)": 2.18,
            "all: mean, crediting 1 at their floor": (0.75 + 1.11) / 2,
            "all: targets missed": 2,
        }
    )


@needs_frameworks
def test_rows_are_unmeasured_on_a_cpu_without_their_instructions(monkeypatch):
    from benchmarks import precisions  # its quantisers need a recent ONNX Runtime

    monkeypatch.setattr(precisions, "has_feature", lambda _: False)
    monkeypatch.setattr(precisions.settings, "pattern", "mobilenet|level 4|vit")
    rows = list(precisions.run())
    assert [row.lacking for row in rows] == ["VNNI", "VNNI", "VNNI", "bf16"]
    assert all("unmeasured" in bench.line(row) and not row.missed for row in rows)


def test_a_wrong_value_is_not_timed(monkeypatch, tmp_path):
    path, x = saved(tmp_path, "(float[2] x) => (float[2] y) { y = Neg(x) }"), np.float32([1, 2])
    monkeypatch.setitem(interfaces.INTERFACES, "fixed", lambda *_: Contender.of(lambda: [-x * np.float32([1, 1.01])]))
    monkeypatch.setattr(floors, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(floors, "floor", lambda *_: 1)
    ((_, row),) = zoo.measure(Subject(ARCHITECTURES["random_forest"], "tiny", path, {"x": x}), 1, ["fixed"])
    assert row.missed
    assert row.setting.startswith("wrong: result 0 differs in 1 of 2")


def test_the_command_offers_every_size_and_interface():
    assert (tuple(interfaces.INTERFACES), SIZES) == (bench.INTERFACES, bench.SIZES)


@pytest.mark.slow
@needs_frameworks
@pytest.mark.parametrize("name", ["mobilenet", "message_passing", "local_attention"])
def test_a_network_in_jax_gives_the_modules_results(name):
    import jax
    from architectures.exporting import build, run_eagerly
    from architectures.networks.in_jax import translated

    architecture = ARCHITECTURES[name]
    network = build(architecture, architecture.tiny)
    feed, outputs = run_eagerly(network, architecture.feed(architecture.tiny.runs()[0], np.random.default_rng(0)))
    result = jax.jit(translated(name, network))(*feed.values())
    assert disagreement([np.asarray(result)], [each.value for each in outputs]) is None


@pytest.mark.slow
@pytest.mark.needs_compiler
@needs_frameworks
def test_the_zoo_suite_runs_through_every_interface(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    words = ["zoo", "--once", "--size=tiny", "--threads=one", "--model=policy", "--model=boosted_trees"]
    words += [f"--interface={name}" for name in bench.INTERFACES]
    subprocess.run([sys.executable, bench.__file__, *words, "--json", tmp_path / "rows.json"], check=True, timeout=600)
    timed = [row["name"].split(", ") for row in json.loads((tmp_path / "rows.json").read_text()) if row["floor"]]
    assert {interface for name, _, interface, _ in timed if name == "policy"} == set(bench.INTERFACES)
    assert [interface for name, _, interface, _ in timed if name != "policy"] == ["fixed", "vmfb", "batch", "dynamic"]

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import random_graphs
from graph_generator.builder import Builder
from graph_generator.graphs import generate, group, pack
from trials.child import judge
from trials.comparing import Expected, Run, difference
from trials.reference import reference_session
from trials.running import Result, Trial, Verdict, run_trial

import shortrt as srt

SCRIPTS = Path(random_graphs.__file__).parent


@pytest.fixture(scope="module")
def cases():
    return [generate(seed) for seed in range(48)]


def count_nodes(graph):
    bodies = [attribute.g for node in graph.node for attribute in node.attribute]
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count_nodes, bodies))


def test_a_graph_and_its_inputs_depend_only_on_the_seed(cases):
    code = "import pickle, sys, graph_generator.graphs as g; pickle.dump([*map(g.generate, (9, 5))], sys.stdout.buffer)"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(SCRIPTS)}
    for again in pickle.loads(subprocess.check_output([sys.executable, "-c", code], env=environment)):
        assert again.graph == cases[again.seed].graph
        np.testing.assert_equal(again.runs, cases[again.seed].runs)
    assert len({tuple(node.op_type for node in case.graph.node) for case in cases}) > 40


def test_graphs_are_valid_and_a_pack_gives_the_results_of_its_parts(cases):
    assert all(3 <= count_nodes(case.graph) <= 15 for case in cases)
    assert {len(case.runs) for case in cases} == {1, 2, 3}
    for seeds in group(range(len(cases)), 12):
        model = pack([cases[seed] for seed in seeds])
        onnx.checker.check_model(model, full_check=True)
        session, names = reference_session(model.SerializeToString()), [x.name for x in model.graph.input]

        def program(*arrays, session=session, names=names):
            return tuple(session.run(None, dict(zip(names, arrays, strict=True))))

        assert judge(program, [cases[seed].runs for seed in seeds]) == [Verdict("right")] * len(seeds)


def test_ill_conditioned_steps_are_taken_back():
    b = Builder("any", "", 17)
    x = b.input([64])

    def nearly_zero(b):
        return b.op("Sub", b.op("Mul", b.op("Div", x, 3), 3), x)

    assert not b.attempt(lambda b: b.op("Floor", nearly_zero(b)))
    assert not b.attempt(lambda b: b.op("Reciprocal", b.op("Add", nearly_zero(b), 0.002)))
    assert not b.nodes
    assert b.attempt(nearly_zero)
    assert b.attempt(lambda b: b.op("Floor", x))


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (np.float32([1, 2.01, -1e9]), "at [1] is 2.01 instead of 2.0"),
        (np.float32([np.nan, 2, -1e9]), "at [0] is nan"),
        (np.float32([[1, 2, -1e9]]), "float32[1, 3] instead of float32[3]"),
        (np.float64([1, 2, -1e9]), "float64[3] instead of float32[3]"),
    ],
)
def test_the_comparison_can_fail(actual, words):
    expected = [Expected("y", np.float32([1, 2, -1e9]), 2e-4)]
    assert difference([np.float32([1.00001, 2, -1e9])], expected) is None
    assert words in difference([actual], expected)


def test_integers_have_no_tolerance():
    assert difference([np.int64([100_001])], [Expected("y", np.int64([100_000]), 2e-4)])


def test_a_wrong_output_and_a_refused_call_are_laid_on_their_parts():
    def program(*arrays):
        if len(arrays[1]) == 2:
            raise srt.ArgumentError("Not that size.")
        return arrays[0], arrays[1], arrays[2] * len(arrays[2])

    runs = [Run({"x": x}, [Expected("y", x, 1e-4)]) for x in (np.ones(1), np.ones(2))]
    assert [verdict.outcome for verdict in judge(program, [runs] * 3)] == ["right", "refused", "wrong"]


@pytest.mark.parametrize(("why", "attempts"), [("No reason.", 7), ("The node g5_add3 is unknown.", 3)])
def test_a_refused_pack_is_divided(cases, why, attempts):
    tried = []

    def attempt(some):
        tried.append(some)
        refused = any(case.seed == 5 for case in some)
        return Result(failure=Verdict("refused", why)) if refused else Result([Verdict("right")] * len(some))

    verdicts = random_graphs.settle(cases[:8], attempt)
    assert [verdicts[seed].outcome for seed in range(8)] == ["right"] * 5 + ["refused"] + ["right"] * 2
    assert len(tried) == attempts


def test_a_crash_that_needs_the_whole_pack_is_not_lost(cases):
    def attempt(some):
        return Result(failure=Verdict("crashed")) if len(some) > 1 else Result([Verdict("right")])

    assert random_graphs.settle(cases[:2], attempt)[0].outcome == "crashed"


def test_a_child_that_runs_out_of_time_has_crashed(tmp_path):
    failure = run_trial(Trial(tmp_path / "none.onnx", [], "local-task"), 0.001).failure
    assert failure == Verdict("crashed", "there was no result after 0.001 s")


@pytest.mark.slow
@pytest.mark.needs_compiler
def test_the_script_reports_and_saves_a_wrong_graph(monkeypatch, capsys, tmp_path):
    def spoiled(seed):
        case = generate(seed)
        name, value, tolerance = case.runs[0].outputs[0]
        case.runs[0].outputs[0] = Expected(name, value + 1, tolerance)
        return case

    monkeypatch.setattr(random_graphs, "generate", spoiled)
    monkeypatch.setattr(sys, "argv", ["random_graphs.py", "--show", "1", "--save", str(tmp_path)])
    assert random_graphs.main() == 1
    printed = capsys.readouterr().out
    assert "seed 1: wrong: g1_" in printed
    assert "0 right, 0 refused, 1 wrong, 0 crashed" in printed
    assert onnx.load(tmp_path / "wrong-1.onnx") == pack([generate(1)])

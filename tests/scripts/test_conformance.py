import json
import subprocess
import sys
from pathlib import Path

import conformance
import numpy as np
import pytest

from onnx_support import parse

SCRIPT = Path(__file__).parents[2] / "scripts" / "conformance.py"


@pytest.mark.slow
@pytest.mark.needs_compiler
def test_counts_resumes_and_fails_for_a_step_back(tmp_path):
    def run(*words):
        command = [sys.executable, SCRIPT, "^test_(add|string_concat)$", "--results", tmp_path / "r.jsonl", *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    done = run("--device", "missing", "--iree")
    assert done.returncode == 1, done.stderr
    assert "test_add: refused (baseline: passed, IREE's tools: passed)" in done.stdout
    done = run("--again", "ours")
    assert done.returncode == 0, done.stdout
    assert "1 passed, 0 disputed, 0 random, 1 refused, 0 wrong, 0 crashed" in done.stdout
    names = [json.loads(line)["name"] for line in (tmp_path / "r.jsonl").read_text().splitlines()]
    assert sorted(names) == ["test_add", "test_add", "test_string_concat"]


def test_a_case_is_disputed_only_if_another_runtime_sides_with_shortrt():
    model, x = parse("(float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString(), np.float32([1])
    faulty, sound = (conformance.Case("case", model, [x], [expected], 1e-3, 1e-7) for expected in (x, -x))
    assert conformance.excuse(faulty, [-x]) == "disputed"
    assert conformance.excuse(faulty, [2 * x]) is conformance.excuse(sound, [x]) is None


def test_the_baseline_has_no_wrong_case():
    assert set(json.loads(conformance.BASELINE.read_text()).values()) == {"passed", "disputed", "random", "refused"}

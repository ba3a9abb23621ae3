import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "conformance.py"


@pytest.mark.slow
@pytest.mark.needs_compiler
def test_counts_resumes_and_fails_for_what_only_iree_passes(tmp_path):
    def run(*words):
        command = [sys.executable, SCRIPT, "^test_(add|string_concat)$", "--results", tmp_path / "r.jsonl", *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    done = run("--device", "missing")
    assert done.returncode == 1, done.stderr
    assert "test_add: refused (IREE's tools: passed)" in done.stdout
    done = run("--again", "ours")
    assert done.returncode == 0, done.stdout
    assert "1 passed, 1 refused, 0 wrong, 0 crashed" in done.stdout
    names = [json.loads(line)["name"] for line in (tmp_path / "r.jsonl").read_text().splitlines()]
    assert sorted(names) == ["test_add", "test_add", "test_string_concat"]

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

SOURCE = Path(__file__).parent.parent / "tools" / "batch.mlir"
X = np.arange(1, 70, dtype=np.float32).reshape(23, 3)


def test_a_run_reports_its_progress_and_its_results(cli):
    np.save("day=1.npy", X[:9])
    np.save("day=2.npy", X[9:])
    words = ["batch", SOURCE, "--function=scale", "--input", "x=@day=*.npy", "--input=by=-1.5", "--out", "out"]
    done = cli(*words, "--device=local-task", "--device=local-sync")
    assert_array_equal(np.load("out/output0.npy"), -1.5 * X)
    assert "out/output0.npy: float32[23, 3]" in done.out
    assert "23/23" in done.err and "rows/s" in done.err and "<00:00" in done.err
    again = cli(*words, "--json")
    assert again.json == json.loads(Path("out/manifest.json").read_text()) and not again.err
    assert len(again.json["runs"][0]["devices"]) == 2


def test_an_archive_gives_what_is_not_named(cli):
    np.savez("a=b.npz", a=X, b=X)
    np.save("b.npy", 3 * X)
    done = cli("batch", SOURCE, "--function=fixed", "--input=@a=b.npz", "--input=b=@b.npy", "--out=o", "--no-progress")
    assert_array_equal(np.load("o/difference.npy"), -2 * X)
    assert not done.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--input=x=x.npy"], "NAME=@rows.npy"),
        (["--input=x=@x.npy", "--input=x=@x.npy"], "given twice"),
        (["--input=@x.npy", "--batch-size=0"], "one or more"),
        (["--input=@x.npy", "--device=nowhere"], "Cannot open the device"),
        (["--input=@x.npy", "--ray=local", "--device=cuda://1"], "a driver's name"),
        (["--input=@x.npy", "--ray=local", "--task_topology_group_count=2"], "Leave --task_topology"),
        (["--input=@x.npy", "--ray=local"], "[ray]"),
        (["--input=@bad.npy"], "Rows 20 to 22 failed on local-task"),
    ],
)
def test_what_cannot_run_ends_with_status_2(cli, monkeypatch, words, message):
    monkeypatch.setitem(sys.modules, "ray", None)  # as if it were not installed
    np.save("x.npy", X)
    np.save("bad.npy", np.where(X < 67, X, 0))
    assert message in cli("batch", SOURCE, "--function=picky", "--out=out", *words, status=2).err


@contextmanager
def in_mid_run(words):
    """A process that has saved more rows than there were before, and has many to go."""
    marks = Path("out/.unfinished/done")

    def saved():
        return sum(marks.read_bytes()) if marks.exists() else 0

    before, deadline = saved(), time.monotonic() + 300
    with subprocess.Popen([sys.executable, "-m", "shortrt", *map(str, words)], stderr=subprocess.PIPE) as process:
        try:
            while saved() == before:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_killed_interrupted_and_raced_it_ends_with_the_same_bytes(cli):
    x = np.random.default_rng(0).random((12_000, 3), np.float32)
    np.savez_compressed("x.npz", x=x)
    np.save("expected.npy", 2 * x)
    words = ["batch", SOURCE, "--function=twice", "--input=@x.npz", "--batch-size=1", "--out=out", "--no-progress"]
    with in_mid_run(words) as process:
        process.send_signal(signal.SIGSTOP)
        assert "Another run is at work" in cli(*words, status=2).err
    with in_mid_run(words) as process:
        process.send_signal(signal.SIGINT)
        assert (process.wait(300), process.stderr.read()) == (130, b"")
    assert not Path("out/y.npy").exists()
    killed, interrupted, last = cli(*words, "--json").json["runs"]
    assert Path("out/y.npy").read_bytes() == Path("expected.npy").read_bytes()
    assert killed["rows"] is None and interrupted["error"] == "KeyboardInterrupt"
    assert interrupted["rows"] + last["rows"] < len(x)

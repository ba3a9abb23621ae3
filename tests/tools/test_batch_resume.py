import errno
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shortrt as srt
from shortrt.tools.batch.folder import Folder

SOURCE = Path(__file__).with_name("batch.mlir")
SAMPLE = Path(__file__).parents[1] / "stored" / "batch_v1"
X = np.arange(1, 121, dtype=np.float32).reshape(40, 3)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def run():
    return srt.batch(SOURCE, "x.npy", "out", function="twice", batch_size=4, progress=False)["y"]


def runs(out="out"):
    return json.loads(Path(out, "manifest.json").read_text())["runs"]


@pytest.fixture
def run_with(monkeypatch):
    """Run, with `action` called in place of writing the batch that holds rows 20 to 23."""

    def attempt(action):
        put, acted = Folder.put, threading.Event()

        def put_in_turn(self, at, arrays):
            if at == 5:
                try:
                    action()
                finally:
                    acted.set()
            elif at > 5:  # or the other threads could read every remaining row first
                assert acted.wait(60)
            put(self, at, arrays)

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "put", put_in_turn)
            return run()

    return attempt


@pytest.fixture
def stopped(run_with):
    def fill_the_disk():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(srt.Error, match=r"Rows 20 to 23 failed .*No space left"):
        run_with(fill_the_disk)


@pytest.mark.slow
def test_a_kill_before_any_change_to_the_disk_loses_nothing_but_time(run_python):
    done = run_python(
        f"""
        import itertools, json, os, signal
        from pathlib import Path
        import numpy as np, shortrt as srt
        from shortrt.tools.batch import pipeline, running

        pipeline.TICK = running.TICK = 0.001
        x = np.load("x.npy")[:10]

        def run(out):
            srt.batch({str(SOURCE)!r}, [x, x[::-1]], out, function="fixed", device="local-sync", progress=False)

        def results(out):
            return {{path.name: path.read_bytes() for path in Path(out).rglob("*.npy")}}

        def die_at(step):
            calls = itertools.count()
            for name in "mkdir pwrite ftruncate fsync rename replace unlink rmdir".split():
                def guarded(*args, original=getattr(os, name), name=name, **named):
                    if next(calls) == step:
                        if name == "pwrite":
                            original(args[0], args[1][: len(args[1]) // 2], args[2])
                        os.kill(os.getpid(), signal.SIGKILL)
                    return original(*args, **named)
                setattr(os, name, guarded)

        def killed(out, step):
            if not (child := os.fork()):
                die_at(step)
                run(out)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in (0, -signal.SIGKILL), status
            return status

        run("whole")
        expected = results("whole")
        for step in itertools.count():
            out = Path(f"out{{step}}")
            if not killed(out, step):
                break
            assert results(out).items() <= expected.items(), step
            if (out / "manifest.json").exists() and json.loads((out / "manifest.json").read_text())["complete"]:
                assert results(out) == expected, step
            run(out)
            assert results(out) == expected, step
            assert sorted(os.listdir(out)) == ["difference.npy", "less.npy", "manifest.json"], step
        print(step)
        """,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 30


def test_only_missing_rows_are_computed_again(stopped):
    with pytest.raises(ValueError, match="pickled"):  # which is what NumPy says of any file that it does not know
        np.load("out/.unfinished/0.part")
    assert_array_equal(run(), 2 * X)
    first, second = runs()
    assert first["rows"] >= 20 and first["rows"] + second["rows"] == 40 and second["error"] is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda: shutil.rmtree("out/.unfinished"),
        lambda: os.remove("out/.unfinished/0.part"),
        lambda: os.remove("out/.unfinished/done"),
        lambda: os.remove("out/manifest.json"),
        lambda: os.truncate("out/.unfinished/0.part", 150),
        lambda: os.truncate("out/.unfinished/done", 3),
    ],
)
def test_work_that_cannot_be_trusted_is_done_again(stopped, damage):
    damage()
    assert_array_equal(run(), 2 * X)
    assert runs()[-1]["rows"] == 40


def test_a_second_run_is_refused_while_the_first_is_at_work(run_with):
    def intrude():
        with pytest.raises(srt.ArgumentError, match="Another run is at work"):
            run()

    assert_array_equal(run_with(intrude), 2 * X)
    assert len(runs()) == 1


def test_an_input_that_changes_in_mid_run_taints_nothing(run_with):
    with pytest.raises(srt.ArgumentError, match=r"x\.npy is not what it was"):
        run_with(lambda: np.save("x.npy", -X))
    np.save("x.npy", X)
    assert_array_equal(run(), 2 * X)


def test_an_input_that_is_only_touched_is_fine(run_with):
    assert_array_equal(run_with(lambda: os.utime("x.npy", (1, 1))), 2 * X)


def test_a_file_that_appears_in_mid_run_is_not_overwritten(run_with):
    with pytest.raises(srt.ArgumentError, match="would be overwritten"):
        run_with(lambda: Path("out/y.npy").write_text("mine"))
    assert Path("out/y.npy").read_text() == "mine"
    os.remove("out/y.npy")
    assert_array_equal(run(), 2 * X)
    assert runs()[-1]["rows"] == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade shortrt"),
        ('"y.npy"', '"../y.npy"', "damaged"),
        ('"offset": 128', '"offset": -1', "damaged"),
        ('"runs"', '"walks"', "damaged"),
        ("{", "", "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(stopped, old, new, message):
    path = Path("out/manifest.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(srt.ArgumentError, match=message):
        run()


@pytest.mark.parametrize("state", ["unfinished", "complete"])
def test_a_folder_of_version_1_still_opens(state):
    """The stored folders are never made again: they stand for those that users have."""
    shutil.copytree(SAMPLE / state, "out")
    results = srt.batch(SAMPLE / "square.mlir", SAMPLE / "x.npy", "out", progress=False)
    assert_array_equal(results["y"], np.arange(10, dtype=np.int32) ** 2, strict=True)
    assert [each["rows"] for each in runs()] == [6, 4]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(run_python):
    np.lib.format.open_memmap("large.npy", "w+", np.float32, (40_000, 1000)).flush()
    np.lib.format.open_memmap("small.npy", "w+", np.float32, (4000, 1000)).flush()
    done = run_python(f"""
        import re, shortrt as srt
        for name in ("small", "large"):
            srt.batch({str(SOURCE)!r}, [f"{{name}}.npy"] * 2, name, function="ragged", batch_size=100, progress=False)
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        """)
    assert done.returncode == 0, done.stderr
    small, large = map(int, done.stdout.split())
    assert large < 1.1 * small
    shutil.rmtree("large")

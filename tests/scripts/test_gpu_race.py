"""The race against PyTorch, and the bundle's account of what it could not run."""

import time

import pytest

pytestmark = pytest.mark.slow


def test_only_sides_with_right_values_are_timed(monkeypatch):
    pytest.importorskip("transformers")
    from gpu_race import table

    from benchmarks import against_pytorch as racing
    from benchmarks.harness import settings

    monkeypatch.setattr(settings, "once", True)
    model = racing.subject("mobilenet", "tiny")
    network = model.network().requires_grad_(False).to(racing.TORCH_DEVICE)
    race, later = racing.Race(model, network, 2, "float32"), time.time() + 100
    race.enter(racing.EAGER, lambda: racing.in_pytorch(network, race.feed), later)
    race.enter(racing.OURS, lambda: racing.in_pytorch(lambda x: [1.01 * y for y in network(x)], race.feed), later)
    race.enter(racing.COMPILED, lambda: time.sleep(60), time.time() + 0.05)
    row = race.run()
    assert (list(row["seconds"]), row["ratios"]) == (["eager"], {})
    assert list(table({}, [row]))[2:] == [
        "mobilenet, float32, batch 2, shortrt: its values are 0.01 of their length away from eager float32",
        "mobilenet, float32, batch 2, compiled: OutOfTime: it was not ready in time",
    ]


def test_a_bundle_says_that_there_is_no_pytorch(run_python, programs, tmp_path):
    code = f"""
        import sys
        sys.path.append({str(programs.parent / "scripts")!r})
        from bundling import proving
        sys.modules["torch"] = None
        sys.argv += ["--step=race", "--device=cuda", "--logs={tmp_path}"]
        sys.exit(proving.main())
    """
    done = run_python(code)
    assert done.returncode == 1
    assert "race was not run" in done.stdout and "lacks torch" in done.stdout

"""`shortrt devices --test`. tests/hal/test_standins.py shows it finding wrong values."""

import json

import pytest

from shortrt.cli import main
from shortrt.tools import inspection, selftest

ALL = [*selftest.CHECKS, *selftest.TIMINGS, "exit"]


@pytest.fixture
def only(monkeypatch):
    def choose(uri):
        listed = [found for found in inspection.describe_devices() if found["uri"] == uri]
        monkeypatch.setattr(inspection, "describe_devices", lambda: listed)

    return choose


@pytest.mark.slow
@pytest.mark.needs_compiler
def test_every_check_passes_on_a_sound_device(device, only, capsys, monkeypatch):
    only(device.uri)
    monkeypatch.setattr(selftest, "SECONDS", 300)
    assert main(["devices", "--test", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (checks,) = [found["checks"] for found in report["devices"]]
    assert [(check["name"], check["status"]) for check in checks] == [(name, "ok") for name in ALL]
    assert [check["name"] for check in checks if check["figure"]] == list(selftest.TIMINGS)
    assert report["system"]["iree-base-runtime"].startswith("3.14")


@pytest.fixture
def sabotaged(only, capsys, monkeypatch):
    """The lines of the report on local-sync, with one check replaced by an expression."""

    def run(check, fault):
        only("local-sync")
        change = f"import ctypes, time, shortrt.tools.selftest.checks as c; c.Checks.{check} = lambda _: {fault}; main("
        monkeypatch.setattr(selftest, "_START", selftest._START.replace("main(", change))
        assert main(["devices", "--test"]) == 1
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ctypes.string_at(1)", "the process died (Segmentation fault) at __init__.py"),
        ("sys.exit('no luck')", "the process ended with status 1: no luck"),
    ],
)
def test_a_crash_is_put_down_to_its_check(sabotaged, fault, message):
    lines = sabotaged("views", fault)
    at = lines.index("transfers ok")
    assert lines[at + 1].startswith(f"views FAILED: {message}")
    assert lines[at + 2] == "calls SKIPPED: the process had ended"
    assert lines[-1] == "Failed: local-sync."


def test_a_hang_is_ended(sabotaged, monkeypatch):
    monkeypatch.setattr(selftest, "SECONDS", 1)
    assert "transfers FAILED: it had not ended after 1 s" in sabotaged("transfers", "time.sleep(600)")

"""Test a GPU of this machine, and race it against PyTorch. Further options go to scripts/gpu_race.py."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

BUNDLE = Path(__file__).resolve().parents[2]


class Step(NamedTuple):
    seconds: float  # With the unpacking, these come to under ten minutes.
    needs: tuple[str, ...]  # modules that are too large to travel


_FOR_MODELS = ("numpy", "sympy", "onnx", "onnxruntime")
STEPS = {
    "selftest": Step(45, ("numpy", "sympy")),
    "tests": Step(160, _FOR_MODELS),
    "race": Step(345, (*_FOR_MODELS, "torch", "transformers")),
}
_GRACE = 5  # seconds in which a step that is stopped can say how far it came
_SECONDS_A_TEST = 90
_TESTS = (
    "compiler/test_workgroups.py",
    "compiler/test_gpu_*.py",
    "kernels",
    "frameworks/test_pytorch_gpu.py",
    "hal",
    "arrays",
    "execution",
    "compiler/test_targets.py",
    "compiler/test_effects.py",
)


def test_command(uri: str, only: str) -> list[str]:
    paths = [str(path) for pattern in _TESTS for path in sorted(BUNDLE.glob(f"tests/{pattern}"))]
    chosen = [*paths, f"--device={uri}", "--only-device", "-m", "", "-k", only]
    plugins = ["--disable-plugin-autoload", "-pxdist.plugin", "-pno:cacheprovider", f"-n{os.cpu_count() or 1}"]
    # A test that hangs in native code ends its worker, with a traceback, and pytest-xdist starts another.
    limits = [f"-ofaulthandler_timeout={_SECONDS_A_TEST}", "-ofaulthandler_exit_on_timeout=true"]
    return ["-m", "pytest", *chosen, *plugins, *limits, "--max-worker-restart=50", "-q", "--tb=short"]


def run(arguments: list[str], seconds: float, log: Path) -> str | None:
    """Run Python with a time limit, and show the end of its log. Gives what went wrong."""
    with log.open("w") as file:
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, cwd=BUNDLE, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            problem = "failed" if child.wait(seconds) else None
        except subprocess.TimeoutExpired:
            problem = f"was stopped after {seconds:g} s"
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with whatever a hung test has left
            child.wait()
    print(*log.read_text(errors="replace").splitlines()[-50:], sep="\n", flush=True)
    return problem


def first_gpu() -> str:
    from shortrt.tools.inspection import describe_devices

    found = {device["uri"] for device in describe_devices()}
    return next((uri for uri in ("cuda", "hip", "vulkan") if uri in found), None) or sys.exit("No GPU opens here.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", metavar="URI", help="by default, the first of cuda, hip and vulkan that opens")
    parser.add_argument("--step", action="append", choices=STEPS, help="by default, all")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="run only these tests, as in pytest")
    parser.add_argument("--logs", type=Path, default=BUNDLE / "logs", metavar="FOLDER", help="race.json goes there too")
    options, for_race = parser.parse_known_args()
    names = [name for name in STEPS if name in (options.step or STEPS)]
    if for_race and "race" not in names:
        parser.error(f"unrecognized arguments: {' '.join(for_race)}")
    if not find_spec("numpy"):
        sys.exit(f"{sys.executable} has no NumPy, which is too large to travel. Name another Python in PYTHON.")
    logs = options.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    uri = options.device or first_gpu()

    # The time of the steps that are left out goes to the others.
    stretch = sum(step.seconds for step in STEPS.values()) / sum(STEPS[name].seconds for name in names)
    race_seconds = STEPS["race"].seconds * stretch - 2 * _GRACE
    commands = {
        "selftest": ["-m", "shortrt", "devices", "--test"],
        "tests": test_command(uri, options.k),
        "race": ["scripts/gpu_race.py", uri, f"--json={logs / 'race.json'}", f"--limit={race_seconds}", *for_race],
    }
    problems = []
    for name in names:
        start, log = time.monotonic(), logs / f"{name}.txt"
        print(f"\n== {name} on {uri}", flush=True)
        if missing := [module for module in STEPS[name].needs if not find_spec(module)]:
            problems.append(f"{name} was not run, since {sys.executable} lacks {', '.join(missing)}")
            print(problems[-1])
            continue
        if problem := run(commands[name], STEPS[name].seconds * stretch, log):
            problems.append(f"{name} {problem}")
        print(f"({time.monotonic() - start:.0f} s; all of it is in {log})")
    print(f"\nNot all passed: {'; '.join(problems)}." if problems else "\nAll passed.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())

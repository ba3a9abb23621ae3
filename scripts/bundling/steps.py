"""What a bundle runs on each device."""

import sys

STEPS = ("selftest", "tests", "benchmarks")
_TESTS = (
    "tests/hal",
    "tests/arrays",
    "tests/execution",
    "tests/compiler/test_targets.py",
    "tests/compiler/test_effects.py",
    "tests/compiler/test_gpu_reductions.py",
)
_SECONDS_A_TEST = 60


def command(step: str, uri: str, *, rehearsal: bool = False, only: str = "", workers: int = 1) -> list[str]:
    """A rehearsal only has to ask for every program that the real run needs."""
    if step == "selftest":
        return [sys.executable, "-m", "shortrt", "devices", "--test"]
    if step == "benchmarks":
        how = "--once" if rehearsal else "--ignore-targets"  # which are for CPUs
        return [sys.executable, "scripts/bench.py", "calls", "transfers", f"--device={uri}", how]
    # A test that hangs in native code ends its worker, with a traceback, and pytest-xdist starts another.
    limits = [f"-n{workers}", "--max-worker-restart=50", "-ofaulthandler_exit_on_timeout=true"]
    limits.append(f"-ofaulthandler_timeout={_SECONDS_A_TEST}")
    return [
        *(sys.executable, "-m", "pytest", *_TESTS, "-q", "--tb=short", "--durations=5", "-pno:cacheprovider"),
        *(f"--device={uri}", "--only-device", "-m", "not needs_compiler", "-k", only),
        *([] if rehearsal else limits),
    ]

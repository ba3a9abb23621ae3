import os
import signal
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

import shortrt as srt

import support

ROOT = Path(__file__).resolve().parent.parent


# A compilation takes seconds, and more for a GPU, so `scripts/test` leaves most of those to `-m slow`.
SLOW = (
    "checking/test_loading",
    "compiler/",
    "frameworks/",
    "kernels/",
    "llm/test_llama_program",
    "llm/test_generate",
    "tuning/",
)
QUICK_ON_A_GPU = ("hal/", "arrays/test_array", "execution/test_calls", "execution/test_ordering")


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="test on this URI (repeatable); it is an error if it is missing")
    parser.addoption("--only-device", action="store_true", help="leave out the tests that take no device")


def pytest_configure(config):
    os.environ.setdefault("SHORTRT_CACHE", str(ROOT / ".shortrt_cache"))
    # A shell's background job ignores SIGINT, and the processes that tests start and interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        uris = metafunc.config.getoption("--device") or ["local-task", "local-sync", "vulkan"]
        metafunc.parametrize("device", uris, indirect=True, scope="session")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--only-device"):
        items[:] = [item for item in items if "device" in item.fixturenames]
    for item in items:
        path = item.path.relative_to(ROOT / "tests").as_posix()
        uri = item.callspec.params.get("device", "local") if hasattr(item, "callspec") else "local"
        if path.startswith(SLOW) or not (uri.startswith("local") or path.startswith(QUICK_ON_A_GPU)):
            item.add_marker(pytest.mark.slow)
    yield
    # Once it is open, lavapipe keeps two cores busy for good, which would halve the speed of every later test.
    items.sort(key=lambda item: "vulkan" in item.nodeid or "devices" in item.nodeid)


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_compiler") and not find_spec("iree.compiler"):
        pytest.skip("the compiler is not installed")


@pytest.fixture(scope="session")
def device(request):
    try:
        return srt.device(request.param)
    except srt.DeviceError as error:
        if request.config.getoption("--device"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def async_device(device):
    if not support.queues_calls(device):
        pytest.skip("a call on this driver waits for its arguments")
    return device


@pytest.fixture(scope="session")
def kit(device):
    return support.load_kit(device)


@pytest.fixture(
    scope="session", params=["shortrt", *(pytest.param(o, marks=pytest.mark.slow) for o in ("plain", "fenced"))]
)
def any_kit(device, request):
    """The kit as shortrt compiles it, and as IREE's compiler does in each calling model."""
    return support.load_kit(device, request.param)


@pytest.fixture(scope="session")
def run_on(device, run_python):
    """Run code with `srt`, `np`, `device` and the names of `support`. It must succeed and print no warning."""

    def run(code, timeout=120):
        start = f"import sys; sys.path += {[str(ROOT / 'tests'), str(ROOT / 'scripts')]}\nfrom support import *\n"
        done = run_python(f"{start}device = srt.device({device.uri!r})\n{textwrap.dedent(code)}", timeout)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def programs():
    return ROOT / "programs"


@pytest.fixture(scope="session")
def run_python():
    """Run code in a fresh interpreter, for whatever might crash or hang."""

    def run(code, timeout=120, env=None):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {}))

    return run


@pytest.fixture(scope="module")
def gpu(device):
    if device.uri.startswith("local"):
        pytest.skip("this is about the threads of a GPU")
    return device

"""Build a folder that tests and measures shortrt on a GPU whose machine has no network and no compiler.

    python scripts/gpu_bundle.py build/bundle cuda:sm_90 vulkan:nvidia --python 3.12

Copy the folder there and start its `run`. Building needs a Vulkan device, for which Mesa's lavapipe will do: the steps
are rehearsed on it to learn which programs they need.
"""

import argparse
import os
import pickle
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from bundling import requests, steps
from bundling.cards import VENDORS, Card, card

ROOT = Path(__file__).resolve().parent.parent
LIMIT = 60 << 20
_FOR_TESTS = ("pip", "pytest>=9", "pytest-xdist", "pillow", "safetensors")


def rehearse(folder: Path, chosen: Sequence[str], only: str) -> None:
    paths = [ROOT, ROOT / "scripts", ROOT / "tests", ROOT / "scripts" / "bundling" / "hook"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SHORTRT_BUNDLE_REQUESTS": str(folder)}
    for step in chosen:
        subprocess.run(steps.command(step, "vulkan", rehearsal=True, only=only), cwd=ROOT, env=environment, check=True)


def compile_for(cards: list[Card], folder: Path) -> None:
    """The first card is the CPU, and its folder also takes the modules that run anywhere."""
    (folder / "cards").write_bytes(pickle.dumps(cards))
    for index, each in enumerate(cards):
        wanted = [request for request in requests.read(folder) if (request.kind == "gpu") == (index > 0)]
        print(f"Compiling {len(wanted)} programs for {each.name}", flush=True)
        (folder / str(index)).mkdir(exist_ok=True)
        targets = [None if request.kind == "vm" else each.target for request in wanted]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for request, program in zip(wanted, pool.map(requests.Request.compile, wanted, targets), strict=True):
                shutil.copy(program, folder / str(index) / request.name)


def download_wheels(folder: Path, python: str) -> None:
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed = [name for name in needed if not name.startswith("iree-")]
    needed += [f"iree-base-runtime=={version('iree-base-runtime')}", *_FOR_TESTS]
    platforms = [f"--platform=manylinux_2_{minor}_{os.uname().machine}" for minor in (28, 27, 17)]
    pip = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check", "--only-binary=:all:"]
    subprocess.run([*pip, f"--python-version={python}", *platforms, f"--dest={folder}", *needed], check=True)


def copy_sources(bundle: Path) -> None:
    for name in ("shortrt", "tests", "scripts", "programs"):
        shutil.copytree(ROOT / name, bundle / name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", bundle)
    shutil.copy(ROOT / "scripts" / "bundling" / "run", bundle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to build it, which must not exist yet")
    chips = f"such as cuda:sm_90, hip:gfx942, {', '.join(VENDORS)}, or vulkan for this machine's device"
    parser.add_argument("chips", nargs="+", metavar="CHIP", help=chips)
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="that machine's version")
    parser.add_argument("--step", action="append", choices=steps.STEPS, help="prepare only this step")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="prepare only these tests, as in pytest")
    options = parser.parse_args()
    bundle = options.folder.resolve()
    if bundle.exists():
        parser.error(f"{bundle} exists. Remove it, or name another folder")
    os.environ.setdefault("SHORTRT_CACHE", str(ROOT / ".shortrt_cache"))  # the tests' own
    sys.path.append(str(ROOT / "tests"))
    cards = [card(name) for name in ("cpu:generic", *options.chips)]
    (bundle / "compiled").mkdir(parents=True)
    download_wheels(bundle / "wheels", options.python)
    rehearse(bundle / "compiled", options.step or steps.STEPS, options.k)
    compile_for(cards, bundle / "compiled")
    copy_sources(bundle)
    size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    print(f"{bundle} holds {size / 2**20:.0f} MiB.")
    if size > LIMIT:
        sys.exit(f"That is over {LIMIT >> 20} MiB. Name fewer chips.")


if __name__ == "__main__":
    main()

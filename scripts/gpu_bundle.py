"""Build a folder that tests shortrt on a GPU and races it against PyTorch, on a machine that has no network.

    python scripts/gpu_bundle.py build/bundle --python 3.12

Copy the folder there and start its `run`. Building needs pip and `strip`.
"""

import argparse
import shutil
import sys
from pathlib import Path

from bundling.packages import pack

ROOT = Path(__file__).resolve().parent.parent
LIMIT = 60 << 20


def copy_sources(bundle: Path) -> None:
    for name in ("shortrt", "tests", "scripts", "programs"):
        shutil.copytree(ROOT / name, bundle / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", bundle)
    shutil.copy(ROOT / "scripts" / "bundling" / "run", bundle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to build it, which must not exist yet")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="that machine's version")
    options = parser.parse_args()
    bundle = options.folder.resolve()
    if bundle.exists():
        parser.error(f"{bundle} exists. Remove it, or name another folder")
    copy_sources(bundle)
    pack(bundle / f"packages-{options.python}.tar.xz", options.python)
    size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    print(f"{bundle} holds {size / 2**20:.1f} MiB.")
    if size > LIMIT:
        sys.exit(f"That is over {LIMIT >> 20} MiB.")


if __name__ == "__main__":
    main()

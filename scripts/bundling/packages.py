"""The Python packages that travel in a bundle, as one archive."""

import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

# The versions that are installed here. What is large, such as NumPy and PyTorch, has to be on the other machine.
CARRIED = (
    *("iree-base-compiler", "iree-base-runtime", "ml_dtypes", "gguf", "filelock", "platformdirs", "tqdm", "xxhash"),
    *("onnx-ir", "onnxscript"),
    *("pytest", "pytest-xdist", "execnet", "iniconfig", "pluggy", "pygments"),
)
_UNUSED = ("bin", "iree/_runtime_libs_tracy")
# Higher presets take several times as long, and save little.
_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 32 << 20}]
_BRANCH_FILTERS = {"x86_64": [{"id": lzma.FILTER_X86}]}  # which makes machine code compress better


def pack(archive: Path, python: str) -> None:
    """For that version of Python, on this kind of processor."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _install(folder, python)
        for unused in _UNUSED:
            shutil.rmtree(folder / unused)
        # A quarter of the compiler is its table of symbols.
        subprocess.run(["strip", *folder.rglob("*.so")], check=True)
        filters = [*_BRANCH_FILTERS.get(os.uname().machine, ()), *_FILTERS]
        with lzma.open(archive, "wb", filters=filters) as file, tarfile.open(fileobj=file, mode="w|") as tar:
            tar.add(folder, ".")


def _install(folder: Path, python: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "-q", "--disable-pip-version-check", "--root-user-action=ignore"]
    platforms = [f"--platform=manylinux_2_{minor}_{os.uname().machine}" for minor in (28, 27, 17)]
    how = ["--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={python}", *platforms]
    subprocess.run([*pip, *how, f"--target={folder}", *(f"{name}=={version(name)}" for name in CARRIED)], check=True)

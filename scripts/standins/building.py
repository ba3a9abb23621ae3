"""Building a stand-in, and the environment in which a process finds it."""

import functools
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import platformdirs

from standins.compiler import FLAGS, HERE, compile_to

LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.6"}


@functools.cache
def cache_folder() -> Path:
    """Holds the stand-ins and the kernels that they have translated, for these sources, this Python and this CPU."""
    sources = [path.read_bytes() for path in sorted(HERE.rglob("*.*")) if path.suffix in (".py", ".c", ".h")]
    compiler = subprocess.run(["cc", *FLAGS, "-dM", "-E", "-xc", os.devnull], capture_output=True, check=True).stdout
    digest = hashlib.sha256(repr((sources, compiler, sys.executable, HERE)).encode()).hexdigest()[:16]
    return platformdirs.user_cache_path("shortrt-standins") / digest


def build(driver: str) -> Path:
    """The library has only its versioned name, as in a container, and a folder to itself."""
    library = cache_folder() / driver / LIBRARIES[driver]
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        sources = [HERE / f"{driver}.c", *(sorted(HERE.glob("machine/*.c")) if driver == "cuda" else [])]
        paths = {"PYTHON": sys.executable, "SCRIPTS": HERE.parent, "CACHE": library.parent}
        definitions = [f"-D{name}={json.dumps(str(path), ensure_ascii=False)}" for name, path in paths.items()]
        linking = ["-shared", "-pthread", f"-Wl,-soname,{library.name}", "-ldl", "-lm"]
        compile_to(library, "-Wall", "-Werror", *definitions, *sources, *linking)
    return library


def environment(driver: str, *more: Path) -> dict[str, str]:
    """The variables that make a process find a stand-in, and the libraries in any more folders."""
    folders = map(str, [build(driver).parent, *more])
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))}

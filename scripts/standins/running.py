"""Running a command on the stand-in for CUDA, so that no broken rule goes unnoticed."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from standins.building import build, environment

RULES = "STANDIN_RULES"  # names a file to which every process adds the rules that it breaks


def run(command: Sequence[str], capability: int = 90) -> int:
    """A process may catch the error that follows a broken rule, and its parent may hide what it prints."""
    with tempfile.TemporaryDirectory(prefix="standin-") as folder:
        Path(folder, "libcuda.so").symlink_to(build("cuda"))  # IREE's own tools know only this name.
        (rules := Path(folder, "rules")).touch()
        variables = environment("cuda", Path(folder)) | {RULES: str(rules), "STANDIN_CAPABILITY": str(capability)}
        status = subprocess.run(command, env=os.environ | variables).returncode
        if broken := rules.read_text():
            print(f"These rules were broken:\n{broken}", end="", file=sys.stderr)
    return 128 - status if status < 0 else status or int(bool(broken))

"""Running programs for Arm under QEMU, with the `iree-run-module` of IREE's wheel for that architecture.

SHORTRT_ARM_RUNTIME names the folder into which that wheel was unpacked. Where it is set, a missing tool is an error.
"""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

# One chip for each row of the table of targets: QEMU's name for it, and the instructions that it should multiply with.
CHIPS = {
    "cortex-a72": ("cortex-a72", "smull"),
    "neoverse-n1": ("neoverse-n1", "sdot"),
    "neoverse-v1": ("max,pauth=off", "smmla"),
}
# The mask of an instruction's fixed bits on vectors of bytes, and those bits, by Arm's manual.
_ENCODINGS = {"smull": (0xBFE0FC00, 0x0E20C000), "sdot": (0xFFE0FC00, 0x4E809400), "smmla": (0xFFE0FC00, 0x4E80A400)}


def multiplies_in_bytes(folder, chip):
    """Whether the binaries that the compiler has dumped there have the chip's instruction in their code."""
    mask, bits = _ENCODINGS[CHIPS[chip][1]]
    words = np.concatenate([np.fromfile(file, "<u4") for file in Path(folder).glob("*.so")])
    return np.count_nonzero(words & mask == bits) >= 16  # chance may make one in a table


def run(vmfb, chip, arguments, results, folder):
    """The first `results` of the function `main`. QEMU's chip stops at an instruction that the real one lacks."""
    if "SHORTRT_ARM_RUNTIME" not in os.environ:
        pytest.skip("SHORTRT_ARM_RUNTIME does not name a folder with IREE's runtime for Arm")
    runner = Path(os.environ["SHORTRT_ARM_RUNTIME"], "iree/_runtime_libs/iree-run-module")
    command = ["qemu-aarch64", "-cpu", CHIPS[chip][0], "-L", "/usr/aarch64-linux-gnu", runner]
    command += [f"--module={vmfb}", "--function=main", "--device=local-sync"]
    for at, array in enumerate(arguments):
        np.save(folder / f"argument{at}.npy", array)
        command.append(f"--input=@{folder}/argument{at}.npy")
    command += [f"--output=@{folder}/result{at}.npy" for at in range(results)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return [np.load(folder / f"result{at}.npy") for at in range(results)]

"""Plant faults in shortrt's kernels and rewrites, one at a time, and count those that its check catches.

Each goes into a copy of the package, which compiles a small model with the first recipe and checks it on made-up
inputs. Each model is also checked without a fault. The exit status is 1 if fewer than 95% are caught, if there is a
false alarm, or if a fault cannot be planted.

    python scripts/planted_faults.py --jobs 2
    python scripts/planted_faults.py attention      # those with this in their name, file or model
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
from planting.faults import BY_FILE, Fault
from planting.models import model

import shortrt

SHARE = 0.95
_SECONDS = 300
_CHILD = """
import pathlib, sys
import shortrt as srt
from shortrt.checking.requests import check_for
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver import attempts, provenance, recipes

attempts._refusal = lambda source, check, verdict, place: SystemExit(print("differs", verdict.reason))
path, target = pathlib.Path("model.onnx"), resolve_target("local-task")
first = recipes.default_recipes(target, "onnx")[0]
made = provenance.read(build(path, target, recipe=first, check=check_for(True, path, "local-task")).read_bytes())
print(made.verdict, made.reason)
"""


def planted(file: str, fault: Fault) -> str:
    """The file's text with the fault in it."""
    text = (Path(shortrt.__file__).parent / file).read_text(encoding="utf-8")
    if text.count(fault.old) != 1:
        raise SystemExit(
            f"{file} has {fault.old!r} {text.count(fault.old)} times, so {fault.name!r} cannot be planted."
        )
    return text.replace(fault.old, fault.new)


def verdict(name: str, changes: dict[str, str]) -> tuple[str, str]:
    """What the check says of a model, and why, in a shortrt whose files have these texts."""
    with tempfile.TemporaryDirectory(prefix="shortrt-fault-") as folder:
        copy = shutil.copytree(Path(shortrt.__file__).parent, Path(folder, "shortrt"))
        for file, text in changes.items():
            (copy / file).write_text(text, encoding="utf-8")
        onnx.save(model(name), Path(folder, "model.onnx"))
        environment = os.environ | {"PYTHONPATH": folder, "SHORTRT_CACHE": str(Path(folder, "cache"))}
        command = [sys.executable, "-c", _CHILD]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=_SECONDS)
    state, _, reason = done.stdout.strip().partition(" ")
    return (state, reason) if state else ("failed", done.stderr.strip()[-300:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many to try at a time")
    options = parser.parse_args()
    chosen = [
        (fault, {file: planted(file, fault)})
        for file, faults in BY_FILE.items()
        for fault in faults
        if any(word in f"{file} {fault.name} {fault.model}" for word in options.words or [""])
    ]
    models = list(dict.fromkeys(fault.model for fault, _ in chosen))
    states, alarms = [], 0
    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = pool.map(lambda pair: verdict(pair[0].model, pair[1]), chosen)
        for (fault, _), (state, reason) in zip(chosen, verdicts, strict=True):
            states.append(state)
            outcome = {"differs": "caught", "failed": "FAILED"}.get(state, "MISSED")
            print(f"{outcome:8}{fault.name:50}{reason}", flush=True)
        for name, (state, reason) in zip(models, pool.map(lambda name: verdict(name, {}), models), strict=True):
            if state not in ("match", "unchecked"):
                alarms += 1
                print(f"{'ALARM':8}{name:50}{reason}", flush=True)
    caught = states.count("differs")
    print(f"{caught} of {len(states)} faults caught, and {alarms} false alarms on {len(models)} models")
    return int(not states or caught < SHARE * len(states) or alarms > 0 or "failed" in states)


if __name__ == "__main__":
    sys.exit(main())

"""Test and measure this machine's GPUs with the programs of a bundle. It needs no network and no compiler."""

import argparse
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import shortrt as srt
from bundling import requests, steps
from bundling.cards import Card
from shortrt.compiler import resolve_target
from shortrt.tools.inspection import describe_devices

BUNDLE = Path(__file__).resolve().parents[2]
_SECONDS = {"selftest": 90, "tests": 180, "benchmarks": 60}  # which is under ten minutes for two GPUs


def install(device: srt.Device) -> Card | None:
    """Fill the cache with the programs that suit a device, if the bundle has any."""
    cards: list[Card] = pickle.loads((BUNDLE / "compiled" / "cards").read_bytes())
    for index, card in enumerate(cards):
        if card.suits(device):
            target = resolve_target(device)
            for request in requests.read(BUNDLE / "compiled"):
                if (path := BUNDLE / "compiled" / str(index) / request.name).exists():
                    request.install(None if request.kind == "vm" else target, path.read_bytes())
            return card
    return None


def run(command: list[str], seconds: float, log: Path) -> bool:
    """Run a step with a time limit, and show the end of its log."""
    with log.open("w") as file:
        child = subprocess.Popen(command, cwd=BUNDLE, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            child.wait(seconds)
        except subprocess.TimeoutExpired:
            print(f"\nStopped after {seconds:g} s.", file=file)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with whatever a hung test has left
    print(*log.read_text(errors="replace").splitlines()[-80:], sep="\n", flush=True)
    return child.wait() == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--device", action="append", metavar="URI", help="by default, the first GPU of each driver")
    parser.add_argument("--step", action="append", choices=steps.STEPS, help="by default, all")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="run only these tests, as in pytest")
    parser.add_argument("--logs", type=Path, default=BUNDLE / "logs", metavar="FOLDER")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    names = {found["uri"]: found["name"] for found in describe_devices()}
    uris = options.device or [uri for uri in ("cuda", "hip", "vulkan") if uri in names]
    failed = [] if uris else ["no GPU opens"]
    install(srt.device("local-sync"))
    for uri in uris.copy():
        if card := install(srt.device(uri)):
            print(f"{uri} is {names.get(uri, uri)}, and gets the programs for {card.name}.")
        else:
            failed.append(f"no programs suit {uri}, which is {resolve_target(uri)}")
            uris.remove(uri)
    for step in options.step or steps.STEPS:
        for uri in ["all"] if step == "selftest" else uris:
            start, log = time.monotonic(), options.logs / f"{step}-{uri.replace('://', '')}.txt"
            print(f"\n== {step} on {uri}", flush=True)
            command = steps.command(step, uri, only=options.k, workers=max(1, min(4, (os.cpu_count() or 1) // 4)))
            if not run(command, _SECONDS[step], log):
                failed.append(f"{step} on {uri}")
            print(f"({time.monotonic() - start:.0f} s; all of it is in {log})")
    print(f"\nFailed: {'; '.join(failed)}." if failed else "\nAll passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

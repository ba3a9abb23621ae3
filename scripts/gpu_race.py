"""Race shortrt against PyTorch on a GPU: eager, and compiled with CUDA graphs.

    python scripts/gpu_race.py cuda --json race.json

The models have random weights. Each is compared with eager PyTorch in float32 first, and then the sides take turns. A
time is the median of a call, until the device has finished it, with its inputs and results on the device. The exit
status is 1 if any side fails or is wrong.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from architectures.catalogue import ARCHITECTURES
from bench import quantity

from benchmarks.harness import settings

# With each one's large batch. The last two are a language model on a prompt, and one token after a prompt.
MODELS = {"resnet": 64, "mobilenet": 64, "vit": 32, "bert": 32, "whisper_encoder": 8, "llama": 8, "decoder_step": 32}
PRECISIONS = ("float32", "bf16")
_OTHER_BATCH, _TINY_BATCH = 16, 4
_SPARE = 3.0  # seconds that a process may take beyond those of its two races
_SIDES = ("shortrt", "eager", "compiled")

Job = tuple[str, str]  # a model and a precision
Row = dict[str, Any]


def serve(parent: Connection, job: Job, options: argparse.Namespace, threads: int, deadline: float) -> None:
    """In a process of its own: prepare beside the others, and time when the parent says that the GPU is free."""
    os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
    from benchmarks.against_pytorch import machine, prepare

    (name, precision), settings.seconds = job, options.seconds
    batches = 1, _TINY_BATCH if options.size == "tiny" else MODELS.get(name, _OTHER_BATCH)
    races = prepare(name, options.size, batches, precision, options.device, not options.eager_only, deadline)
    parent.send(machine(options.device))
    parent.recv()
    parent.send([race.run() for race in races])


def receive(child: Connection, deadline: float) -> Any:
    """None if that process has died, or is too late."""
    try:
        return child.recv() if child.poll(max(0, deadline - time.time())) else None
    except EOFError:
        return None


def race_together(jobs: Sequence[Job], options: argparse.Namespace, seconds: float, machine: Row) -> Iterator[Row]:
    """It fills `machine` with what the processes say of it."""
    end, context = time.time() + seconds, multiprocessing.get_context("spawn")
    ready_by = end - len(jobs) * (2 * options.seconds + _SPARE)
    threads = max(1, (os.cpu_count() or 1) // len(jobs))
    children = {}
    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, job, options, threads, ready_by - 2 * _SPARE))
            process.start()
            theirs.close()
            children[job] = ours, process
        ready = {job: receive(child, ready_by) for job, (child, _) in children.items()}
        for job in (job for job in jobs if not ready[job]):
            children[job][1].kill()  # or its work would weigh on the others' times
        for (name, precision), (child, process) in children.items():
            if found := ready[name, precision]:
                machine |= found
                child.send("go")
            problems = {"its process": "it died or ran out of time"}
            lost: Row = {"model": name, "batch": None, "precision": precision, "seconds": {}, "ratios": {}}
            yield from (found and receive(child, end)) or [lost | {"problems": problems}]
            process.join(_SPARE / 2)
            process.kill()
    finally:
        for _, process in children.values():
            process.kill()
            process.join()


def table(machine: Row, rows: Sequence[Row]) -> Iterator[str]:
    if machine:
        yield "shortrt on {card} ({device}), and PyTorch {torch} on {torch_device}.".format(**machine)
    sides, ratios = "".join(f"{side:>11}" for side in _SIDES), "".join(f"{'÷ ' + side:>12}" for side in _SIDES[1:])
    yield f"{'model':<16}{'batch':>6}  {'precision':<9}{sides}{ratios}"
    for row in rows:
        times = (quantity(row["seconds"][side], "s") if side in row["seconds"] else "-" for side in _SIDES)
        shares = (f"{row['ratios'][side]:.2f}" if side in row["ratios"] else "-" for side in _SIDES[1:])
        cells = "".join(f"{each:>11}" for each in times) + "".join(f"{each:>12}" for each in shares)
        yield f"{row['model']:<16}{row['batch'] or '-':>6}  {row['precision']:<9}{cells}"
    for row in rows:
        for side, problem in row["problems"].items():
            first_line = problem.partition("\n")[0]
            yield f"{row['model']}, {row['precision']}, batch {row['batch'] or 'any'}, {side}: {first_line:.200}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", metavar="URI")
    parser.add_argument("--model", action="append", choices=ARCHITECTURES, metavar="NAME", help="of the zoo")
    parser.add_argument("--precision", action="append", choices=PRECISIONS, help="both by default")
    parser.add_argument("--size", choices=("tiny", "usual"), default="usual", help="tiny shows only that it runs")
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out")
    parser.add_argument("--seconds", type=float, default=1.0, help="that each race lasts")
    parser.add_argument("--limit", type=float, default=3600, metavar="SECONDS", help="for all of it")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if not find_spec("torch"):
        parser.error(f"{sys.executable} has no PyTorch to race against")

    jobs = list(dict.fromkeys(itertools.product(options.model or MODELS, options.precision or PRECISIONS)))
    cores, end = os.cpu_count() or 1, time.time() + options.limit
    waves = [jobs[start : start + cores] for start in range(0, len(jobs), cores)]
    machine: Row = {}
    rows: list[Row] = []
    try:
        for done, wave in enumerate(waves):
            rows.extend(race_together(wave, options, (end - time.time()) / (len(waves) - done), machine))
    finally:  # after Ctrl-C too
        print(*table(machine, rows), sep="\n")
        if options.json:
            options.json.write_text(json.dumps(machine | {"size": options.size, "rows": rows}, indent=1))
    return int(any(row["problems"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())

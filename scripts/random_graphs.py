"""Run random ONNX graphs through shortrt with its own check off, and compare the results with ONNX Runtime's.

Each graph depends only on its seed, and is right, refused, wrong or crashed. The exit status is 1 if any is wrong or
crashed. Several graphs are compiled as one model with the first recipe, and one that fails is tried alone with all.
With --check, shortrt's check then judges each right graph on inputs of its own. An alarm, which also makes the status
1, is a fault either of the check or of the build.

    python scripts/random_graphs.py --seconds 60             # as many as fit in a minute
    python scripts/random_graphs.py --count 5000 --jobs 2 --save failures
    python scripts/random_graphs.py --show 1234              # print one graph and run it alone
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from graph_generator.graphs import Case, generate, group, pack, prefix_of
from tqdm import tqdm
from trials.running import OF_THE_CHECK, OUTCOMES, Result, Trial, Verdict, exit_status, run_trial, totals

MOST_IN_A_TIMED_RUN = 100_000


def try_together(cases: Sequence[Case], device: str, seconds: float, check: bool = False) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graphs.onnx")
        onnx.save(pack(cases), path)
        graphs = [pack([case]).SerializeToString() for case in cases] if check else []
        return run_trial(Trial(path, [case.runs for case in cases], device, graphs=graphs), seconds)


def settle(cases: Sequence[Case], attempt: Callable[[Sequence[Case]], Result]) -> dict[int, Verdict]:
    """A verdict for each seed. A model that fails as a whole is divided until the failure has an owner."""
    result = attempt(cases)
    failure = result.failure
    if failure is None:
        return {case.seed: verdict for case, verdict in zip(cases, result.verdicts, strict=True)}
    if len(cases) == 1:
        return {cases[0].seed: failure}
    # An error often names a node, which saves the search.
    first = [case for case in cases if prefix_of(case.seed) in failure.why]
    if not 0 < len(first) < len(cases):
        first = list(cases[: len(cases) // 2])
    verdicts = settle(first, attempt)
    verdicts |= settle([case for case in cases if case.seed not in verdicts], attempt)
    if failure.outcome == "crashed" and all(verdict.outcome == "right" for verdict in verdicts.values()):
        verdicts[cases[0].seed] = Verdict("crashed", f"only together with {sorted(verdicts)[1:]}: {failure.why}")
    return verdicts


def save(case: Case, verdict: Verdict, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, stem = pack([case]), folder / f"{verdict.outcome}-{case.seed}"
    onnx.save(model, f"{stem}.onnx")
    Path(f"{stem}.txt").write_text(f"{onnx.printer.to_text(model)}\n\n{verdict.why}\n")
    for index, run in enumerate(case.runs):
        np.savez(f"{stem}-inputs{index}.npz", allow_pickle=False, **run.inputs)
        np.savez(f"{stem}-expected{index}.npz", allow_pickle=False, **{name: value for name, value, _ in run.outputs})


def show(case: Case) -> None:
    """Print a graph without its weights, which would drown the nodes."""
    model = pack([case])
    for tensor in (*model.graph.initializer, *(each.t for node in model.graph.node for each in node.attribute)):
        if math.prod(tensor.dims) > 10:
            tensor.ClearField("raw_data")
    print(onnx.printer.to_text(model).replace(prefix_of(case.seed), ""))
    for run in case.runs:
        print("Run with", ", ".join(f"{name}{list(array.shape)}" for name, array in run.inputs.items()))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--count", type=int, metavar="N", help="how many graphs (default: 96, or no limit with --seconds)"
    )
    parser.add_argument("--seconds", type=float, help="start no more packs after this long")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this graph, and run it alone")
    parser.add_argument("--device", default="local-task", metavar="URI")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many models to try at a time")
    parser.add_argument("--pack", type=int, default=12, metavar="N", help="the most graphs in one model")
    parser.add_argument("--limit", type=float, default=120, metavar="SECONDS", help="the time allowed for one model")
    parser.add_argument("--check", action="store_true", help="have shortrt's check judge each graph that is right")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each graph that is not right, with its arrays")
    options = parser.parse_args()
    if options.seed < 0 or min(options.jobs, options.pack) < 1:
        parser.error("--seed must be 0 or more, and --jobs and --pack 1 or more")
    if options.show is not None:
        options.seed, options.count = options.show, 1
    elif options.count is None:
        options.count = 96 if options.seconds is None else MOST_IN_A_TIMED_RUN
    return options


def main() -> int:
    options, start = parse_arguments(), time.monotonic()
    if options.show is not None:
        show(generate(options.show))

    def work(seeds: list[int]) -> list[tuple[Case, Verdict]]:
        if options.seconds is not None and time.monotonic() - start > options.seconds:
            return []
        cases = list(map(generate, seeds))
        verdicts = settle(cases, lambda some: try_together(some, options.device, options.limit, options.check))
        return [(case, verdicts[case.seed]) for case in cases]

    outcomes: list[str] = []
    pool = ThreadPoolExecutor(options.jobs)
    try:
        packs = pool.map(work, group(range(options.seed, options.seed + options.count), options.pack))
        graphs = (pair for pairs in packs for pair in pairs)
        for case, verdict in tqdm(graphs, total=None if options.seconds else options.count, unit="graph", disable=None):
            outcomes.append(verdict.outcome)
            if verdict.outcome != "right":
                why = verdict.summary if options.show is None else verdict.why
                tqdm.write(f"seed {case.seed}: {verdict.outcome}: {why}")
                sys.stdout.flush()
                if options.save:
                    save(case, verdict, options.save)
    finally:
        pool.shutdown(cancel_futures=True)
    counts = totals(outcomes, OUTCOMES + OF_THE_CHECK * options.check)
    print(f"{len(outcomes)} graphs from seed {options.seed} in {time.monotonic() - start:.0f} s: {counts}")
    return exit_status(outcomes)


if __name__ == "__main__":
    sys.exit(main())

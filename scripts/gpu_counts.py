"""Count what makes a GPU kernel fast, without a GPU. The exit status is 1 if a count misses its target.

Spills and matrix instructions are read from the compiled code by ptxas and LLVM's tools, which conda-forge has as
cuda-nvcc-tools and llvm-tools. The other counts come from the stand-in for CUDA. The zoo is at its usual size.

    python scripts/gpu_counts.py                          # everything, over the whole zoo
    python scripts/gpu_counts.py encoder_layer resnet     # over two of its models
    python scripts/gpu_counts.py --only product attention
"""

import argparse
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator

from architectures.catalogue import ARCHITECTURES
from counts import binaries, compiled, executed
from counts.figures import Figure
from standins import running

import shortrt as srt

from benchmarks.subjects import Subject, subject

PARTS = (*compiled.CHIPS, "share", "product", "attention", "layer")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ARCHITECTURES]:
        parser.error(f"there is no architecture {unknown[0]!r}; choose from {', '.join(ARCHITECTURES)}")
    missing = [tool for tool in binaries.TOOLS if not shutil.which(tool)]
    if missing and set(options.only) & set(compiled.CHIPS):
        parser.error(f"{missing[0]} is not on the PATH; install cuda-nvcc-tools and llvm-tools from conda-forge")
    return options


def figures(options: argparse.Namespace) -> Iterator[Figure]:
    @functools.cache
    def models() -> list[Subject]:
        return list(map(subject, options.names or ARCHITECTURES))

    others: dict[str, Callable[[], Iterator[Figure]]] = {
        "share": lambda: executed.matrix_share(models()),
        "product": executed.products,
        "attention": executed.attention,
        "layer": executed.layer,
    }
    for part in options.only:
        yield from others[part]() if part in others else compiled.figures(models(), part)


def main() -> int:
    options = parse_arguments()
    if running.RULES not in os.environ:
        return running.run([sys.executable, *sys.argv])
    missed = 0
    # In a shared cache, a model's binaries would also hold kernels of other programs.
    with tempfile.TemporaryDirectory(prefix="shortrt-counts-") as cache:
        os.environ["SHORTRT_CACHE"] = cache
        try:
            for figure in figures(options):
                print(figure, flush=True)
                missed += not figure.is_met
        except (binaries.ToolError, executed.WrongResult, srt.Error) as error:
            print(f"Counting stopped: {error}", file=sys.stderr)
            return 2
    print(f"{missed} counts miss their targets")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())

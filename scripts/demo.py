"""Compile a program, call it on views of a device array, and print the buffers. Then run a language model."""

import argparse
from pathlib import Path

import numpy as np

import shortrt as srt

QUESTION = "What is the capital of France?"
PROGRAM = Path(__file__).resolve().parent.parent / "programs" / "cache_update.mlir"


def demonstrate(device: str) -> None:
    program = srt.load(PROGRAM, device)
    print(f"{PROGRAM.name}, compiled for {program.device}:\n  {program.update.signature}\n")

    cache = srt.zeros((2, 4, 4), np.float32, device=program.device)
    table = srt.asarray(np.arange(1, 13, dtype=np.float32).reshape(4, 3), device=program.device)
    slot = cache.view([1], [1]).squeeze(0)
    for position in range(3):
        program.update(slot, table[:, position], position)  # a strided view in, a subspan written in place

    print(f"Three columns of a table went into slot 1 of the cache:\n{cache!r}\n")
    print(f"The slot is a subspan of the cache's memory:\n{slot.storage!r}\n{slot.storage.hexdump()}\n")
    print(program.device.memory())
    if not (report := srt.compare(cache[1, :3], table.numpy().T)):
        raise srt.Error(f"The result is wrong: {report}")
    print(f"\nAgainst NumPy: {report}")


def converse(name: str, device: str) -> None:
    print(f"\nLoading {name}. The first time, it is downloaded and compiled.")
    try:
        model = srt.LanguageModel(name, device, quantize="q8_0")
    except srt.LoadError as error:  # as on a machine with no network
        print(f"The language model is left out: {error}")
        return
    print(f"> {QUESTION}")
    for piece in model.stream([{"role": "user", "content": QUESTION}]):
        print(piece, end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="local-task", help="a device's URI (default: local-task)")
    parser.add_argument("--model", help="a language model to ask a question")
    options = parser.parse_args()
    try:
        demonstrate(options.device)
        if options.model:
            converse(options.model, options.device)
    except srt.Error as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()

"""Describe a .vmfb or an ONNX model without running it, list the arrays in a file, or compare two array files."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from shortrt.cli import flags
from shortrt.cli.programs import print_model, print_module
from shortrt.cli.report import STATISTICS, plural, print_json, print_table, printable, size, statistics
from shortrt.errors import ArgumentError

if TYPE_CHECKING:
    from shortrt.arrays.summary import Summary
    from shortrt.formats.arrays import Entry
    from shortrt.tools.inspection import Difference

_PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a .vmfb, .onnx, .npy, .npz, .safetensors, .gguf or .irpa file, or FILE:KEY")
    add("other", nargs="?", metavar="EXPECTED", help="an array file to compare it with; exits with 1 if they differ")
    add("--rtol", type=flags.amount, metavar="X", help="relative tolerance (default: 1e-5, but 0 for integers)")
    add("--atol", type=flags.amount, metavar="X", help="absolute tolerance (default: 1e-8, but 0 for integers)")
    add("--dtype", metavar="TYPE", help="how to read arrays whose file gives no type, such as f32 or bf16")
    add("--plot", type=Path, metavar="OUT.png", help="draw one array's histogram and heat map (.png, .svg or .pdf)")
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.formats.arrays import format_of, split_key
    from shortrt.formats.vmfb.module import is_vmfb
    from shortrt.tools.inspection import compare_files, describe_model, describe_module

    path = Path(split_key(args.file)[0])
    with open(path, "rb") as file:
        head = file.read(64)
    if path.suffix.lower() in (".mlir", ".mlirbc", ".pt2"):
        raise ArgumentError(f"{path} is a source.\nCompile it with `shortrt compile`, and inspect the .vmfb.")
    is_model = path.suffix.lower() == ".onnx" or head[:1] == b"\x08"
    if not format_of(head) and (is_model or path.suffix.lower() == ".vmfb" or is_vmfb(head)):
        if args.other or args.plot:
            raise ArgumentError(f"{path} is a program, and only arrays can be compared or drawn.")
        compiled = is_vmfb(head) or not is_model
        describe, show = (describe_module, print_module) if compiled else (describe_model, print_model)
        (print_json if args.json else show)(describe(path))
        return 0
    if args.other:
        if args.plot:
            raise ArgumentError("--plot draws one array.\nGive it one file.")
        differences = compare_files(_entries(args, args.file), _entries(args, args.other), args.rtol, args.atol)
        _report_differences(args, differences)
        return 0 if all(difference.comparison for difference in differences) else 1
    _report_arrays(args, _entries(args, args.file))
    return 0


def _entries(args: argparse.Namespace, text: str) -> "list[Entry]":
    from shortrt.dtypes import FROM_MLIR
    from shortrt.formats.arrays import pick, read_entries, split_key

    path, key = split_key(text)
    entries = read_entries(path) if key is None else [pick(read_entries(path), key, path)]
    if args.dtype is None:
        return entries
    dtype = (FROM_MLIR | {known.name: known for known in FROM_MLIR.values()}).get(args.dtype)
    if dtype is None:
        raise ArgumentError(f"--dtype={args.dtype} is not an element type.\nUse one of: {' '.join(FROM_MLIR)}.")
    return [entry.typed(dtype) for entry in entries]


def _report_arrays(args: argparse.Namespace, entries: "list[Entry]") -> None:
    from shortrt.tools.inspection import entry_summary, type_name

    if args.plot and len(entries) != 1:
        raise ArgumentError(f"--plot draws one array, and {args.file} has {len(entries)}.\nPick one as FILE:KEY.")
    if args.plot and args.plot.suffix.lower() not in _PICTURES:
        raise ArgumentError(f"--plot={args.plot}: the name must end in {', '.join(_PICTURES)}.")
    found = [entry_summary(entry) for entry in entries]
    if args.plot:
        _plot(args.plot, entries[0], *found[0])
    arrays = [
        {"name": e.name, "dtype": type_name(e), "shape": e.shape, "nbytes": e.nbytes, **statistics(summary)}
        for e, (summary, _) in zip(entries, found, strict=True)
    ]
    total = sum(entry.nbytes for entry in entries)
    if args.json:
        print_json({"file": args.file, "nbytes": total, "arrays": arrays})
        return
    rows = [
        (a["name"] or None, a["dtype"], list(e.shape), size(e.nbytes), *(a[name] for name in STATISTICS))
        for a, e in zip(arrays, entries, strict=True)
    ]
    print_table(["name", "dtype", "shape", "size", *STATISTICS], rows, left=3)
    if len(entries) != 1:
        print(f"{plural(len(entries), 'array')}, {size(total)}")
    for note in dict.fromkeys(note for _, note in found if note):
        print(note)


def _plot(path: Path, entry: "Entry", summary: "Summary | None", note: str | None) -> None:
    from shortrt.arrays.notebook import draw
    from shortrt.files import atomic_write
    from shortrt.tools.inspection import type_name

    if summary is None or not entry.size:
        raise ArgumentError(f"{entry} cannot be drawn. {note or 'It is empty.'}")
    name = printable(":".join(filter(None, (entry.path.name, entry.name))))
    title = f"{name}  {type_name(entry)}{list(entry.shape)}"
    picture = draw(entry.row_major_chunks(), entry.shape, summary, title, path.suffix.lower()[1:])
    try:
        with atomic_write(path) as file:
            file.write(picture)
    except OSError as error:
        raise ArgumentError(f"--plot={path}: cannot write it: {error.strerror}.") from None


def _report_differences(args: argparse.Namespace, differences: "list[Difference]") -> None:
    from shortrt.tools.inspection import type_name

    arrays = []
    for name, first, second, comparison in differences:
        if first is None or second is None or comparison is None:
            arrays.append({"name": name, "match": False, "message": f"only in {args.file if first else args.other}"})
            continue
        types = "" if type_name(first) == type_name(second) else f" ({type_name(first)} against {type_name(second)})"
        details = {key: getattr(comparison, key) for key in ("mismatches", "max_error", "actual", "expected")}
        outcome = {"name": name, "match": bool(comparison), "message": f"{comparison}{types}"}
        arrays.append({**outcome, **details, "worst_index": comparison.index})
    differing = sum(not array["match"] for array in arrays)
    if args.json:
        print_json({"match": not differing, "arrays": arrays})
        return
    for array in arrays:
        print(printable(f"{array['name']}: {array['message']}" if array["name"] else str(array["message"])))
    if len(arrays) != 1:
        print(f"{differing:,} of {plural(len(arrays), 'array')} differ")

"""Call a function of an MLIR or ONNX file, show what each dispatch writes, and name the first NaN or infinity."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shortrt.cli import flags
from shortrt.cli.report import STATISTICS, plural, print_json, print_table, printable, statistics
from shortrt.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from shortrt.tools.trace import Dispatch, TracedTensor, Tracer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program_flags(parser)
    flags.add_input_flags(parser)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="save each dispatch's tensors there as .npy")
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.cli import inputs, loading
    from shortrt.cli.values import read_values
    from shortrt.compiler.driver.flags import TRACE
    from shortrt.execution.function import caller_of
    from shortrt.loading import is_compiled
    from shortrt.tools.trace import Tracer

    with ExitStack() as cleanup:
        given = read_values("--input", args.input, cleanup)
        paths = loading.module_paths(args, cleanup)
        if not any(map(loading.is_traceable, paths)):
            raise ArgumentError(
                f"{paths[-1]} was compiled without tracing.\nGive its MLIR or ONNX source, or compile it with {TRACE}."
            )
        if args.save:
            args.save.mkdir(parents=True, exist_ok=True)
        args.flags += [TRACE] if not all(map(is_compiled, paths)) else []
        tracer = Tracer(args.save)
        program = cleanup.enter_context(loading.load_program(args, paths, on_trace=tracer))
        function = loading.choose_function(program, args.function)
        arguments = inputs.arguments(args, given, caller_of(function).signature, program.device)
        try:
            function(*arguments)
            program.device.synchronize()
        except DeviceError:
            _report(args, tracer)  # how far it got is what its user needs most
            raise
    tracer.check()
    _report(args, tracer)
    return 0


def _report(args: argparse.Namespace, tracer: "Tracer") -> None:
    from shortrt.dtypes import describe
    from shortrt.tools.origins import headline

    first, first_nan = tracer.first("nans", "infs"), tracer.first("nans")
    if args.json:
        dispatches = [
            {
                "number": d.number,
                "name": d.name,
                "nodes": d.nodes,
                "inputs": _tensors(d.inputs),
                "outputs": _tensors(d.outputs),
            }
            for d in tracer.dispatches
        ]
        firsts = {"first_non_finite": first, "first_nan": first_nan}
        found = {key: d and {"number": d.number, "name": d.name} for key, d in firsts.items()}
        print_json({"dispatches": dispatches, **found})
        return
    rows = [
        (
            d.number,
            headline(d.nodes) or d.name,
            t.dtype + describe(None, t.shape).removeprefix("array"),
            *statistics(t.summary).values(),
        )
        for d in tracer.dispatches
        for t in d.outputs
    ]
    print_table(["#", "dispatch", "output", *STATISTICS], rows, left=3)
    print()
    if first is None:
        print(f"Every output of the {plural(len(tracer.dispatches), 'dispatch')} is finite.")
    else:
        print(f"First NaN or infinity: {_finding(first)}")
    if first_nan not in (None, first):  # infinities are often meant, as in an attention mask
        print(f"First NaN: {_finding(first_nan)}")
    if args.save:
        print(f"The tensors are in {args.save}.")


def _tensors(tensors: "list[TracedTensor]") -> list[dict[str, Any]]:
    return [{"dtype": t.dtype, "shape": t.shape, **statistics(t.summary), "file": t.file} for t in tensors]


def _finding(dispatch: "Dispatch") -> str:
    from shortrt.tools.origins import headline
    from shortrt.tools.trace import total

    def counts(tensors: "list[TracedTensor]") -> str:
        pairs = ((total(tensors, "nans"), "NaN"), (total(tensors, "infs"), "infinite value"))
        return " and ".join(plural(count, noun) for count, noun in pairs if count)

    came = f"already had {counts(dispatch.inputs)}" if counts(dispatch.inputs) else "were all finite"
    name = printable(headline(dispatch.nodes)) or dispatch.name
    return f"#{dispatch.number} {name} wrote {counts(dispatch.outputs)}; its inputs {came}."

"""Printing what `inspect` finds in a compiled program or in a model."""

import textwrap
from typing import Any

from shortrt.cli.report import plural, print_table, printable, size


def _line(label: str, text: str) -> None:
    print(f"{label:<14}" + f"\n{'':14}".join(map(printable, text.splitlines())))


def print_module(report: dict[str, Any]) -> None:
    _line("module", f"{report['name']} ({size(report['nbytes'])}, bytecode version {report['bytecode_version']})")
    for target in report["targets"]:
        _line("target", f"{target['description']}: {target['backend']}, {target['format']}")
        if target["cpu_features"]:
            _line("CPU features", textwrap.fill(" ".join(target["cpu_features"]), 100, break_on_hyphens=False))
    if made := report["build"]:
        kernels = ", ".join(f"{count} {name}" for name, count in made["kernels"].items())
        _line("recipe", made["recipe"] + (f" ({kernels})" if kernels else ""))
        _line("check", "matches its reference" if made["verdict"] == "match" else f"unchecked: {made['reason']}")
    _line("needs modules", ", ".join(report["modules"]) or "none")
    _line(
        "runs here", f"yes, on {' and '.join(report['runs_on'])}" if report["runnable"] else f"no: {report['why_not']}"
    )
    print()
    rows = [(" or ".join(function["calling_models"]), function["signature"]) for function in report["functions"]]
    print_table(["calling model", "function"], rows, left=2)
    if report["parameters"]:
        print()
        rows_ = [(p["scope"] or None, p["key"], p["type"], p["nbytes"]) for p in report["parameters"]]
        print_table(["scope", "parameter", "type", "bytes"], rows_, left=3)
    if layers := report["layers"]:
        from shortrt.tools.origins import headline

        print()
        chosen = [(headline([x["node"], *x["fused"]]), ", ".join(x["kernels"]) or "none", x["why"]) for x in layers]
        print_table(["layer", "kernel", "because"], chosen, left=3)


def print_model(report: dict[str, Any]) -> None:
    def spelled(value: dict[str, Any]) -> str:
        axes = "..." if value["shape"] is None else ", ".join("?" if n is None else str(n) for n in value["shape"])
        return f"{value['name']}: {value['dtype']}[{axes}]"

    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    _line("model", f"ONNX ({opsets})" + f", from {report['producer']}" * bool(report["producer"]))
    for side in ("inputs", "outputs"):
        _line(side, "\n".join(map(spelled, report[side])) or "none")
    weights = [
        f"{each['elements']:,} of {name} in {plural(each['tensors'], 'tensor')}, {size(each['nbytes'])}"
        for name, each in report["weights"].items()
    ]
    _line("weights", "\n".join(weights) or "none")
    counts = ", ".join(f"{count:,}\0{name}" for name, count in report["operators"].items())
    _line("operators", textwrap.fill(counts, 100).replace("\0", " ") or "none")
    _line("refused", report["refused"] or "nothing")

"""Building a network with random weights, running it in its own library, and exporting it to the cache."""

import contextlib
import io
import logging
import pkgutil
import shutil
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from trials.comparing import Array, Expected, Run, difference
from trials.reference import reference_session

from architectures.catalogue import ARCHITECTURES, TOLERANCE, Export
from architectures.definition import Architecture, Size


def build(architecture: Architecture, size: Size) -> Any:
    """The network with weights that keep its activations near 1.

    The libraries' own initial weights would hide mistakes: scales of 1 and biases of 0 can be dropped unnoticed, and
    tiny projections make every attention uniform.
    """
    torch.manual_seed(zlib.crc32(architecture.name.encode()))
    kind = pkgutil.resolve_name(f"architectures.networks.{architecture.network}")
    network = kind(**architecture.arguments, **size.options)
    if not isinstance(network, torch.nn.Module):
        return network
    network.eval()
    with torch.no_grad():
        for module in network.modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim <= 1:
                    weight.normal_(0, 0.2) if "bias" in name else weight.uniform_(0.6, 1.4)
                elif isinstance(module, torch.nn.Embedding):
                    weight.normal_(0, 0.5)
                else:
                    # GPT-2's Conv1D is a Linear whose weights are stored transposed.
                    terms = len(weight) if type(module).__name__ == "Conv1D" else weight[0].numel()
                    weight.normal_(0, terms**-0.5)
            if getattr(module, "running_mean", None) is not None:
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.6, 1.4)
    return network


def run_eagerly(network: Any, inputs: dict[str, Array]) -> Run:
    if isinstance(network, torch.nn.Module):
        with torch.no_grad():
            results = [y.numpy() for y in network(*map(torch.from_numpy, inputs.values()))]
    else:
        results = network(*inputs.values())
    return Run(inputs, [Expected(f"output{index}", y, TOLERANCE) for index, y in enumerate(results)])


def write_forest(export: Export, forest: Any, example: Run) -> None:
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType

    ((name, x),) = example.inputs.items()
    rows = FloatTensorType([None if export.shapes == "dynamic" else len(x), x.shape[1]])
    model = to_onnx(forest.estimator, initial_types=[(name, rows)], options=forest.conversion)
    if export.shapes == "dynamic":
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    export.model.write_bytes(model.SerializeToString())


def write_model(export: Export, network: Any, example: Run, axes: Sequence[dict[int, str]]) -> None:
    """`axes` names the dynamic axes of each input."""
    tensors = tuple(map(torch.from_numpy, example.inputs.values()))
    options: dict[str, Any] = {"input_names": list(example.inputs), "output_names": [y.name for y in example.outputs]}
    if export.exporter == "dynamo":
        options |= {"dynamo": True, "verbose": False, "external_data": export.size != "tiny"}
        if export.shapes == "dynamic":
            shapes = torch.export.ShapesCollection()
            for tensor, named in zip(tensors, axes, strict=True):
                shapes[tensor] = named
            options["dynamic_shapes"] = shapes.dynamic_shapes(network, tensors)
    else:
        options["dynamo"] = False
        if export.shapes == "dynamic":
            options["dynamic_axes"] = dict(zip(example.inputs, axes, strict=True))
    torch.onnx.export(network, tensors, str(export.model), **options)


def usable_runs(export: Export, runs: list[Run]) -> list[Run]:
    """The runs with the inputs that the exporter kept. It raises if ONNX Runtime does not give their results."""
    session = reference_session(str(export.model))
    runs = [Run({x.name: run.inputs[x.name] for x in session.get_inputs()}, run.outputs) for run in runs]
    for run in runs:
        # A tighter tolerance here leaves room for another order of summation in what is tested.
        strict = [y._replace(tolerance=y.tolerance / 5) for y in run.outputs]
        if why := difference(session.run(None, run.inputs), strict):
            raise ValueError(f"ONNX Runtime disagrees with the network: {why}")
    return runs


def write(export: Export) -> None:
    """Fill an export's folder. A failure of the exporter is recorded there, and one of our definitions is raised."""
    architecture = ARCHITECTURES[export.name]
    size = architecture.size(export.size)
    inputs = architecture.named_inputs(size.runs()[0]).values()
    axes = [{at: str(axis) for at, axis in enumerate(x.axes) if axis in size.dynamic} for x in inputs]
    all_sizes, example = (size.runs(), size.example()) if export.shapes == "dynamic" else (size.runs()[:1] * 2, 0)
    shutil.rmtree(export.folder, ignore_errors=True)
    export.folder.mkdir(parents=True)
    with quietly():
        network, random = build(architecture, size), np.random.default_rng(0)
        runs = [run_eagerly(network, architecture.feed(sizes, random)) for sizes in all_sizes]
        try:
            if export.exporter == "skl2onnx":
                write_forest(export, network, runs[example])
            else:
                write_model(export, network, runs[example], axes)
            runs = usable_runs(export, runs)
        except Exception as error:
            cause = error.__cause__ or error  # the exporter's own message is the same for every failure
            export.finish([], f"{type(cause).__name__}: {cause}")
        else:
            export.finish(runs, None)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn at length about every model, and print the whole graph of one that fails."""
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)

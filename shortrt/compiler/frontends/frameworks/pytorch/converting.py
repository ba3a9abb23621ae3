"""From an exported program to an ONNX file with its contract."""

import json
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from shortrt.compiler import contracts
from shortrt.compiler.frontends.frameworks.pytorch.conditions import add_conditions
from shortrt.compiler.frontends.frameworks.pytorch.exporting import explained
from shortrt.compiler.frontends.frameworks.pytorch.interface import Interface, is_constant
from shortrt.compiler.frontends.frameworks.pytorch.tensors import to_numpy


def weights_of(program: Any) -> dict[str, Any]:
    return {**program.state_dict, **program.constants}


def example_shape(tensor: Any) -> list[int]:
    return [size if isinstance(size, int) else max(size.node.hint or 2, 1) for size in tensor.shape]


def functional(program: Any, name: str) -> Any:
    """The program with each change in place as a result."""
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    schemas = (getattr(node.target, "_schema", None) for graph in graphs for node in graph.nodes)
    if not any(schema and schema.is_mutable for schema in schemas):
        return program
    with explained(name):
        return program.run_decompositions({})


def _tensor_inputs(signature: Any) -> list[str]:
    return [s.arg.name for s in signature.input_specs if s.kind.name == "USER_INPUT" and not is_constant(s.arg)]


def mutated(program: Any) -> tuple[list[int], list[str]]:
    """The tensor inputs, by place, and the buffers and parameters that a functional program changes."""
    signature = program.graph_signature
    inputs = _tensor_inputs(signature)
    changes = [spec for spec in signature.output_specs if spec.kind.name.endswith("_MUTATION")]
    written = [inputs.index(spec.target) for spec in changes if spec.kind.name.startswith("USER")]
    return sorted(written), [spec.target for spec in changes if not spec.kind.name.startswith("USER")]


def convert(program: Any, interface: Interface, least: list[str], structure: str, name: str, path: Path) -> list[str]:
    """For a functional program. `least` are further conditions on its sizes. Returns all that the file enforces."""
    from shortrt.compiler.frontends.frameworks.pytorch.operators.table import to_onnx  # a cached program needs none

    (written, state), weights = mutated(program), weights_of(program)
    regular = all(isinstance(interface.value(each), torch.Tensor) for each in interface.given + interface.returned)
    names = [*interface.inputs, *(f"\1state{at}" for at in range(len(state)))]
    with explained(name):
        flat = program if regular and not written and not state else _on_tensors(program, interface, written, state)
        model = to_onnx(flat, names)
    # Decomposing and tracing again may have assumed more of the sizes.
    later = [condition for each in (program, flat) for condition in Interface(each).conditions]
    conditions = [*interface.conditions, *least, *later]
    add_conditions(model, conditions, names)
    first = [f"\1first{at}" for at in range(len(state))]
    for key, target in zip(first, state, strict=True):
        model.graph.register_initializer(ir.Value(name=key, const_value=ir.tensor(to_numpy(weights[target]), name=key)))
    contract = contracts.Contract(structure, contracts.result_names(interface.result), written, first)
    model.metadata_props[contracts.KEY] = json.dumps(contract)
    ir.save(model, path, external_data="weights")
    return conditions


def _on_tensors(program: Any, interface: Interface, written: list[int], state: list[str]) -> Any:
    """The same from tensors to tensors, in the order of the contract. The ONNX exporter drops all else."""
    signature, weights = program.graph_signature, weights_of(program)
    inputs = _tensor_inputs(signature)
    outputs = signature.output_specs
    kept = [at for at, spec in enumerate(outputs) if spec.kind.name == "USER_OUTPUT" and not is_constant(spec.arg)]
    for is_input, target in [*((True, inputs[at]) for at in written), *((False, target) for target in state)]:
        kept += [at for at, s in enumerate(outputs) if (s.kind.name[:4] == "USER", s.target) == (is_input, target)]

    class Flat(torch.nn.Module):  # type: ignore[misc]
        def forward(self, tensors: list[Any]) -> tuple[Any, ...]:
            given, current = iter(tensors), weights | dict(zip(state, tensors[len(inputs) :], strict=True))
            arguments = [
                current[spec.target] if spec.target else spec.arg.value if is_constant(spec.arg) else next(given)
                for spec in signature.input_specs
            ]
            results = program.graph_module.forward(*arguments)
            return tuple(_as_tensor(results[at]) for at in kept)

    fakes = [*interface.tensors, *(weights[target] for target in state)]
    example = [torch.zeros(example_shape(fake), dtype=fake.dtype) for fake in fakes]
    axes = [{at: torch.export.Dim.AUTO for at, n in enumerate(fake.shape) if not isinstance(n, int)} for fake in fakes]
    return torch.export.export(Flat().eval(), (example,), dynamic_shapes=(axes,), strict=False)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    kinds = {torch.SymBool: torch.bool, bool: torch.bool, torch.SymFloat: torch.float64, float: torch.float64}
    return torch.scalar_tensor(value, dtype=kinds.get(type(value), torch.int64))

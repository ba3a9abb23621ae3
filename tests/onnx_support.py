"""Building small ONNX models, and comparing what shortrt makes of them with ONNX Runtime."""

import itertools

import numpy as np
import onnx
import onnx_ir
import onnxruntime
from onnx import helper, numpy_helper

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver import provenance
from shortrt.compiler.graph.core import Options
from shortrt.compiler.graph.passes import prepare

MS = "com.microsoft"


def parse(graph, opset=18, **constants):
    """A model from the text of a graph. Keyword arguments become its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def reference(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options)


def assert_agrees(model, *calls, device=None, rtol=1e-4, atol=1e-5):
    """With its own check off, one load gives what ONNX Runtime gives for each list of arguments. Gives the program."""
    source = model.SerializeToString()
    program, peer = srt.loads(source, device, check=False), reference(source)
    for arguments in calls:
        feed = {value.name: np.asarray(x) for value, x in zip(model.graph.input, arguments, strict=True)}
        results = program(**feed)
        results = results if isinstance(results, tuple) else [results]
        for value, result, expected in zip(model.graph.output, results, peer.run(None, feed), strict=True):
            tolerances = (rtol, atol) if expected.dtype.kind == "f" else (0, 0)
            np.testing.assert_allclose(result.numpy(), expected, *tolerances, err_msg=value.name, strict=True)
    return program


def agree(net, outputs, *sizes, device=None, tolerance=1e-4, opset=20, recipe=None, **given):
    """For each set of sizes. `given` has, by name, a function from those to an input that is not random floats.

    With a `recipe`, no other may stand in for it, and the result is the .vmfb.
    """
    outputs = [name for each in outputs for name in ([each] if isinstance(each, str) else each)]
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t), s) for n, (s, t) in net.inputs.items()
    ]
    graph = helper.make_graph(
        net.nodes, "cases", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], net.constants
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MS, 1), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    peer = reference(model.SerializeToString())
    feeds = [
        net.feed(each) | {name: np.asarray(f(**each), net.inputs[name][1]) for name, f in given.items()}
        for each in sizes
    ]
    expected = [peer.run(None, feed) for feed in feeds]
    for value, example in zip(model.graph.output, expected[0], strict=True):
        value.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(example.dtype), None))
    source, faults = model.SerializeToString(), []
    vmfb = recipe and build(source, resolve_target(device), recipe=recipe)
    program = srt.load(vmfb, device) if recipe else srt.loads(source, device, check=False)
    nodes = {name: node for node in net.nodes for name in node.output}
    for feed, wanted in zip(feeds, expected, strict=True):
        results = program(**feed) if len(outputs) > 1 else [program(**feed)]
        for name, ours, theirs in zip(outputs, results, wanted, strict=True):
            near = tolerance * (theirs.dtype.kind == "f")
            if ours.dtype != theirs.dtype or not (found := srt.compare(ours, theirs, rtol=near, atol=near)):
                faults.append(f"{onnx.printer.to_text(nodes[name])}: {ours.dtype != theirs.dtype or found}")
    assert not faults, "\n".join(faults)
    return vmfb


def made(vmfb):
    """The recipe, kernels, verdict and reason that a .vmfb records."""
    return provenance.read(vmfb.read_bytes())


def prepared(model, recipe):
    """The names of the kernels that a model gets, and of the other operators that compute something."""
    nodes = list(
        prepare(onnx_ir.from_proto(model), Options(recipe.simplify, recipe.machine), trusts_stated=False).nodes()
    )
    kernels = [node.meta["details"]["kernel"].name for node in nodes if node.op_type == "Kernel"]
    return kernels, [node.op_type for node in nodes if node.op_type not in ("Kernel", "Require", "Results")]


class Net:
    """Builds a graph: `net.Add(a, b)` adds a node, and arrays or floats among its inputs become constants."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.names = (f"v{i}" for i in itertools.count())
        self.nodes, self.constants, self.inputs = [], [], {}

    def input(self, *shape, dtype=np.float32):
        self.inputs[name := next(self.names)] = shape, np.dtype(dtype)
        return name

    def weights(self, *shape):
        return self.random.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:]) + 1))

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, next(self.names)))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def add(*inputs, results=1, **attributes):
            outputs = [next(self.names) for _ in range(results)]
            self.nodes.append(helper.make_node(operator, map(self._name, inputs), outputs, **attributes))
            return outputs[0] if results == 1 else outputs

        return add

    def body(self, function):
        """A branch of an If, whose one result `function` makes."""
        outer, self.nodes = self.nodes, []
        result = helper.make_tensor_value_info(function(), onnx.TensorProto.FLOAT, None)
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, next(self.names), [], [result])

    def model(self, outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype) in self.inputs.items()
        ]
        results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "cases", inputs, results, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)

    def feed(self, sizes):
        def one(shape, dtype):
            values = self.random.standard_normal([sizes.get(size, size) for size in shape], np.float32)
            return values > 0.5 if dtype.kind == "b" else values.astype(dtype)

        return {name: one(*type) for name, type in self.inputs.items()}

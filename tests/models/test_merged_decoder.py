"""A decoder like T5's in the form that optimum exports: with and without a past, under one If."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import shortrt as srt

from onnx_support import floats, made

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

AXES = {"x": {0: "b", 1: "n"}, "encoded": {0: "b", 1: "s"}, "mask": {0: "b", 1: "s"}}
AXES |= {"own": {0: "b", 2: "p"}, "cross": {0: "b", 2: "e"}}


class Decoder(torch.nn.Module):
    """Its keys are its values too."""

    def __init__(self):
        super().__init__()
        self.projection, self.by_distance = torch.nn.Linear(16, 16), torch.nn.Embedding(4, 2)

    def heads(self, x):
        return self.projection(x).view(x.shape[0], -1, 2, 8).transpose(1, 2)

    def forward(self, x, encoded, mask, own=None, cross=None):
        y = self.heads(x)
        own = y if own is None else torch.cat([own, y], 2)
        keys = self.heads(encoded) if cross is None else cross
        places = torch.arange(own.shape[2])
        distances = (places[:, None] - places)[-x.shape[1] :]
        bias = self.by_distance(distances.clamp(0, 3)).permute(2, 0, 1) + (distances < 0) * -1e30
        y = (y @ own.transpose(2, 3) + bias).softmax(-1) @ own
        hidden = (1.0 - mask[:, None, None].float()) * -1e30
        bias = torch.zeros(1, 2, x.shape[1], keys.shape[2]) + hidden[..., : keys.shape[2]]
        for _ in range(2):
            y = (y @ keys.transpose(2, 3) + bias).softmax(-1) @ keys
        return y, own, keys if cross is None else torch.zeros(0, 2, 1, 8)


def inputs(batch, length, source, past):
    mask = (np.arange(source) < np.array([[source], [2]])[:batch]).astype(np.int64)
    arrays = floats(batch, length, 16), floats(batch, source, 16), mask
    return dict(zip(AXES, (*arrays, floats(batch, 2, past, 8), floats(batch, 2, source * (past > 0), 8)), strict=True))


def exported(net, count):
    names = list(AXES)[:count]
    example = tuple(map(torch.from_numpy, inputs(2, 3, 5, 4).values()))[:count]
    axes = {name: AXES[name] for name in names}
    torch.onnx.export(net, example, file := io.BytesIO(), input_names=names, dynamic_axes=axes, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def merged(net):
    first, later = exported(net, 3), exported(net, 5)
    ports = {each.name: each for model in (first, later) for each in model.graph.input}
    branches = {}
    for name, model in {"else_branch": first, "then_branch": later}.items():
        branches[name] = onnx.compose.add_prefix_graph(model.graph, name, rename_inputs=False)
        branches[name].ClearField("input")
    results = [helper.make_tensor_value_info(name, 1, [None] * 4) for name in ("y", "new_own", "new_cross")]
    choice = helper.make_node("If", ["use_cache_branch"], [each.name for each in results], **branches)
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    graph = helper.make_graph([choice], "merged", [*ports.values(), flag], results)
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=first.ir_version)


def test_both_branches_match_with_an_empty_or_a_dummy_past():
    torch.manual_seed(0)
    model = merged(Decoder().eval())
    path = srt.compile(model)
    recipe, kernels, verdict, _ = made(path)
    assert (recipe, kernels["attention"], verdict) == ("kernels", 6, "match")
    program, session = srt.load(path), onnxruntime.InferenceSession(model.SerializeToString())
    for sizes, uses_past in [((2, 3, 5, 0), False), ((1, 1, 7, 1), False), ((2, 1, 5, 6), True)]:
        feed = inputs(*sizes) | {"use_cache_branch": np.array([uses_past])}
        for ours, theirs in zip(program(**feed), session.run(None, feed), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs, 1e-4, 1e-5, strict=True)

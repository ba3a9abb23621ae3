"""Running a model in ONNX Runtime as it is written, with none of that runtime's own rewrites."""

import math
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from shortrt.checking.description import NoReference, Rejected
from shortrt.checking.graphs.describing import dtype_of
from shortrt.compiler.frontends.onnx.weights import is_mapped, mapped_array, read_in
from shortrt.dtypes import Array
from shortrt.errors import Error, require

_LARGE = 1 << 27  # elements. With more, a model may not fit in one protobuf message.


class Endless(Rejected):
    """A run took too long."""


def _summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rpartition("Status Message: ")[2][:300].rstrip(". ")


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def with_weights(model: ModelProto) -> ModelProto:
    """A copy that maps none."""
    copy = copy_of(model)
    for tensor in filter(is_mapped, copy.graph.initializer):
        read_in(tensor)
    return copy


def _as_inputs(model: ModelProto) -> dict[str, Array]:
    """Make inputs of the weights that are mapped, so that ONNX Runtime reads them where they lie."""
    graph, arrays = model.graph, {}
    for at, tensor in reversed(list(enumerate(graph.initializer))):
        if is_mapped(tensor):
            arrays[tensor.name] = mapped_array(tensor)
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[at]
    return arrays


def save(model: ModelProto, path: Path) -> None:
    """Write a model of any size. Saving takes the weights out, hence the copy."""
    onnx.save(with_weights(model), path, save_as_external_data=True, location="weights")


def weight_count(model: ModelProto) -> int:
    return sum(math.prod(tensor.dims) for tensor in model.graph.initializer)


class Session:
    def __init__(self, model: ModelProto, folder: Path) -> None:
        """It changes the model. A large one is written into `folder`."""
        try:
            self._runtime = runtime = require("onnxruntime", "onnx")
        except Error:
            raise NoReference("ONNX Runtime is not installed") from None
        self._inputs = [(value.name, dtype_of(value)) for value in model.graph.input]
        self._weights = _as_inputs(model)
        options = runtime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena, options.enable_mem_pattern = 4, False, False
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without this, its 8-bit products saturate on a CPU that has no VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            if weight_count(model) < _LARGE:
                saved: bytes | str = model.SerializeToString()
            else:
                self._files = tempfile.TemporaryDirectory(dir=folder)
                save(model, Path(saved := f"{self._files.name}/model.onnx"))
            self._session = runtime.InferenceSession(saved, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common base
            raise NoReference(f"ONNX Runtime cannot load the model: {_summary(error)}") from None

    def run(self, feed: Sequence[Array], seconds: float) -> list[Any]:
        given = {name: x.astype(dtype, copy=False) for (name, dtype), x in zip(self._inputs, feed, strict=True)}
        options = self._runtime.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(seconds, setattr, (options, "terminate", True))
        timer.start()
        try:
            return list(self._session.run(None, given | self._weights, options))
        except Exception as error:
            if options.terminate:
                raise Endless(f"ONNX Runtime did not finish in {seconds:.0f} s") from None
            raise Rejected(f"ONNX Runtime rejects the inputs: {_summary(error)}") from None
        finally:
            timer.cancel()

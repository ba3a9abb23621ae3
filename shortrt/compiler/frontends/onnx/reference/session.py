"""Running a model in ONNX Runtime as it is written, with none of that runtime's own rewrites."""

import math
import tempfile
import threading
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from shortrt.dtypes import Array
from shortrt.errors import Error, require

Feed = dict[str, Array]
SECONDS = 120  # for one run
_LARGE = 1 << 27  # elements. With more, a model may not fit in one protobuf message.


class NoVerdict(Error):
    """Nothing can be said of a build, for this reason."""


def summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rpartition("Status Message: ")[2][:300].rstrip(". ")


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def save(model: ModelProto, path: Path) -> None:
    """Write a model of any size. Saving takes the weights out, hence the copy."""
    onnx.save(copy_of(model), path, save_as_external_data=True, location="weights")


class Session:
    def __init__(self, model: ModelProto) -> None:
        try:
            self._runtime = runtime = require("onnxruntime", "onnx")
        except Error:
            raise NoVerdict("ONNX Runtime is not installed") from None
        options = runtime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without this, its 8-bit products saturate on a CPU that has no VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self._folder = tempfile.TemporaryDirectory(prefix="shortrt-check-")
        try:
            self._session = runtime.InferenceSession(self._saved(model), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common base
            raise NoVerdict(f"ONNX Runtime cannot load the model: {summary(error)}") from None

    def _saved(self, model: ModelProto) -> bytes | str:
        if sum(math.prod(tensor.dims) for tensor in model.graph.initializer) < _LARGE:
            return bytes(model.SerializeToString())
        save(model, path := Path(self._folder.name, "model.onnx"))
        return str(path)

    def run(self, feed: Feed, seconds: float = SECONDS) -> list[Any]:
        options = self._runtime.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(seconds, setattr, (options, "terminate", True))
        timer.start()
        try:
            return list(self._session.run(None, feed, options))
        except Exception as error:
            if options.terminate:
                raise TimeoutError(f"ONNX Runtime did not finish in {seconds:.0f} s") from None
            raise NoVerdict(f"ONNX Runtime rejects the inputs: {summary(error)}") from None
        finally:
            timer.cancel()

"""ONNX Runtime's interface over shortrt: `import shortrt.onnxruntime as ort`."""

from shortrt.onnxruntime import capi
from shortrt.onnxruntime.binding import IOBinding, OrtValue
from shortrt.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    refusal,
)
from shortrt.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from shortrt.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg

__version__ = "1.22.0"  # the release whose interface this follows, since programs compare it
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def set_default_logger_severity(level: int) -> None:
    """It has no effect, since shortrt keeps no log."""


def set_default_logger_verbosity(level: int) -> None:
    """It has no effect, since shortrt keeps no log."""


def preload_dlls(*_: object, **__: object) -> None:
    """It has no effect, since a device finds its own libraries."""


def disable_telemetry_events() -> None:
    """It has no effect, since shortrt sends none."""


def __getattr__(name: str) -> object:
    raise refusal(name)

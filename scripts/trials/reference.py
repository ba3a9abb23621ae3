"""ONNX Runtime as a reference."""

from typing import Any

import onnxruntime


def reference_session(model: bytes | str) -> Any:
    """A session that runs the nodes as they are written, so that no rewrite of its own can be at fault."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4  # errors are raised as well, and some callers expect them
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

"""Where programs look for the errors of ONNX Runtime."""

from shortrt.onnxruntime.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]

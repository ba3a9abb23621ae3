"""From MLIR or ONNX to a .vmfb in the cache. IREE's compiler is only ever loaded in a child process."""

from shortrt.compiler.driver.building import CompilerMissing, build, build_vm, request_key
from shortrt.compiler.driver.targets import Target, resolve_target

__all__ = ["CompilerMissing", "Target", "build", "build_vm", "request_key", "resolve_target"]

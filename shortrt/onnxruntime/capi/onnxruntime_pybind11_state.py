"""ONNX Runtime's names for the errors that shortrt raises in their place."""

from shortrt.errors import ArgumentError, CompileError, DeviceError, Error

Fail = RuntimeException = Error
InvalidArgument = ArgumentError
InvalidGraph = InvalidProtobuf = NoSuchFile = NotImplemented = CompileError
EPFail = DeviceError

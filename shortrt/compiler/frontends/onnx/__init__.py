"""Reading ONNX models, and running them in ONNX Runtime for the check."""

"""What an ONNX model should give, according to ONNX Runtime. This runs only in a child process."""

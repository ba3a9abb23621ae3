"""What an ONNX graph should give, according to ONNX Runtime. This runs in a child process, since that may crash."""

"""PyTorch's operators as ONNX. Its own exporter does most, and those that it gets wrong are written here."""

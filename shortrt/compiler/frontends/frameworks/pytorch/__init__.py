"""PyTorch: a module is exported, and then converted by its own ONNX exporter."""

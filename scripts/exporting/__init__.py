"""Published models as ONNX files, written straight from their weights, with no need of PyTorch."""

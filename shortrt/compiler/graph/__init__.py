"""A model as an `onnx-ir` graph with symbolic sizes, and the passes that prepare it for the back end. See `passes`."""

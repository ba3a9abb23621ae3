"""The operators of the domain `ai.onnx.ml`. Where its specification is silent, they do as ONNX Runtime does."""

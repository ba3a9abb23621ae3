"""The kernel language, which alone writes the MLIR of kernels."""

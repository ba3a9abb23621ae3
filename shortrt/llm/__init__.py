"""Language models: their checkpoints, their tokenizers, and their programs, made of shortrt's kernels."""

"""From a graph of layers and primitives to a .vmfb. IREE only turns the kernels and the host program into code."""

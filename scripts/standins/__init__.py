"""Stand-ins for the libraries of NVIDIA's and AMD's drivers. The one for CUDA also executes kernels."""

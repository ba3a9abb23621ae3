"""What can be counted about the GPU kernels without a GPU. A count is not a timing."""

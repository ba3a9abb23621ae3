"""The architectures of the zoo, and their exports. PyTorch is imported only when a network is built."""

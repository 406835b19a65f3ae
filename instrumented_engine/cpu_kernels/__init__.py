"""C kernels for the CPU, built when a model is loaded. Without a compiler, the engine uses PyTorch's own."""

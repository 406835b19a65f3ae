"""Attention over a paged KV cache: a plain reference, PyTorch's fused attention, a C kernel and a Triton kernel."""

"""Attention over a paged KV cache: a plain reference, and the batched path that the engine uses."""

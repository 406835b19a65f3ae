"""Sizing: the load on offer, the room an engine has left, and what KV cache costs."""

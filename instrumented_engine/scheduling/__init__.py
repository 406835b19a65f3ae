"""Who runs in the next step, and in which KV blocks. No tensors, no clocks, standard library only."""

"""Disaggregated serving: a prefill worker and a decode worker, each a process. See docs/pools.md."""

"""Workloads: when requests arrive and what they ask for. See docs/workloads.md."""

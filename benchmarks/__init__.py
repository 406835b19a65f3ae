"""Measurements, whose results are in docs/. Run nothing else meanwhile."""

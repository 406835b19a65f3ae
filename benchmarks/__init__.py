"""Measurements on the real engine. Run nothing else meanwhile. docs/accuracy.md holds the results."""

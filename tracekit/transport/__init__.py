"""Spans in and out: receiving them from engines, and sending them to backends and files."""

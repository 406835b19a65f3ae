"""The analyses, as layers of DuckDB views. docs/sql.md describes the public ones.

A name that starts with an underscore is private. Intervals are half-open, in nanoseconds.
"""

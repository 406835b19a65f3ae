"""Spans in Parquet by time and instance, their rollups, and the tasks that fill and read them. See docs/lake.md."""

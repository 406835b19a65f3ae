"""Span files as people have them, each turned into lines of OTLP JSON. A file is known by its content."""

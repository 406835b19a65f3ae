"""A run, for other tools: as OTLP requests, as a Perfetto timeline, or as a table."""

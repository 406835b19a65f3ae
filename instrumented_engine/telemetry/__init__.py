"""Records to spans to OTLP. The only part of the engine that imports OpenTelemetry."""

"""OTLP messages between protobuf and the specification's JSON, whose ids are hex and whose enums are numbers."""

"""Runs workloads on the engine. With the command line, the only part of tracekit that imports it."""

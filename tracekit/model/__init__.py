"""The one schema that every source fills and every analysis reads: instances, requests, waits, steps and tokens."""

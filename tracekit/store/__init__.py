"""Span files to one table of spans, in memory or in a store on disk."""

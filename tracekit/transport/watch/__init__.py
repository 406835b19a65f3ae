"""Follows a growing trace, and reports each incident as it opens and closes. See docs/alerts.md."""

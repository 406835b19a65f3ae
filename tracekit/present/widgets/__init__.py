"""Jupyter widgets. They connect clicks to views, and do no arithmetic."""

"""DataFrames in, Altair charts out. Nothing here knows of a database.

A row's `action` says what a click on its mark does; see views/selection.py.
"""

"""Each view runs its queries and lays out text, tables and charts. Widgets and the report show the result.

Every query aggregates in DuckDB to a bounded number of rows, and keeps the worst value when it thins.
"""

"""Facts as words, tables and charts. The terminal, the widgets and the report are thin shells around this."""

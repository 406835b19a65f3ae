"""Books every nanosecond of the selected requests to a phase, and says what each was waiting for. See docs/ledger.md.

There are three methods, and an instance gets the best that its abilities allow: steps/ is exact, overlap/ infers what
ran from where requests overlap, and client/ can only leave the time unexplained. All fill the tables of schema.sql.
"""
